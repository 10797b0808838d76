//! How long calls took, and the speed that follows from that.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

/// The durations of calls of one length.
pub struct Timings {
    nanoseconds: Histogram<u64>,
    total: Duration,
}

#[derive(Serialize)]
pub struct Speed {
    /// Elements of one rank's slice, for each second spent in calls.
    elements_per_second: f64,
    latency_us: Latency,
}

#[derive(Serialize)]
struct Latency {
    p50: f64,
    p99: f64,
    p99_9: f64,
    max: f64,
}

impl Timings {
    pub fn new() -> Self {
        let nanoseconds = Histogram::new(3).expect("three significant digits are allowed");
        Self { nanoseconds, total: Duration::ZERO }
    }

    pub fn record(&mut self, call: Duration) {
        self.nanoseconds.record(call.as_nanos() as u64).expect("the histogram grows as needed");
        self.total += call;
    }

    pub fn speed(&self, elements: usize) -> Speed {
        let seconds = self.total.as_secs_f64().max(1e-9);
        let [p50, p99, p99_9, max] = [0.5, 0.99, 0.999, 1.0]
            .map(|quantile| self.nanoseconds.value_at_quantile(quantile) as f64 / 1e3);
        Speed {
            elements_per_second: (elements as f64 * self.nanoseconds.len() as f64 / seconds)
                .round(),
            latency_us: Latency { p50, p99, p99_9, max },
        }
    }
}

impl Speed {
    pub fn throughput(&self) -> String {
        match self.elements_per_second {
            rate if rate < 1e6 => format!("{:.1} k elements/s", rate / 1e3),
            rate => format!("{:.1} M elements/s", rate / 1e6),
        }
    }

    pub fn latency(&self) -> String {
        let Latency { p50, p99, p99_9, .. } = self.latency_us;
        let [p50, p99, p99_9] = [p50, p99, p99_9].map(|us| Duration::from_secs_f64(us / 1e6));
        format!("p50 {p50:.1?}, p99 {p99:.1?}, p99.9 {p99_9:.1?}")
    }
}
