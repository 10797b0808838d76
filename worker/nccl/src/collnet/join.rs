//! Joins a communicator's nodes in a job, so that either all of them succeed or all fail.
//!
//! NCCL goes on with its ring if `connect` fails on every node, but hangs if it fails on only some.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use nix::sys::resource::{Resource, getrlimit};
use swml_front::summary;
use swml_worker::{Environment, Error, Introduction, Op, Options, Worker};
use tracing::level_filters::LevelFilter;

use super::{
    handle::{Handle, Listener},
    star::{Objection, Star},
};
use crate::abi::{Failure, Status};

/// NCCL has just had all nodes meet, and a job that cannot form delays the program by this much.
const TIMEOUT: Duration = Duration::from_secs(15);
const TIMEOUT_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// The sum that tries the job out is as long as NCCL's shortest request.
const TRIAL_VALUES: usize = 8 << 10;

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
    // A request ends in stale bytes, which must not share an exponent with the tensor's values.
    options.needs_native = true;

    let star = Star::form(handles, node, listener, options.timeout)?;
    if Environment::read().controller.is_none() {
        // The sums take the network on which the nodes have met.
        options.ip = star.hub_address();
    }
    if has_failed() {
        // A program makes many communicators. Each would wait for the same name that does not
        // resolve, or for the same missing daemon if it embeds no shares.
        (options.call_timeout, options.is_patient) = (Some(options.timeout), true);
        options.timeout = options.timeout.min(TIMEOUT_AFTER_FAILURE);
    }
    let introduction = match check_descriptors() {
        Ok(()) => Introduction::new(&options, "nccl"),
        Err(error) => Introduction::failed(node, error),
    };
    let cards = star.agree(introduction.check().map(|()| introduction.card()))?;
    let worker =
        introduction.join_unless(&cards, || star.has_objection()).and_then(|mut worker| {
            // A path may pass probes and drop data, and only now can NCCL take its ring.
            worker.allreduce_unless(&mut vec![0_i32; TRIAL_VALUES], Op::Sum, || {
                star.has_objection()
            })?;
            // NCCL lets a rank be as late as it likes. One that dies is reported at once.
            worker.set_call_timeout(Options::MAX_TIMEOUT).map(|()| worker)
        });
    // A worker that is merely dropped would wait for the others to leave.
    let cancel = |_: &Objection| worker.iter().for_each(|it| it.canceller().cancel());
    star.agree(worker.as_ref().map(|_| [].as_slice())).inspect_err(cancel)?;
    Ok(worker.expect("this node has not objected"))
}

/// A job takes more descriptors than the ring, and must not use up those that the program needs.
fn check_descriptors() -> Result<(), Error> {
    let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
    match getrlimit(Resource::RLIMIT_NOFILE) {
        Ok((limit, _)) if open > limit / 2 => Err(Error::Invalid(format!(
            "it has used {open} of its {limit} file descriptors: raise `ulimit -n`"
        ))),
        _ => Ok(()),
    }
}
