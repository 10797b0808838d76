//! Calls with known sums, which `swml allreduce` and `swml demo` time and check.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use hdrhistogram::Histogram;
use serde::Serialize;
use swml_worker::{Element, Worker, float_error_bound};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ElementType {
    I32,
    F32,
}

/// A rank that makes up its own values.
pub struct Workload {
    pub worker: Worker,
    rank: i32,
    workers: i32,
    calls: u32,
    integers: Vec<i32>,
    floats: Vec<f32>,
}

impl Workload {
    pub fn join(options: &swml_worker::Options) -> Result<Self> {
        Ok(Self {
            worker: Worker::join(options)?,
            rank: options.rank as i32,
            workers: options.workers as i32,
            calls: 0,
            integers: Vec::new(),
            floats: Vec::new(),
        })
    }

    /// Makes one call, checks every sum, and returns how long the call alone took.
    pub fn call(&mut self, element_type: ElementType, len: usize) -> Result<Duration> {
        self.calls = self.calls.wrapping_add(1);
        let own = Pattern { call: self.calls, bases: 1, steps: self.rank };
        let steps = self.workers * (self.workers - 1) / 2;
        let total = Pattern { bases: self.workers, steps, ..own };
        match element_type {
            ElementType::I32 => {
                let values = &mut self.integers;
                let time = reduce(&mut self.worker, values, len, |index| own.integer(index))?;
                check(values, |index| total.integer(index), |sum, exact| sum == exact)?;
                Ok(time)
            }
            ElementType::F32 => {
                let values = &mut self.floats;
                let time = reduce(&mut self.worker, values, len, |index| own.float(index) as f32)?;
                let (workers, largest) = (self.workers as usize, own.largest_float());
                let is_close = |sum: f32, exact: f64| {
                    (f64::from(sum) - exact).abs() <= float_error_bound(workers, largest, exact)
                };
                check(values, |index| total.float(index), is_close)?;
                Ok(time)
            }
        }
    }
}

fn reduce<T: Element>(
    worker: &mut Worker,
    values: &mut Vec<T>,
    len: usize,
    value: impl Fn(usize) -> T,
) -> Result<Duration> {
    values.clear();
    values.try_reserve_exact(len).with_context(|| format!("no room for {len} elements"))?;
    values.extend((0..len).map(value));
    let started = Instant::now();
    worker.allreduce(values)?;
    Ok(started.elapsed())
}

fn check<T: Copy + fmt::Debug, Exact: fmt::Debug>(
    sums: &[T],
    exact: impl Fn(usize) -> Exact,
    is_right: impl Fn(T, Exact) -> bool,
) -> Result<()> {
    match sums.iter().enumerate().find(|&(index, &sum)| !is_right(sum, exact(index))) {
        None => Ok(()),
        Some((index, sum)) => bail!(
            "wrong sum: element {index} is {sum:?} and should be {:?}; if every rank runs this \
             version of swml, the switch or the network has damaged it",
            exact(index)
        ),
    }
}

/// The values `bases * base + steps * step`, where `base` and `step` are random for each element of
/// each call. Rank `r` has one base and `r` steps. Ranks therefore differ, and each knows the sum
/// without making up the values of the others.
#[derive(Clone, Copy)]
struct Pattern {
    call: u32,
    bases: i32,
    steps: i32,
}

impl Pattern {
    fn base_and_step(self, index: usize) -> (i32, i32) {
        let seed = (index as u32 ^ self.call.wrapping_mul(0x85eb_ca6b)).wrapping_mul(0x9e37_79b1);
        let base = (seed ^ seed >> 15).wrapping_mul(0xc2b2_ae35);
        (base.cast_signed(), (base ^ base >> 13).wrapping_mul(0x27d4_eb2f).cast_signed())
    }

    fn integer(self, index: usize) -> i32 {
        let (base, step) = self.base_and_step(index);
        base.wrapping_mul(self.bases).wrapping_add(step.wrapping_mul(self.steps))
    }

    /// One rank's value is at most 2^23 units, which an `f32` holds exactly.
    fn float(self, index: usize) -> f64 {
        let (base, step) = self.base_and_step(index);
        f64::from((base >> 9) * self.bases + (step >> 16) * self.steps) * self.unit()
    }

    fn largest_float(self) -> f32 {
        (f64::from(1 << 23) * self.unit()) as f32
    }

    /// A power of two that changes from call to call.
    fn unit(self) -> f64 {
        f64::from(1 << (self.call % 5 * 7)) / (1_u64 << 40) as f64
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_passes_the_sum_of_all_ranks_and_no_other() {
        let rank = |steps| Pattern { call: 3, bases: 1, steps };
        let total = Pattern { call: 3, bases: 128, steps: 128 * 127 / 2 };
        let check_sum_of = |ranks: &[i32]| {
            let sum = |at| ranks.iter().fold(0, |sum, &r| rank(r).integer(at).wrapping_add(sum));
            check(&(0..50).map(sum).collect::<Vec<_>>(), |at| total.integer(at), |a, b| a == b)
        };
        let mut ranks: Vec<_> = (0..128).collect();
        check_sum_of(&ranks).unwrap();
        for at in 0..50 {
            let sum: f64 = ranks.iter().map(|&r| f64::from(rank(r).float(at) as f32)).sum();
            assert_eq!(sum, total.float(at));
        }
        ranks[5] = 6;
        assert!(check_sum_of(&ranks).unwrap_err().to_string().contains("wrong sum: element 0"));
    }
}
