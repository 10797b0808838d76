//! Makes up the values of a call, so that each rank can check its results alone.

use std::fmt;

use anyhow::{Result, bail};
use swml_worker::Op;

/// `results` begin at the call's element `first`.
pub fn check<T: Copy + PartialEq + fmt::Debug>(
    results: &[T],
    first: usize,
    expected: impl Fn(usize) -> T,
    is_close: impl Fn(usize, T) -> bool,
) -> Result<()> {
    let is_wrong =
        |&(index, &result): &(usize, &T)| result != expected(index) && !is_close(index, result);
    match (first..).zip(results).find(is_wrong) {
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
pub struct Case {
    pub call: u32,
    pub op: Op,
    pub rank: i32,
    pub workers: i32,
    pub embeds: bool,
    /// In an all-gather, this is the length of a segment.
    pub gathered: Option<usize>,
}

impl Case {
    /// Ranks repeat their values from here on, which keeps each value exact in its type.
    const DISTINCT_RANKS: i32 = 128;

    fn of_rank(self, rank: i32) -> Pattern {
        Pattern { call: self.call, bases: 1, steps: rank % Self::DISTINCT_RANKS }
    }

    /// In an all-gather, the rank whose value the element must have.
    fn source(self, index: usize) -> Option<Pattern> {
        self.gathered.map(|segment| self.of_rank((index / segment) as i32))
    }

    pub fn total(self) -> Pattern {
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
    pub fn integers<T>(
        self,
        cast: impl Fn(i64) -> T + Copy,
        shift: u32,
    ) -> (impl Fn(usize) -> T, impl Fn(usize) -> T, impl Fn(usize, T) -> bool) {
        let cut = if self.op == Op::Sum { 0 } else { 9 };
        let value = move |pattern: Pattern, index| pattern.integer(index, cut) << shift;
        let (own, total, [first, last]) = (self.of_rank(self.rank), self.total(), self.ends());
        let expected = move |index| match (self.source(index), self.op) {
            (Some(source), _) => cast(value(source, index)),
            (_, Op::Min) => cast(value(first, index).min(value(last, index))),
            (_, Op::Max) => cast(value(first, index).max(value(last, index))),
            _ => cast(value(total, index)),
        };
        (move |index| cast(value(own, index)), expected, |_, _| false)
    }

    /// The type has `digits` significant bits.
    pub fn floats<T: Into<f64>>(
        self,
        value: impl Fn(Pattern, usize) -> f64 + Copy,
        digits: i32,
        round: impl Fn(f64) -> T + Copy,
    ) -> (impl Fn(usize) -> T, impl Fn(usize) -> T, impl Fn(usize, T) -> bool) {
        let (own, total, [first, last]) = (self.of_rank(self.rank), self.total(), self.ends());
        let expected = move |index| match (self.source(index), self.op) {
            (Some(source), _) => round(value(source, index)),
            (_, Op::Min) => round(value(first, index).min(value(last, index))),
            (_, Op::Max) => round(value(first, index).max(value(last, index))),
            (_, Op::Avg) => round(value(total, index) / f64::from(self.workers)),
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

    /// Whether a result of [`Pattern::short`] values is within MXFP8's documented bound.
    pub fn is_within_mxfp8(self, index: usize, result: f64) -> bool {
        let (workers, [first, last]) = (f64::from(self.workers), self.ends());
        let magnitude = first.short(index).abs().max(last.short(index).abs());
        let largest = 256.0 * first.short_unit();
        let sum = if self.op == Op::Avg { result * workers } else { result };
        (sum - self.total().short(index)).abs() <= workers * (0.14 * magnitude + largest / 65536.0)
    }

    pub fn largest_float(self) -> f32 {
        (f64::from(1 << 23) * self.total().unit()) as f32
    }
}

/// The values `bases * base + steps * step`, where `base` and `step` are random for each element of
/// each call. Rank `r` has one base and `r` steps. Ranks therefore differ, and each knows the sum
/// without making up the values of the others.
#[derive(Clone, Copy)]
pub struct Pattern {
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
    pub fn float(self, index: usize) -> f64 {
        self.combine(index, 9, 16) as f64 * self.unit()
    }

    /// One rank's value is under 2^8 units, which both 16-bit types hold exactly.
    pub fn short(self, index: usize) -> f64 {
        self.combine(index, 24, 31) as f64 * self.short_unit()
    }

    fn short_unit(self) -> f64 {
        1.0 / f64::from(8 << (self.call % 5))
    }

    /// A power of two that changes from call to call.
    fn unit(self) -> f64 {
        f64::from(1 << (self.call % 5 * 7)) / (1_u64 << 40) as f64
    }
}

#[cfg(test)]
mod tests {
    use swml_worker::bf16;

    use super::*;

    #[test]
    fn the_check_passes_the_sum_of_all_ranks_and_no_other() {
        let case =
            |rank| Case { call: 3, op: Op::Sum, rank, workers: 130, embeds: false, gathered: None };
        let check_sum_of = |ranks: &[i32]| {
            let own = |rank, at| case(rank).integers(|value| value as i32, 0).0(at);
            let sum = |at| ranks.iter().fold(0, |sum, &rank| own(rank, at).wrapping_add(sum));
            let (_, expected, is_close) = case(0).integers(|value| value as i32, 0);
            check(&(0..50).map(sum).collect::<Vec<_>>(), 0, expected, is_close)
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

    #[test]
    fn mxfp8s_bound_allows_two_roundings_but_no_missing_rank() {
        let case =
            Case { call: 3, op: Op::Sum, rank: 0, workers: 4, embeds: false, gathered: None };
        let passes = |factor: f64| {
            (0..50).all(|at| case.is_within_mxfp8(at, case.total().short(at) * factor))
        };
        assert!(passes(1.125) && !passes(0.75) && !passes(f64::NAN));
    }
}
