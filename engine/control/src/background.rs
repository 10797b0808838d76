//! What the controller's own threads share.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// A thread that is asked to stop, and waited for, when this is dropped.
pub(crate) struct Background {
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    /// `run` gets a function that says whether it should return.
    pub fn start(
        name: &str,
        run: impl FnOnce(&dyn Fn() -> bool) + Send + 'static,
    ) -> io::Result<Self> {
        let is_stopping = Arc::new(AtomicBool::new(false));
        let flag = is_stopping.clone();
        let thread =
            thread::Builder::new().name(name.into()).spawn(move || run(&|| flag.load(Relaxed)))?;
        Ok(Self { is_stopping, thread: Some(thread) })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

/// A timer that is due at once, and then once in each period.
pub(crate) struct Timer {
    period: Duration,
    next: Instant,
}

impl Timer {
    pub fn new(period: Duration) -> Self {
        Self { period, next: Instant::now() }
    }

    pub fn is_due(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now + self.period;
        }
        is_due
    }
}
