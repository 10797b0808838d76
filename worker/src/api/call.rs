//! The handles to a worker's calls.

use std::{
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use swml_worker_core::{Calls, Error};

use crate::sys::fork::ProcessLocal;

/// A call's buffers stay in one place, which the handle and the table of calls both keep alive.
pub(super) type Buffers<B> = Arc<Mutex<Option<B>>>;

/// A call that has been started. It holds the buffers `B` until it ends.
///
/// A worker's calls end in the order in which they began. Dropping the handle does not stop one.
#[must_use = "only the handle says whether the call succeeded"]
pub struct Call<B> {
    pub(super) calls: ProcessLocal<Arc<Calls>>,
    /// Its number, or why it was refused.
    pub(super) number: Result<u64, Error>,
    pub(super) buffers: Buffers<B>,
}

impl<B> Call<B> {
    /// Waits up to `timeout` for the call to end, and returns how it has.
    pub fn outcome(&self, timeout: Duration) -> Option<Result<(), Error>> {
        let wait = || self.calls.get()?.wait(self.number.clone()?, timeout).transpose();
        wait().transpose()
    }

    /// Waits up to `timeout` for the call to end, and returns whether it has.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.outcome(timeout).is_some()
    }

    /// Whether the call has ended, well or not.
    pub fn is_done(&self) -> bool {
        self.wait_for(Duration::ZERO)
    }

    /// Waits for the call to end, and gives its buffers back.
    pub fn wait(self) -> Result<B, Error> {
        self.outcome(Duration::MAX).expect("the wait has no end")?;
        Ok(self.buffers.lock().ok().and_then(|mut it| it.take()).expect("only this takes them"))
    }
}

impl<B> fmt::Debug for Call<B> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Call").field("is_done", &self.is_done()).finish()
    }
}

/// Stops a [`Worker`](crate::Worker) from any thread.
#[derive(Clone)]
pub struct Canceller(pub(super) ProcessLocal<Arc<Calls>>);

impl Canceller {
    /// Makes the worker's unfinished calls fail with [`Error::Cancelled`], or else its next. The
    /// worker leaves its job, so the other ranks' calls fail too.
    pub fn cancel(&self) {
        self.0.get().into_iter().for_each(|calls| calls.end(Error::Cancelled));
    }
}

impl fmt::Debug for Canceller {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Canceller").finish_non_exhaustive()
    }
}
