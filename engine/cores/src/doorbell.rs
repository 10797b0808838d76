use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::eventfd::{EfdFlags, EventFd},
};

use crate::sleep_flag::SleepFlag;

/// Wakes a thread that sleeps in `poll`. Ringing never blocks.
pub(crate) struct Doorbell {
    event: EventFd,
    flag: SleepFlag,
}

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        let event = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self { event, flag: SleepFlag::default() })
    }

    /// Call it after queueing work.
    pub fn ring(&self) {
        if self.flag.is_raised() {
            // It fails only if the count is full, and then the sleeper wakes anyway.
            self.event.write(1).ok();
        }
    }

    /// Sleeps on `watched`, which must include this doorbell, unless `has_work`. May wake early.
    pub fn sleep(&self, watched: &mut [PollFd<'_>], limit: Duration, has_work: impl Fn() -> bool) {
        self.flag.raise();
        if !has_work() {
            let limit = limit.saturating_add(Duration::from_micros(999));
            poll(watched, PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX)).ok();
        }
        self.flag.lower();
        self.event.read().ok();
    }

    /// As [`sleep`](Self::sleep), on the doorbell alone.
    pub fn wait(&self, limit: Duration, has_work: impl Fn() -> bool) {
        self.sleep(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], limit, has_work);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
