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

    pub fn read_at(&self) -> Instant {
        self.read_at
    }

    /// The time, if the thread has meant to sleep for up to `sleep` since it last asked.
    #[inline]
    pub fn after_sleep(&mut self, sleep: Duration) -> Duration {
        let before = std::mem::replace(&mut self.read_at, Instant::now());
        self.time += (self.read_at - before).min(sleep + MAX_STEP);
        self.time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    const GAP: Duration = Duration::from_secs(10);

    fn last_read_a_gap_ago() -> Clock {
        Clock { read_at: Instant::now() - GAP, time: HOUR }
    }

    #[test]
    fn a_suspension_counts_as_one_step() {
        assert_eq!(last_read_a_gap_ago().now(), HOUR + MAX_STEP);
        assert_eq!(last_read_a_gap_ago().after_sleep(GAP / 10), HOUR + GAP / 10 + MAX_STEP);
    }

    #[test]
    fn a_sleep_counts_for_as_long_as_it_took() {
        let time = last_read_a_gap_ago().after_sleep(HOUR);
        assert!((HOUR + GAP..HOUR + HOUR).contains(&time), "{time:?}");
    }

    #[test]
    fn it_counts_from_its_start() {
        assert!(Clock::new(Instant::now() - GAP).now() >= GAP);
    }
}
