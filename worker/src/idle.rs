//! What a thread that runs calls does while no packet comes.

use std::{
    os::fd::BorrowedFd,
    thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, ppoll},
};

use crate::{Error, error::failed_to, interrupts::Interrupts};

/// How long a call polls after a reply. The next is likely to come sooner than a thread can sleep
/// and wake.
const SPIN_FOR: Duration = Duration::from_micros(300);
/// A yield that takes this long shows that a busy thread shares the CPU. Each yield then loses a
/// time slice, whereas a thread that wakes runs first, so calls stop polling for [`CONTENDED_FOR`].
const LONG_YIELD: Duration = Duration::from_millis(2);
const CONTENDED_FOR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Spinner {
    /// Until then, the CPU is taken to be shared with a busy thread.
    contended_until: Duration,
}

impl Spinner {
    /// Yields if it is too early to sleep, and returns whether it did.
    pub fn spin(&mut self, silence: Duration, now: Duration) -> bool {
        if silence >= SPIN_FOR || now < self.contended_until {
            return false;
        }
        let before = Instant::now();
        thread::yield_now();
        if before.elapsed() > LONG_YIELD {
            self.contended_until = now + CONTENDED_FOR;
        }
        true
    }
}

/// Sleeps until one of `descriptors` is readable, an interrupt comes, or `timeout` has passed.
pub fn sleep(
    interrupts: &Interrupts,
    descriptors: Vec<BorrowedFd<'_>>,
    timeout: Option<Duration>,
) -> Result<(), Error> {
    let descriptors = [interrupts.descriptor()].into_iter().chain(descriptors);
    let mut descriptors: Vec<_> =
        descriptors.map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
    match ppoll(&mut descriptors, timeout.map(Into::into), None) {
        Ok(_) if descriptors[0].any() == Some(true) => interrupts.silence(),
        Ok(_) | Err(Errno::EINTR) => {}
        Err(errno) => return Err(failed_to("wait for the switch")(errno)),
    }
    Ok(())
}
