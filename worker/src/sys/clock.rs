//! A clock that stands still while the process is suspended, so that no timeout passes meanwhile.

use std::time::{Duration, Instant};

/// A thread that runs reads its clock at least this often, apart from the sleeps that it announces.
const MAX_STEP: Duration = Duration::from_millis(500);

pub struct Clock {
    read_at: Instant,
    time: Duration,
}

impl Clock {
    pub fn new(start: Instant) -> Self {
        Self { read_at: Instant::now(), time: start.elapsed() }
    }

    #[inline]
    pub fn now(&mut self) -> Duration {
        self.after_sleep(Duration::ZERO)
    }

    /// The time, if the thread has meant to sleep for up to `sleep` since it last asked.
    #[inline]
    pub fn after_sleep(&mut self, sleep: Duration) -> Duration {
        let before = std::mem::replace(&mut self.read_at, Instant::now());
        self.time += (self.read_at - before).min(sleep + MAX_STEP);
        self.time
    }
}
