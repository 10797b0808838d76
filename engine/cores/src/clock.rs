use std::time::{Duration, Instant, SystemTime};

use swml_switch::Nanos;

/// The clock of every [`Nanos`] that the cores record.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    start: Instant,
    wall_start: SystemTime,
}

impl Clock {
    pub(crate) fn start() -> Self {
        Self { start: Instant::now(), wall_start: SystemTime::now() }
    }

    #[inline]
    pub fn now(&self) -> Nanos {
        self.start.elapsed().as_nanos() as Nanos
    }

    pub fn wall_time(&self, time: Nanos) -> SystemTime {
        self.wall_start + Duration::from_nanos(time)
    }
}
