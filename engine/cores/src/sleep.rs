//! Sleeping until there is work.

use std::{
    array, io,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags};
use swml_io::Receiver;

use crate::handoff::CoreInbox;

/// How long a core sleeps if something cannot wake it.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The list of descriptors is made on the stack. A core that has more than this polls them now and then.
const MAX_WATCHED: usize = 512;

/// Copies of the descriptors that signal a port's frames, which can be listed without allocating.
#[derive(Default)]
pub(crate) struct WakeSources {
    descriptors: Vec<OwnedFd>,
    /// The port cannot signal.
    must_poll: bool,
}

impl WakeSources {
    pub fn of(receiver: &dyn Receiver) -> io::Result<Self> {
        let copies = receiver.descriptors().into_iter().map(|fd| fd.try_clone_to_owned());
        let descriptors: Vec<_> = copies.collect::<io::Result<_>>()?;
        Ok(Self { must_poll: descriptors.is_empty(), descriptors })
    }
}

/// Returns when a port has a frame, or another core or the controller has work for this one.
pub(crate) fn sleep(
    inbox: &CoreInbox,
    has_task: impl Fn() -> bool,
    ports: &[WakeSources],
    has_backlog: bool,
) {
    let doorbell = inbox.doorbell.as_fd();
    let mut descriptors = ports.iter().flat_map(|port| &port.descriptors).map(AsFd::as_fd);
    let count = 1 + descriptors.clone().count();
    let mut watched: [_; MAX_WATCHED] = array::from_fn(|at| {
        let descriptor = if at == 0 { None } else { descriptors.next() };
        PollFd::new(descriptor.unwrap_or(doorbell), PollFlags::POLLIN)
    });
    let watched = &mut watched[..count.min(MAX_WATCHED)];

    let has_work = || inbox.has_batch() || has_task();
    let must_poll = count > MAX_WATCHED || ports.iter().any(|port| port.must_poll);
    let limit = if has_backlog || must_poll { POLL_INTERVAL } else { Duration::MAX };
    inbox.doorbell.sleep(watched, limit, has_work);

    // A socket whose link went down reports an error at once, every time.
    let is_broken =
        |fd: &PollFd<'_>| fd.revents().is_some_and(|got| !(got - PollFlags::POLLIN).is_empty());
    if watched.iter().any(is_broken) {
        inbox.doorbell.wait(POLL_INTERVAL, has_work);
    }
}
