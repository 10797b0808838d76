//! `ncclCollNet`: NCCL reduces within each node, and gives us the allreduce between the nodes.
//!
//! This file turns NCCL's pointers into references. A [`Group`] is one communicator's job, which
//! its nodes `join` through a `star` of TCP connections.

mod group;
mod handle;
mod join;
mod star;

use std::{
    ffi::{c_int, c_void},
    ops::Range,
    ptr, slice,
};

use group::{Group, Request};
use handle::{Handle, Listener};
pub use join::has_failed;
use swml_worker::{Collective, Op, ValueType};

use crate::{
    abi::{
        Absent, EndV11, EndV12, NAME, Name, Place, Properties, Status, get_properties, guard,
        guard_aloud, require_host_memory,
    },
    log::{self, Logger},
    wire,
};

/// The addresses of some registered memory.
type Region = Range<usize>;
/// From version 11 on, NCCL keeps one for each communicator. The plugin needs none.
type Context = *mut c_void;

/// `ncclCollNet_t`, whose versions differ in the parameters.
#[repr(C)]
struct Table<Init, Listen, Finalize, const MERGED: usize, End> {
    name: Name,
    init: Init,
    devices: extern "C" fn(Place<c_int>) -> Status,
    get_properties: extern "C" fn(c_int, Place<Properties<MERGED, End>>) -> Status,
    listen: Listen,
    connect: Connect,
    reduce_support: extern "C" fn(c_int, c_int, Place<c_int>) -> Status,
    reg_mr: extern "C" fn(&Group, *mut u8, usize, c_int, Place<Box<Region>>) -> Status,
    reg_mr_dma_buf: Absent,
    dereg_mr: extern "C" fn(&Group, Box<Region>) -> Status,
    iallreduce: Iallreduce,
    // NCCL would use these two only with a NIC for each GPU, and they save no bytes.
    iallgather: Absent,
    ireducescatter: Absent,
    iflush: extern "C" fn(&Group, *mut u8, c_int, &Region, Place<*const Request>) -> Status,
    test: extern "C" fn(&Request, Place<c_int>, Option<Place<c_int>>) -> Status,
    close_coll: extern "C" fn(Box<Group>) -> Status,
    close_listen: extern "C" fn(Box<Listener>) -> Status,
    make_v_device: Absent,
    finalize: Finalize,
}

type Connect = unsafe extern "C" fn(
    *const &Handle,
    c_int,
    c_int,
    &mut Listener,
    Place<Option<Box<Group>>>,
) -> Status;
type Iallreduce = unsafe extern "C" fn(
    &Group,
    *const u8,
    *mut u8,
    usize,
    c_int,
    c_int,
    *const Region,
    *const Region,
    Place<*const Request>,
) -> Status;
type TableV10 = Table<
    extern "C" fn(Logger) -> Status,
    extern "C" fn(c_int, Place<Handle>, Place<Box<Listener>>) -> Status,
    (),
    4,
    (),
>;
type TableV11<const MERGED: usize, End> = Table<
    extern "C" fn(Place<Context>, u64, Logger) -> Status,
    extern "C" fn(Context, c_int, Place<Handle>, Place<Box<Listener>>) -> Status,
    extern "C" fn(Context) -> Status,
    MERGED,
    End,
>;

#[unsafe(export_name = "ncclCollNetPlugin_v10")]
static V10: TableV10 = Table::with(init, listen, ());
#[unsafe(export_name = "ncclCollNetPlugin_v11")]
static V11: TableV11<4, EndV11> = Table::with(init_context, listen_in_context, finalize);
#[unsafe(export_name = "ncclCollNetPlugin_v12")]
static V12: TableV11<8, EndV12> = Table::with(init_context, listen_in_context, finalize);

impl<Init, Listen, Finalize, const MERGED: usize, End: Default>
    Table<Init, Listen, Finalize, MERGED, End>
{
    const fn with(init: Init, listen: Listen, finalize: Finalize) -> Self {
        Self {
            name: NAME,
            init,
            devices,
            get_properties,
            listen,
            connect,
            reduce_support,
            reg_mr,
            reg_mr_dma_buf: None,
            dereg_mr,
            iallreduce,
            iallgather: None,
            ireducescatter: None,
            iflush,
            test,
            close_coll,
            close_listen,
            make_v_device: None,
            finalize,
        }
    }
}

/// Nothing may fail before `connect`, where the nodes can agree to do without CollNet.
extern "C" fn init(logger: Logger) -> Status {
    log::start(logger);
    Status::Success
}

extern "C" fn init_context(context: Place<Context>, _id: u64, logger: Logger) -> Status {
    context.write(ptr::null_mut());
    init(logger)
}

extern "C" fn finalize(_: Context) -> Status {
    Status::Success
}

/// It is the network's first. NCCL ends a run whose nodes differ in this count.
extern "C" fn devices(count: Place<c_int>) -> Status {
    count.write(1);
    Status::Success
}

extern "C" fn listen(_device: c_int, handle: Place<Handle>, place: Place<Box<Listener>>) -> Status {
    guard(|| {
        handle.write(place.write(Box::new(Listener::open())).handle());
        Ok(())
    })
}

extern "C" fn listen_in_context(
    _: Context,
    device: c_int,
    handle: Place<Handle>,
    listener: Place<Box<Listener>>,
) -> Status {
    listen(device, handle, listener)
}

unsafe extern "C" fn connect(
    handles: *const &Handle,
    nodes: c_int,
    node: c_int,
    listener: &mut Listener,
    group: Place<Option<Box<Group>>>,
) -> Status {
    let group = group.write(None);
    guard(|| {
        // SAFETY: NCCL passes a handle for each node.
        let handles = unsafe { slice::from_raw_parts(handles, nodes as usize) };
        let worker = join::join(handles, node as usize, listener)?;
        *group = Some(Box::new(Group::new(worker, node == 0)));
        Ok(())
    })
}

/// Reads an `ncclDataType_t` and an `ncclRedOp_t`. An average arrives as a sum, which the GPU scales.
fn reduction(data_type: c_int, op: c_int) -> Option<(ValueType, Op)> {
    let value_type = match data_type {
        2 => ValueType::I32,
        4 => ValueType::I64,
        6 => ValueType::F16,
        7 => ValueType::F32,
        8 => ValueType::F64,
        9 => ValueType::Bf16,
        _ => return None,
    };
    let op = match op {
        0 => Op::Sum,
        2 => Op::Max,
        3 => Op::Min,
        _ => return None,
    };
    Some((value_type, op))
}

extern "C" fn reduce_support(data_type: c_int, op: c_int, is_supported: Place<c_int>) -> Status {
    is_supported.write(reduction(data_type, op).is_some().into());
    Status::Success
}

/// The handle must not be null, or NCCL would not call `dereg_mr` before it frees the memory.
extern "C" fn reg_mr(
    _: &Group,
    start: *mut u8,
    bytes: usize,
    kind: c_int,
    region: Place<Box<Region>>,
) -> Status {
    guard(|| {
        require_host_memory(kind)?;
        region.write(Box::new(start.addr()..start.addr() + bytes));
        Ok(())
    })
}

extern "C" fn dereg_mr(group: &Group, region: Box<Region>) -> Status {
    guard(|| {
        group.let_go_of(&region);
        Ok(())
    })
}

unsafe extern "C" fn iallreduce(
    group: &Group,
    input: *const u8,
    output: *mut u8,
    count: usize,
    data_type: c_int,
    op: c_int,
    _input_region: *const Region,
    _output_region: *const Region,
    request: Place<*const Request>,
) -> Status {
    guard_aloud(|| {
        // If connecting failed instead, NCCL would go on with its ring.
        if *wire::IS_ASKED_FOR {
            return Err(Status::InvalidUsage.because(wire::REFUSAL));
        }
        let (value_type, op) = reduction(data_type, op).ok_or_else(|| {
            Status::InvalidArgument.because(format!("cannot reduce type {data_type} with op {op}"))
        })?;
        // SAFETY: NCCL leaves both buffers alone until `test` says done, or `dereg_mr` has returned.
        let collective = unsafe { Collective::allreduce(input, output, count, value_type, op) }?;
        let buffers = [input.addr(), output.addr()].map(|start| start..start + collective.bytes());
        request.write(group.start(collective, buffers)?);
        Ok(())
    })
}

/// Host memory needs no flush.
extern "C" fn iflush(
    _: &Group,
    _: *mut u8,
    _: c_int,
    _: &Region,
    request: Place<*const Request>,
) -> Status {
    request.write(ptr::null());
    Status::Success
}

extern "C" fn test(request: &Request, is_done: Place<c_int>, size: Option<Place<c_int>>) -> Status {
    let is_done = is_done.write(0);
    guard_aloud(|| {
        if let Some(bytes) = request.collect()? {
            *is_done = 1;
            size.map(|size| size.write(bytes as c_int));
        }
        Ok(())
    })
}

extern "C" fn close_coll(group: Box<Group>) -> Status {
    guard(|| Ok(group.close()?))
}

extern "C" fn close_listen(_: Box<Listener>) -> Status {
    Status::Success
}
