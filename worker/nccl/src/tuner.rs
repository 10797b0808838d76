//! `ncclTuner`: it tunes nothing, but sees each allreduce that NCCL keeps for its ring, and says so.
//!
//! NCCL itself is silent about that, and takes a tuner from the network's library unasked.

use std::{
    ffi::c_int,
    slice,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use swml_front::summary;

use crate::{
    abi::{NAME, Name, Place, Status, guard},
    collnet,
    devices::{self, settings},
    env,
    log::Logger,
};

/// `ncclFuncAllReduce`.
const ALLREDUCE: c_int = 4;
/// CollNetDirect, CollNetChain and NVLS, which use CollNet between nodes.
const OUR_ALGORITHMS: std::ops::Range<usize> = 2..5;
const MAX_GPUS_ON_NODE: usize = 8;
/// Where other calls reach swml, a smaller one that does not is no news.
const LARGE_CALL: usize = 4 << 20;

/// `ncclTuner_v4_t`, which every NCCL from 2.26 on reads.
#[repr(C)]
struct Table {
    name: Name,
    init: extern "C" fn(usize, usize, Logger, Place<Box<Communicator>>) -> Status,
    get_coll_info: GetCollInfo,
    destroy: extern "C" fn(Box<Communicator>) -> Status,
}

type GetCollInfo =
    unsafe extern "C" fn(&Communicator, c_int, usize, c_int, *const f32, c_int, c_int) -> Status;

#[unsafe(export_name = "ncclTunerPlugin_v4")]
static V4: Table = Table { name: NAME, init, get_coll_info, destroy };

struct Communicator {
    ranks: usize,
    nodes: usize,
    has_collnet: AtomicBool,
    has_warned: AtomicBool,
}

extern "C" fn init(
    ranks: usize,
    nodes: usize,
    _: Logger,
    place: Place<Box<Communicator>>,
) -> Status {
    let has_nothing_to_say = nodes == 1 || devices::reason_to_step_aside().is_some();
    let (has_collnet, has_warned) = (false.into(), has_nothing_to_say.into());
    place.write(Box::new(Communicator { ranks, nodes, has_collnet, has_warned }));
    Status::Success
}

extern "C" fn destroy(_: Box<Communicator>) -> Status {
    Status::Success
}

/// It ignores NCCL's last two arguments, and so leaves the number of channels to NCCL.
unsafe extern "C" fn get_coll_info(
    communicator: &Communicator,
    collective: c_int,
    bytes: usize,
    _pipelined: c_int,
    costs: *const f32,
    algorithms: c_int,
    protocols: c_int,
) -> Status {
    guard(|| {
        if collective == ALLREDUCE && !communicator.has_warned.load(Relaxed) {
            // SAFETY: NCCL passes a cost for each protocol of each algorithm.
            let costs = unsafe { slice::from_raw_parts(costs, (algorithms * protocols) as usize) };
            let ours = costs.chunks(protocols as usize).take(OUR_ALGORITHMS.end);
            communicator.watch(
                bytes,
                least(ours.skip(OUR_ALGORITHMS.start).flatten()),
                least(costs),
            );
        }
        Ok(())
    })
}

/// A negative cost marks what NCCL cannot use.
fn least<'a>(costs: impl IntoIterator<Item = &'a f32>) -> Option<f32> {
    costs.into_iter().copied().filter(|&cost| cost >= 0.0).min_by(f32::total_cmp)
}

impl Communicator {
    fn watch(&self, bytes: usize, our_cost: Option<f32>, least_cost: Option<f32>) {
        let has_collnet =
            self.has_collnet.fetch_or(our_cost.is_some(), Relaxed) || our_cost.is_some();
        let cause = if our_cost == least_cost || (has_collnet && bytes < LARGE_CALL) {
            return;
        } else if our_cost.is_some() {
            "NCCL expects that to be faster on these nodes"
        } else if has_collnet {
            "swml has no 8-bit or unsigned types, and no product"
        } else if collnet::has_failed() {
            return;
        } else if !env::enables_collnet() {
            "CollNet is off: set NCCL_COLLNET_ENABLE=1"
        } else if self.ranks > MAX_GPUS_ON_NODE * self.nodes {
            "NCCL uses no CollNet with more than 8 GPUs on a node"
        } else if self.ranks > self.nodes && env::is_nccl_2_31_or_later() {
            "NCCL 2.31 and later use swml only with one GPU on each node: take an older \
             NCCL, or start PyTorch with `swml run`, which then uses its back end"
        } else if settings::text("NCCL_ALGO").is_some() {
            "NCCL_ALGO is set: unset it, or add CollNetChain"
        } else if settings::text("NCCL_PROTO").is_some_and(|it| !it.eq_ignore_ascii_case("simple"))
        {
            "NCCL_PROTO is set: unset it, or add Simple"
        } else if env::is_nccl_2_31_or_later() {
            "NCCL offers it no CollNet, as it does for 8-bit and unsigned types, and for products"
        } else {
            "NCCL offers it no CollNet. Unless another warning says why, either swml lacks its type \
             or operator, or ncclCommSplit has made its communicator from one with as many nodes. \
             Under `swml run`, PyTorch's new_group makes no such split"
        };
        self.has_warned.store(true, Relaxed);
        static SAID: Mutex<Vec<&str>> = Mutex::new(Vec::new());
        let mut said = SAID.lock().expect("no holder panics");
        if !said.contains(&cause) {
            said.push(cause);
            summary::warn(&format!("an allreduce stays with NCCL's ring, since {cause}"));
        }
    }
}
