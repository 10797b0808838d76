//! The functions that NCCL calls, in each version of ncclNet.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    ptr::{self, NonNull},
    sync::{Mutex, MutexGuard, Once, atomic::Ordering::Relaxed},
};

use super::{
    BYTES_SENT, HAS_STARTED,
    comm::{Comm, MAX_REQUESTS},
    connect::Attempt,
    handle::Handle,
    listen::Listener,
    socket::Span,
};
use crate::{
    abi::{
        self, Absent, Failure, Name, Place, PropertiesV10, PropertiesV11, PropertiesV12, Status,
        guard, guard_aloud,
    },
    devices::{self, Device},
    log::{self, Logger},
};

/// What the plugin has no use for: tags, regions, device offload and the profiler.
type Ignored = *mut c_void;

#[repr(C)]
struct NetV10 {
    name: Name,
    init: extern "C" fn(Logger, Ignored) -> Status,
    devices: extern "C" fn(Place<c_int>) -> Status,
    get_properties: extern "C" fn(c_int, Place<PropertiesV10>) -> Status,
    listen: extern "C" fn(c_int, Place<Handle>, Place<Option<Box<Listener>>>) -> Status,
    connect: extern "C" fn(c_int, Option<&Config>, &mut Handle, NewComm, Ignored) -> Status,
    calls: Calls,
}

#[repr(C)]
struct Net<Properties> {
    name: Name,
    init: extern "C" fn(Place<Box<Context>>, u64, Option<&Config>, Logger, Ignored) -> Status,
    devices: extern "C" fn(Place<c_int>) -> Status,
    get_properties: extern "C" fn(c_int, Place<Properties>) -> Status,
    listen: extern "C" fn(Ignored, c_int, Place<Handle>, Place<Option<Box<Listener>>>) -> Status,
    connect: extern "C" fn(&Context, c_int, &mut Handle, NewComm, Ignored) -> Status,
    calls: Calls,
    finalize: extern "C" fn(Option<Box<Context>>) -> Status,
    set_net_attr: Absent,
}

/// These are the same in all versions.
#[repr(C)]
struct Calls {
    accept: extern "C" fn(&mut Listener, NewComm, Ignored) -> Status,
    reg_mr: extern "C" fn(Ignored, Ignored, usize, c_int, Place<NonNull<c_void>>) -> Status,
    reg_mr_dma_buf: Absent,
    dereg_mr: extern "C" fn(&Shared, Ignored) -> Status,
    isend: unsafe extern "C" fn(
        &Shared,
        *mut u8,
        usize,
        c_int,
        Ignored,
        Ignored,
        NewRequest,
    ) -> Status,
    irecv: unsafe extern "C" fn(
        &Shared,
        c_int,
        &*mut u8,
        &usize,
        Ignored,
        Ignored,
        Ignored,
        NewRequest,
    ) -> Status,
    iflush: extern "C" fn(Ignored, c_int, Ignored, Ignored, Ignored, NewRequest) -> Status,
    test: unsafe extern "C" fn(Request, Place<c_int>, Option<Place<c_int>>) -> Status,
    close_send: extern "C" fn(Option<Box<Shared>>) -> Status,
    close_recv: extern "C" fn(Option<Box<Shared>>) -> Status,
    close_listen: extern "C" fn(Option<Box<Listener>>) -> Status,
    get_device_mr: Absent,
    irecv_consumed: Absent,
    make_v_device: Absent,
}

#[unsafe(export_name = "ncclNetPlugin_v10")]
static V10: NetV10 = NetV10 {
    name: abi::NAME,
    init: init_v10,
    devices: count_devices,
    get_properties: abi::get_properties,
    listen: listen_v10,
    connect: connect_v10,
    calls: CALLS,
};

#[unsafe(export_name = "ncclNetPlugin_v11")]
static V11: Net<PropertiesV11> = table(abi::get_properties);

#[unsafe(export_name = "ncclNetPlugin_v12")]
static V12: Net<PropertiesV12> = table(abi::get_properties);

const fn table<P>(get_properties: extern "C" fn(c_int, Place<P>) -> Status) -> Net<P> {
    Net {
        name: abi::NAME,
        init,
        devices: count_devices,
        get_properties,
        listen,
        connect,
        calls: CALLS,
        finalize: close,
        set_net_attr: None,
    }
}

const CALLS: Calls = Calls {
    accept,
    reg_mr,
    reg_mr_dma_buf: None,
    dereg_mr,
    isend,
    irecv,
    iflush,
    test,
    close_send: close,
    close_recv: close,
    close_listen: close,
    get_device_mr: None,
    irecv_consumed: None,
    make_v_device: None,
};

#[repr(C)]
struct Config {
    traffic_class: c_int,
}

fn traffic_class(config: Option<&Config>) -> Option<u8> {
    config?.traffic_class.try_into().ok()
}

/// What belongs to one of NCCL's communicators.
struct Context {
    traffic_class: Option<u8>,
    /// NCCL has no call that gives an attempt up, so those that an abort leaves end with this.
    attempts: Attempts,
}

type Attempts = Mutex<BTreeMap<u64, Attempt>>;

/// A comm, which NCCL may cancel from another thread. A request is its address plus a slot.
#[repr(align(32))]
struct Shared(Mutex<Comm>);

const _: () = assert!(align_of::<Shared>() >= MAX_REQUESTS);

type Request = *const Shared;
type NewRequest<'a> = Place<'a, Request>;
type NewComm<'a> = Place<'a, Option<Box<Shared>>>;

impl Shared {
    fn new(comm: Comm) -> Box<Self> {
        Box::new(Self(comm.into()))
    }

    fn lock(&self) -> MutexGuard<'_, Comm> {
        self.0.lock().unwrap()
    }

    /// Returns null if the comm is full, and NCCL then tries again.
    fn post(&self, memory: Span) -> Result<Request, Failure> {
        let len = memory.len();
        if c_int::try_from(len).is_err() {
            return Err(
                Status::InvalidArgument.because(format!("{len} bytes are too many for a request"))
            );
        }
        let slot = self.lock().post(memory);
        Ok(slot.map_or(ptr::null(), |slot| ptr::from_ref(self).wrapping_byte_add(slot)))
    }
}

extern "C" fn init_v10(logger: Logger, _: Ignored) -> Status {
    static ONCE: Once = Once::new();
    HAS_STARTED.store(true, Relaxed);
    log::start(logger);
    guard(|| {
        // NCCL goes on to its next network.
        if devices::steps_aside() {
            return Err(
                Status::InvalidUsage.because(devices::reason_to_step_aside().unwrap_or_default())
            );
        } else if Device::all().is_empty() {
            let text = "no running interface matches NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY";
            return Err(Status::InvalidUsage.because(text));
        }
        ONCE.call_once(|| {
            for (index, it) in Device::all().iter().enumerate() {
                let (name, ip) = (it.name.to_string_lossy(), it.address.addr());
                log::info(&format!(
                    "device {index} is {name}, at {ip}, with {} Mbit/s",
                    it.megabits
                ));
            }
        });
        Ok(())
    })
}

extern "C" fn init(
    context: Place<Box<Context>>,
    _: u64,
    config: Option<&Config>,
    logger: Logger,
    profiler: Ignored,
) -> Status {
    let status = init_v10(logger, profiler);
    if status == Status::Success {
        context.write(Box::new(Context {
            traffic_class: traffic_class(config),
            attempts: Mutex::default(),
        }));
    }
    status
}

extern "C" fn count_devices(count: Place<c_int>) -> Status {
    count.write(Device::all().len() as c_int);
    Status::Success
}

extern "C" fn listen_v10(
    device: c_int,
    handle: Place<Handle>,
    listener: Place<Option<Box<Listener>>>,
) -> Status {
    let listener = listener.write(None);
    guard(|| {
        handle.write(listener.insert(Listener::new(Device::at(device)?)?.into()).handle);
        Ok(())
    })
}

extern "C" fn listen(
    _: Ignored,
    device: c_int,
    handle: Place<Handle>,
    listener: Place<Option<Box<Listener>>>,
) -> Status {
    listen_v10(device, handle, listener)
}

extern "C" fn connect_v10(
    device: c_int,
    config: Option<&Config>,
    handle: &mut Handle,
    comm: NewComm,
    _: Ignored,
) -> Status {
    static ATTEMPTS: Attempts = Mutex::new(BTreeMap::new());
    go_on_connecting(&ATTEMPTS, device, traffic_class(config), handle, comm)
}

extern "C" fn connect(
    context: &Context,
    device: c_int,
    handle: &mut Handle,
    comm: NewComm,
    _: Ignored,
) -> Status {
    go_on_connecting(&context.attempts, device, context.traffic_class, handle, comm)
}

fn go_on_connecting(
    attempts: &Attempts,
    device: c_int,
    traffic_class: Option<u8>,
    handle: &mut Handle,
    comm: NewComm,
) -> Status {
    let comm = comm.write(None);
    guard_aloud(|| {
        handle.check()?;
        let earlier = attempts.lock().unwrap().remove(&{ handle.attempt });
        let mut attempt = match earlier {
            Some(attempt) => attempt,
            None => {
                handle.attempt = swml_io::random();
                Attempt::new(Device::at(device)?, handle, traffic_class)
            }
        };
        *comm = attempt.advance()?.map(Shared::new);
        if comm.is_none() {
            attempts.lock().unwrap().insert(handle.attempt, attempt);
        }
        Ok(())
    })
}

extern "C" fn accept(listener: &mut Listener, comm: NewComm, _: Ignored) -> Status {
    let comm = comm.write(None);
    guard_aloud(|| listener.advance().map(|accepted| *comm = accepted.map(Shared::new)))
}

extern "C" fn reg_mr(
    _: Ignored,
    _: Ignored,
    _: usize,
    kind: c_int,
    region: Place<NonNull<c_void>>,
) -> Status {
    guard(|| abi::require_host_memory(kind).map(|()| _ = region.write(NonNull::dangling())))
}

/// An abort calls this with requests outstanding, and frees their memory before it closes the comm.
extern "C" fn dereg_mr(comm: &Shared, _: Ignored) -> Status {
    guard(|| {
        comm.lock().cancel();
        Ok(())
    })
}

unsafe extern "C" fn isend(
    comm: &Shared,
    data: *mut u8,
    size: usize,
    _: c_int,
    _: Ignored,
    _: Ignored,
    request: NewRequest,
) -> Status {
    guard(|| {
        // SAFETY: NCCL lends the memory until the request is done, or cancelled.
        if !request.write(comm.post(unsafe { Span::new(data, size) })?).is_null() {
            BYTES_SENT.fetch_add(size as u64, Relaxed);
        }
        Ok(())
    })
}

unsafe extern "C" fn irecv(
    comm: &Shared,
    count: c_int,
    data: &*mut u8,
    size: &usize,
    _: Ignored,
    _: Ignored,
    _: Ignored,
    request: NewRequest,
) -> Status {
    guard(|| {
        if count != 1 {
            return Err(Status::InvalidArgument.because("receives cannot be grouped"));
        }
        // SAFETY: NCCL lends the memory until the request is done, or cancelled.
        request.write(comm.post(unsafe { Span::new(*data, *size) })?);
        Ok(())
    })
}

/// Host memory needs no flush.
extern "C" fn iflush(
    _: Ignored,
    _: c_int,
    _: Ignored,
    _: Ignored,
    _: Ignored,
    request: NewRequest,
) -> Status {
    request.write(ptr::null());
    Status::Success
}

unsafe extern "C" fn test(
    request: Request,
    is_done: Place<c_int>,
    size: Option<Place<c_int>>,
) -> Status {
    let (is_done, slot) = (is_done.write(0), request.addr() % MAX_REQUESTS);
    guard_aloud(|| {
        // SAFETY: The request came from `post`, and NCCL has not closed its comm.
        let comm = unsafe { request.wrapping_byte_sub(slot).as_ref() };
        let comm = comm.ok_or_else(|| Status::InvalidArgument.because("the request is null"))?;
        if let Some(len) = comm.lock().test(slot)? {
            *is_done = 1;
            size.map(|size| size.write(len as c_int));
        }
        Ok(())
    })
}

extern "C" fn close<T>(object: Option<Box<T>>) -> Status {
    guard(|| {
        drop(object);
        Ok(())
    })
}
