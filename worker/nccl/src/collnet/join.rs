//! Joins a communicator's nodes in a job, so that either all of them succeed or all fail.
//!
//! NCCL goes on with its ring if `connect` fails on every node, but hangs if it fails on only some.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use swml_front::summary;
use swml_worker::{Environment, Introduction, Options, Worker};
use tracing::level_filters::LevelFilter;

use super::{
    handle::{Handle, Listener},
    star::{Objection, Star},
};
use crate::abi::{Failure, Status};

/// NCCL has just had all nodes meet, and without a daemon each communicator loses this much time.
const TIMEOUT: Duration = Duration::from_secs(15);

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Whether this process has had to warn that a communicator could not join.
pub fn has_failed() -> bool {
    HAS_FAILED.load(Relaxed)
}

pub fn join(handles: &[&Handle], node: usize, listener: &mut Listener) -> Result<Worker, Failure> {
    Environment::read().start_log(LevelFilter::WARN);
    try_to_join(handles, node, listener).map_err(|Objection(cause)| {
        HAS_FAILED.store(true, Relaxed);
        summary::warn(&format!("allreduce stays with NCCL's ring, since {cause}"));
        Status::SystemError.because(cause)
    })
}

fn try_to_join(
    handles: &[&Handle],
    node: usize,
    listener: &mut Listener,
) -> Result<Worker, Objection> {
    let mut options = Options::new("", node, handles.len());
    options.choose_embed(None, true);
    options.choose_timeout(None, TIMEOUT);
    // NCCL lets a rank be as late as it likes. One that dies is reported at once.
    options.call_timeout = Some(Options::MAX_TIMEOUT);
    // A request ends in stale bytes, which must not share an exponent with the tensor's values.
    options.needs_native = true;

    let star = Star::form(handles, node, listener, options.timeout)?;
    if Environment::read().controller.is_none() {
        // The sums take the network on which the nodes have met.
        options.ip = star.hub_address();
    }
    let introduction = Introduction::new(&options, "nccl");
    let cards = star.agree(introduction.check().map(|()| introduction.card()))?;
    let worker = introduction.join_unless(&cards, || star.has_objection());
    // A worker that is merely dropped would wait for the others to leave.
    let cancel = |_: &Objection| worker.iter().for_each(|it| it.canceller().cancel());
    star.agree(worker.as_ref().map(|_| [].as_slice())).inspect_err(cancel)?;
    Ok(worker.expect("this node has not objected"))
}
