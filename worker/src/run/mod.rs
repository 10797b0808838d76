//! The one poll loop. It gives a [`Driver`] a clock, and spins or sleeps for it.
//!
//! Each driver has a thread of the worker's own. A blocking call borrows the first driver, and so
//! needs no other thread unless it is long.

mod crew;
mod doorbell;

use std::{
    os::fd::BorrowedFd,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

pub use crew::Crew;
pub use doorbell::Doorbell;
use swml_worker_core::{
    Calls, Collective, Driver, Error, Next, Role, host::Follower, membership::Agreement,
};

use crate::sys::{Clock, DefaultFloatMode};

/// How often a wait looks whether it should stop.
pub const CHECK_EVERY: Duration = Duration::from_millis(100);
/// How long a thread polls after a reply. The next is likely to come sooner than it can sleep and wake.
const SPIN_FOR: Duration = Duration::from_micros(300);
/// A yield that takes this long shows that a busy thread shares the CPU. Each yield then loses a
/// time slice, whereas a thread that wakes runs first, so it stops spinning for [`CONTENDED_FOR`].
const LONG_YIELD: Duration = Duration::from_millis(2);
const CONTENDED_FOR: Duration = Duration::from_secs(1);

/// A role that a thread can sleep for.
pub trait Pollable: Role + Send {
    /// One of these is readable when something has arrived, unless that rings the doorbell.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
}

impl Pollable for Follower {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
}

/// What a rank that has joined runs: a role and a doorbell for each thread.
pub struct Opened {
    pub agreement: Arc<Agreement>,
    pub roles: Vec<(Box<dyn Pollable>, Arc<Doorbell>)>,
}

struct Loop {
    driver: Driver,
    role: Box<dyn Pollable>,
    doorbell: Arc<Doorbell>,
    clock: Clock,
    /// All of a rank's loops time their polls from this.
    started: Instant,
    contended_until: Duration,
}

impl Loop {
    fn new(
        driver: Driver,
        role: Box<dyn Pollable>,
        doorbell: Arc<Doorbell>,
        started: Instant,
    ) -> Self {
        let clock = Clock::new(Instant::now());
        Self { driver, role, doorbell, clock, started, contended_until: Duration::ZERO }
    }

    /// Polls until `is_enough` says so, or the driver has had no piece for a moment.
    fn run(&mut self, is_enough: impl FnMut(Next) -> bool) -> Next {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.poll_until(is_enough)));
        let stop = |error| self.driver.stop(&mut *self.role, Some(error));
        outcome.unwrap_or(Err(Error::Bug)).unwrap_or_else(stop)
    }

    fn poll_until(&mut self, mut is_enough: impl FnMut(Next) -> bool) -> Result<Next, Error> {
        loop {
            let now = self.clock.now();
            let next = self.driver.poll(&mut *self.role, now);
            self.driver.time_poll(|| self.clock.read_at() - self.started..self.started.elapsed());
            match next {
                next if next == Next::Never || is_enough(next) => return Ok(next),
                Next::Now => {}
                _ if self.spin(now) => {}
                Next::OnArrival => {
                    let wake = self.driver.rest(&*self.role, now).min(now + CHECK_EVERY);
                    let timeout = wake.saturating_sub(self.clock.now());
                    self.doorbell.sleep(self.role.descriptors(), timeout)?;
                }
                next => return Ok(next),
            }
        }
    }

    /// Yields if it is too early to sleep, and returns whether it did.
    fn spin(&mut self, now: Duration) -> bool {
        if self.driver.silence(now) >= SPIN_FOR || now < self.contended_until {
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

/// A loop, which its own thread and blocking calls take turns with.
pub struct Turns {
    calls: Arc<Calls>,
    /// It is dropped, with its sockets, once its driver has stopped.
    own: Mutex<Option<Loop>>,
    /// Whether its thread will get no further loop.
    is_dismissed: AtomicBool,
}

impl Turns {
    fn new(calls: Arc<Calls>) -> Self {
        Self { calls, own: Mutex::new(None), is_dismissed: false.into() }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Loop>> {
        self.own.lock().expect("the loop catches panics")
    }

    fn serve(&self, is_first: bool) {
        loop {
            thread::park();
            // The first loop must be free for the next blocking call at once.
            let has_stopped =
                |it: &mut Loop| it.run(|next| is_first && next == Next::OnWake) == Next::Never;
            let mut own = self.lock();
            own.take_if(has_stopped);
            if own.is_none() && self.is_dismissed.load(SeqCst) {
                return;
            }
        }
    }

    /// Runs a call, and those before it, on this thread if the loop is free.
    pub fn run(
        &self,
        collective: Collective,
        mut should_stop: impl FnMut() -> bool,
    ) -> Result<(), Error> {
        let call =
            Borrow { calls: &self.calls, number: self.calls.submit(collective, None, true)? };
        loop {
            if let Some(outcome) = self.take_turn(call.number) {
                return outcome;
            }
            // The loop is free meanwhile, since this runs the program's code.
            if should_stop() {
                self.calls.end(Error::Cancelled);
            }
        }
    }

    /// Returns within about [`CHECK_EVERY`].
    fn take_turn(&self, call: u64) -> Option<Result<(), Error>> {
        let (mut outcome, began) = (None, Instant::now());
        if let Ok(Some(own)) = self.own.try_lock().as_deref_mut() {
            let _mode = DefaultFloatMode::enter();
            let next = own.run(|_| {
                outcome = self.calls.outcome(call);
                outcome.is_some() || began.elapsed() >= CHECK_EVERY
            });
            match next {
                Next::Now | Next::OnArrival if outcome.is_none() => return None,
                // Another thread has started calls behind this one.
                Next::Now | Next::OnArrival => self.calls.wake_first(),
                Next::OnWake | Next::Never => {}
            }
        } else {
            self.calls.wake_first();
        }
        outcome.or_else(|| self.calls.wait(call, CHECK_EVERY))
    }
}

/// The memory of a blocking call, which a panic of the program's must not take from the threads.
struct Borrow<'a> {
    calls: &'a Calls,
    number: u64,
}

impl Drop for Borrow<'_> {
    fn drop(&mut self) {
        if thread::panicking() && self.calls.outcome(self.number).is_none() {
            self.calls.end(Error::Cancelled);
            self.calls.wait(self.number, Duration::MAX);
        }
    }
}
