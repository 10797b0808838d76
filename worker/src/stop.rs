//! Lets the caller stop a join that is waiting, as for Ctrl-C.

use std::{
    panic,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{Error, error::failed_to};

/// How often a wait looks whether it should stop.
pub const CHECK_EVERY: Duration = Duration::from_millis(100);
/// A join that was stopped has this long to withdraw its claim, before the caller goes on without it.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(1);

/// Tells the thread that joins to give up.
#[derive(Clone, Debug, Default)]
pub struct StopFlag(Arc<AtomicBool>);

impl StopFlag {
    pub fn check(&self) -> Result<(), Error> {
        if self.0.load(SeqCst) { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Calls `wait` with nearer deadlines, until it returns something or `deadline` has passed.
    pub fn wait_until<T>(
        &self,
        deadline: Instant,
        mut wait: impl FnMut(Instant) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        loop {
            self.check()?;
            let end = deadline.min(Instant::now() + CHECK_EVERY);
            match wait(end)? {
                None if end < deadline => {}
                outcome => return Ok(outcome),
            }
        }
    }
}

/// Runs `task` on a thread of its own, and raises its flag once `should_stop` says so.
pub fn run_unless<T: Send + 'static>(
    task: impl FnOnce(StopFlag) -> Result<T, Error> + Send + 'static,
    mut should_stop: impl FnMut() -> bool,
) -> Result<T, Error> {
    let (flag, (sender, outcome)) = (StopFlag::default(), mpsc::channel());
    let for_task = flag.clone();
    let run = move || _ = sender.send(task(for_task));
    let thread = thread::Builder::new().name("swml-join".into()).spawn(run);
    let thread = thread.map_err(failed_to("start a thread for joining"))?;
    loop {
        match outcome.recv_timeout(CHECK_EVERY) {
            Err(RecvTimeoutError::Timeout) if should_stop() => {
                flag.0.store(true, SeqCst);
                outcome.recv_timeout(WITHDRAWAL_TIMEOUT).ok();
                return Err(Error::Cancelled);
            }
            Err(RecvTimeoutError::Timeout) => {}
            outcome => {
                thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
                return outcome.expect("a thread that has not panicked has sent it");
            }
        }
    }
}
