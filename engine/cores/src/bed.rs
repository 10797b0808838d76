//! Sleeping until there is work.

use std::{
    io, iter,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags};

use crate::{PortLane, handoff::Station, task::Mailbox};

/// How long a core sleeps if something cannot wake it.
const NAP: Duration = Duration::from_millis(1);

/// Copies of the descriptors that signal a frame, which can be watched while the ports are in use.
pub(crate) struct Alarms {
    descriptors: Vec<OwnedFd>,
    /// Some port has none.
    must_poll: bool,
}

impl Alarms {
    pub fn of(ports: &[PortLane]) -> io::Result<Self> {
        let by_port: Vec<_> = ports.iter().map(|port| port.lane.receiver.descriptors()).collect();
        let copies = by_port.iter().flatten().map(|fd| fd.try_clone_to_owned());
        let must_poll = by_port.iter().any(Vec::is_empty);
        Ok(Self { descriptors: copies.collect::<io::Result<_>>()?, must_poll })
    }
}

/// What an idle core sleeps on.
pub(crate) struct Bed<'a> {
    station: &'a Station,
    watched: Vec<PollFd<'a>>,
    must_poll: bool,
}

impl<'a> Bed<'a> {
    pub fn new(station: &'a Station, alarms: &'a Alarms) -> Self {
        let descriptors =
            iter::once(station.doorbell.as_fd()).chain(alarms.descriptors.iter().map(AsFd::as_fd));
        let watched = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        Self { station, watched, must_poll: alarms.must_poll }
    }

    pub fn sleep(&mut self, has_backlog: bool, mailbox: &Mailbox) {
        let has_work = || self.station.has_batch() || mailbox.has_task();
        let limit = if has_backlog || self.must_poll { NAP } else { Duration::MAX };
        self.station.doorbell.sleep(&mut self.watched, limit, has_work);

        // A socket whose link went down reports an error at once, every time.
        let is_broken =
            |fd: &PollFd<'_>| fd.revents().is_some_and(|got| !(got - PollFlags::POLLIN).is_empty());
        if self.watched.iter().any(is_broken) {
            self.station.doorbell.wait(NAP, has_work);
        }
    }
}
