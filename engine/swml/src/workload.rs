//! Calls with known results, which `swml allreduce` and `swml demo` time and check.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use serde::Serialize;
use swml_worker::{Number, Op, Reduction, Worker, bf16, f16, float_error_bound};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum ElementType {
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
    /// f32 that travels as bf16
    F32AsBf16,
}

/// A rank that makes up its own values.
pub struct Workload {
    pub worker: Worker,
    rank: i32,
    workers: i32,
    embeds: bool,
    calls: u32,
    /// Every type's values lie here, so that calls do not fault pages in.
    memory: Vec<u64>,
}

impl Workload {
    pub fn join(options: &swml_worker::Options) -> Result<Self> {
        let (rank, workers) = (options.rank as i32, options.workers as i32);
        Ok(Self {
            worker: Worker::join(options)?,
            rank,
            workers,
            embeds: options.embed,
            calls: 0,
            memory: Vec::new(),
        })
    }

    /// Makes one call, checks every result, and returns how long the call alone took.
    pub fn call(&mut self, element_type: ElementType, op: Op, len: usize) -> Result<Duration> {
        self.calls = self.calls.wrapping_add(1);
        let case = Case {
            call: self.calls,
            op,
            rank: self.rank,
            workers: self.workers,
            embeds: self.embeds,
        };
        let plain = Reduction::from(op);
        let widened = |value| bf16::from_f64(value).to_f32();
        match element_type {
            ElementType::I32 => self.run(plain, len, case.integers(|value| value as i32, 0)),
            ElementType::I64 => self.run(plain, len, case.integers(|value| value, 29)),
            ElementType::F16 => {
                self.run(plain, len, case.floats(Pattern::short, 11, f16::from_f64))
            }
            ElementType::Bf16 => {
                self.run(plain, len, case.floats(Pattern::short, 8, bf16::from_f64))
            }
            ElementType::F64 => {
                self.run(plain, len, case.floats(Pattern::float, 53, |value| value))
            }
            ElementType::F32AsBf16 => {
                self.run(Reduction::bf16_on_wire(op), len, case.floats(Pattern::short, 8, widened))
            }
            ElementType::F32 => {
                let (own, rounded, is_near) = case.floats(Pattern::float, 24, |value| value as f32);
                // The Tofino's format sums in fixed point.
                let is_close = |index, sum: f32| {
                    let exact = case.total().float(index);
                    let bound =
                        float_error_bound(case.workers as usize, case.largest_float(), exact);
                    is_near(index, sum) || op == Op::Sum && (f64::from(sum) - exact).abs() <= bound
                };
                self.run(plain, len, (own, rounded, is_close))
            }
        }
    }

    /// The functions give this rank's value and the expected result, and say if another will do.
    fn run<T: Number + PartialEq + fmt::Debug>(
        &mut self,
        reduction: Reduction,
        len: usize,
        (own, expected, is_close): (
            impl Fn(usize) -> T,
            impl Fn(usize) -> T,
            impl Fn(usize, T) -> bool,
        ),
    ) -> Result<Duration> {
        let words = len.div_ceil(size_of::<u64>() / size_of::<T>());
        let more = words.saturating_sub(self.memory.len());
        self.memory
            .try_reserve_exact(more)
            .with_context(|| format!("no room for {len} elements"))?;
        self.memory.resize(self.memory.len() + more, 0);
        let values = &mut bytemuck::cast_slice_mut(&mut self.memory)[..len];
        values.iter_mut().enumerate().for_each(|(index, value)| *value = own(index));

        let started = Instant::now();
        self.worker.allreduce_with(values, reduction)?;
        let time = started.elapsed();
        check(values, expected, is_close).map(|()| time)
    }
}

fn check<T: Copy + PartialEq + fmt::Debug>(
    results: &[T],
    expected: impl Fn(usize) -> T,
    is_close: impl Fn(usize, T) -> bool,
) -> Result<()> {
    let is_wrong =
        |&(index, &result): &(usize, &T)| result != expected(index) && !is_close(index, result);
    match results.iter().enumerate().find(is_wrong) {
        None => Ok(()),
        Some((index, result)) => bail!(
            "wrong sum: element {index} is {result:?} and should be {:?}; if every rank runs this \
             version of swml, the switch or the network has damaged it",
            expected(index)
        ),
    }
}

/// One call, as one rank sees it.
#[derive(Clone, Copy)]
struct Case {
    call: u32,
    op: Op,
    rank: i32,
    workers: i32,
    embeds: bool,
}

impl Case {
    /// Ranks repeat their values from here on, which keeps each value exact in its type.
    const DISTINCT_RANKS: i32 = 128;

    fn of_rank(self, rank: i32) -> Pattern {
        Pattern { call: self.call, bases: 1, steps: rank % Self::DISTINCT_RANKS }
    }

    fn total(self) -> Pattern {
        let (whole, rest) =
            (self.workers / Self::DISTINCT_RANKS, self.workers % Self::DISTINCT_RANKS);
        let below = |count| count * (count - 1) / 2;
        Pattern {
            call: self.call,
            bases: self.workers,
            steps: whole * below(Self::DISTINCT_RANKS) + below(rest),
        }
    }

    /// Values rise or fall with the rank, so these two hold the least and the greatest.
    fn ends(self) -> [Pattern; 2] {
        [self.of_rank(0), self.of_rank(self.workers.min(Self::DISTINCT_RANKS) - 1)]
    }

    /// Sums may wrap. For min and max, values are cut short so that they do not.
    fn integers<T>(
        self,
        cast: impl Fn(i64) -> T + Copy,
        shift: u32,
    ) -> (impl Fn(usize) -> T, impl Fn(usize) -> T, impl Fn(usize, T) -> bool) {
        let cut = if self.op == Op::Sum { 0 } else { 9 };
        let value = move |pattern: Pattern, index| pattern.integer(index, cut) << shift;
        let (own, total, [first, last]) = (self.of_rank(self.rank), self.total(), self.ends());
        let expected = move |index| match self.op {
            Op::Min => cast(value(first, index).min(value(last, index))),
            Op::Max => cast(value(first, index).max(value(last, index))),
            _ => cast(value(total, index)),
        };
        (move |index| cast(value(own, index)), expected, |_, _| false)
    }

    /// The type has `digits` significant bits.
    fn floats<T: Into<f64>>(
        self,
        value: impl Fn(Pattern, usize) -> f64 + Copy,
        digits: i32,
        round: impl Fn(f64) -> T + Copy,
    ) -> (impl Fn(usize) -> T, impl Fn(usize) -> T, impl Fn(usize, T) -> bool) {
        let (own, total, [first, last]) = (self.of_rank(self.rank), self.total(), self.ends());
        let expected = move |index| match self.op {
            Op::Min => round(value(first, index).min(value(last, index))),
            Op::Max => round(value(first, index).max(value(last, index))),
            Op::Avg => round(value(total, index) / f64::from(self.workers)),
            _ => round(value(total, index)),
        };
        // With embedded shares, each host's part is rounded too.
        let is_near = move |index, result: T| {
            let count = if self.op == Op::Avg { 1 } else { self.workers };
            let magnitudes =
                value(first, index).abs().max(value(last, index).abs()) * f64::from(count);
            let subnormals =
                if digits == 11 { f64::from(self.workers) * 0.5_f64.powi(25) } else { 0.0 };
            let bound = 3.0 * magnitudes * 0.5_f64.powi(digits) + subnormals;
            self.embeds
                && matches!(self.op, Op::Sum | Op::Avg)
                && (result.into() - expected(index).into()).abs() <= bound
        };
        (move |index| round(value(own, index)), expected, is_near)
    }

    fn largest_float(self) -> f32 {
        (f64::from(1 << 23) * self.total().unit()) as f32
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
    /// `base` and `step` lose this many of their 32 bits.
    fn combine(self, index: usize, base_cut: u32, step_cut: u32) -> i64 {
        let seed = (index as u32 ^ self.call.wrapping_mul(0x85eb_ca6b)).wrapping_mul(0x9e37_79b1);
        let base = (seed ^ seed >> 15).wrapping_mul(0xc2b2_ae35);
        let step = (base ^ base >> 13).wrapping_mul(0x27d4_eb2f);
        i64::from(base.cast_signed() >> base_cut) * i64::from(self.bases)
            + i64::from(step.cast_signed() >> step_cut) * i64::from(self.steps)
    }

    fn integer(self, index: usize, cut: u32) -> i64 {
        self.combine(index, cut, cut)
    }

    /// One rank's value is at most 2^23 units, which an `f32` holds exactly.
    fn float(self, index: usize) -> f64 {
        self.combine(index, 9, 16) as f64 * self.unit()
    }

    /// One rank's value is under 2^8 units, which both 16-bit types hold exactly.
    fn short(self, index: usize) -> f64 {
        self.combine(index, 24, 31) as f64 / f64::from(8 << (self.call % 5))
    }

    /// A power of two that changes from call to call.
    fn unit(self) -> f64 {
        f64::from(1 << (self.call % 5 * 7)) / (1_u64 << 40) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_passes_the_sum_of_all_ranks_and_no_other() {
        let case = |rank| Case { call: 3, op: Op::Sum, rank, workers: 130, embeds: false };
        let check_sum_of = |ranks: &[i32]| {
            let own = |rank, at| case(rank).integers(|value| value as i32, 0).0(at);
            let sum = |at| ranks.iter().fold(0, |sum, &rank| own(rank, at).wrapping_add(sum));
            let (_, expected, is_close) = case(0).integers(|value| value as i32, 0);
            check(&(0..50).map(sum).collect::<Vec<_>>(), expected, is_close)
        };
        let mut ranks: Vec<_> = (0..130).collect();
        check_sum_of(&ranks).unwrap();
        for at in 0..50 {
            let own = |rank| case(0).of_rank(rank);
            let floats = ranks.iter().map(|&rank| f64::from(own(rank).float(at) as f32));
            assert_eq!(floats.sum::<f64>(), case(0).total().float(at));
            let shorts = ranks.iter().map(|&rank| bf16::from_f64(own(rank).short(at)).to_f64());
            assert_eq!(shorts.sum::<f64>(), case(0).total().short(at));
        }
        ranks[5] = 6;
        assert!(check_sum_of(&ranks).unwrap_err().to_string().contains("wrong sum: element 0"));
    }
}
