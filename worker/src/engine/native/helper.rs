//! A thread that runs one more lane of a rank, for its piece of each long call.

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use swml_wire::native::Operation;

use super::lane::Lane;
use crate::{
    Canceller, Error, Statistics,
    embedded::HostValues,
    engine::Account,
    error::failed_to,
    idle::{self, Spinner},
    interrupts::Interrupts,
    stop,
    tensor::{Tensor, Tensors},
};

/// A helper's piece of a call.
pub struct Assignment {
    pub call: u32,
    pub operation: Operation,
    pub own: Box<dyn Tensor>,
    pub host: HostValues,
}

/// Dropping it stops its thread.
pub struct Helper {
    assignments: Sender<Assignment>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    interrupts: Arc<Interrupts>,
    /// It is rung when an assignment ends, well or not.
    driver: Arc<Interrupts>,
    has_result: AtomicBool,
    report: Mutex<Report>,
}

#[derive(Default)]
pub struct Report {
    /// The assignments that are done, and that the engine has yet to count off.
    pub finished: usize,
    pub statistics: Statistics,
    pub account: Option<Account>,
    /// Why the thread has ended.
    failure: Option<Error>,
}

impl Helper {
    pub fn start(lane: Lane, driver: Arc<Interrupts>) -> Result<Self, Error> {
        let (interrupts, (has_result, report)) = (Interrupts::new(false)?, Default::default());
        let shared = Arc::new(Shared { interrupts, driver, has_result, report });
        let (assignments, queue) = mpsc::channel();
        let mut ending = Ending { shared: shared.clone(), error: Error::Poisoned };
        let run = move || ending.after(|shared| shared.run(lane, &queue));
        let thread = thread::Builder::new().name("swml-lane".into()).spawn(run);
        let thread = Some(thread.map_err(failed_to("start a thread for calls"))?);
        Ok(Self { assignments, shared, thread })
    }

    pub fn assign(&self, assignment: Assignment) {
        // A thread that has ended has reported why.
        self.assignments.send(assignment).ok();
        self.shared.interrupts.ring();
    }

    /// `error` stands for the departure, which the driver explains.
    pub fn note_departure(&self, error: Error) {
        self.shared.interrupts.report_departure(error);
    }

    pub fn canceller(&self) -> Canceller {
        Canceller(self.shared.interrupts.clone())
    }

    /// Returns whether any result has come since the last time.
    pub fn take_progress(&self) -> bool {
        self.shared.has_result.swap(false, Relaxed)
    }

    /// Why it will never finish its oldest assignment.
    pub fn failure(&self) -> Option<Error> {
        let report = self.report();
        report.failure.as_ref().filter(|_| report.finished == 0).map(Error::duplicate)
    }

    pub fn report(&self) -> MutexGuard<'_, Report> {
        self.shared.report()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.canceller().cancel();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Reports the end of the thread, even by a panic.
struct Ending {
    shared: Arc<Shared>,
    error: Error,
}

impl Ending {
    fn after(&mut self, run: impl FnOnce(&Shared) -> Result<Infallible, Error>) {
        let Err(error) = run(&self.shared);
        self.error = error;
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.shared.report().failure = Some(self.error.duplicate());
        self.shared.driver.ring();
    }
}

impl Shared {
    fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, mut lane: Lane, queue: &Receiver<Assignment>) -> Result<Infallible, Error> {
        let (started, mut calls) = (Instant::now(), Tensors::new());
        let (mut spinner, mut last_reply) = (Spinner::default(), Duration::ZERO);
        loop {
            // This comes before the look for assignments, so that a ring for a later one is kept.
            let interrupts = self.interrupts.take().unwrap_or_default();
            let now = started.elapsed();
            interrupts.end.map_or(Ok(()), Err)?;
            if interrupts.departure.is_some() {
                lane.note_departure(now);
            }
            for Assignment { call, operation, own, host } in queue.try_iter() {
                calls.push_back(own);
                lane.begin(call, operation, host);
                last_reply = now;
            }
            if calls.is_empty() {
                if !spinner.spin(now - last_reply, now) {
                    idle::sleep(&self.interrupts, Vec::new(), None)?;
                }
                continue;
            }

            let outcome = self.poll(&mut lane, &mut calls, now);
            while lane.finished() {
                calls.pop_front();
                let mut report = self.report();
                (report.statistics, report.account) = (lane.statistics(), None);
                report.finished += 1;
                self.driver.ring();
            }
            if outcome? {
                last_reply = now;
            } else if !spinner.spin(now - last_reply, now) {
                self.report().account = lane.account(now);
                let wake = lane.next_tick().unwrap_or(Duration::MAX).min(now + stop::CHECK_EVERY);
                let timeout = wake.saturating_sub(started.elapsed());
                idle::sleep(&self.interrupts, lane.descriptors(), Some(timeout))?;
            }
        }
    }

    fn poll(&self, lane: &mut Lane, calls: &mut Tensors<'_>, now: Duration) -> Result<bool, Error> {
        let (has_received, has_result) = lane.receive(calls, now)?;
        if has_result {
            self.has_result.store(true, Relaxed);
        }
        Ok(lane.send(calls, now)? || has_received)
    }
}
