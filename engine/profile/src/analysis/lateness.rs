//! Decides which ranks are late, and whether more often than chance explains.
//!
//! Some rank always comes last. Ranks that share a core, or that the switch reads in turn, even
//! come in the same order every time, at even intervals. But then the last of them takes at most
//! twice as long as the median one. A scheduler's delays can be longer, but they move from rank to
//! rank. So a rank is *late* only when it is further behind than taking turns explains
//! ([`ArrivalSpread`]), and *slow* only when it keeps being late ([`LatenessCounts`]).

use crate::sample::{MICROSECOND, MILLISECOND, Nanos};
use crate::units::ratio;

/// Below this, a difference is the batching of NICs and of the switch.
pub const BATCHING: Nanos = 50 * MICROSECOND;
/// A rank may have to wait this long for its turn on a core, every time.
const TIME_SLICE: Nanos = 4 * MILLISECOND;
/// A lag beyond this is worth naming even when it happens only now and then.
const VERY_LATE: Nanos = 20 * MILLISECOND;

/// Where the bulk of the ranks arrived, and how far behind it another may be.
#[derive(Clone, Copy, Debug)]
pub struct ArrivalSpread {
    median: Nanos,
    pub tolerance: Nanos,
}

impl ArrivalSpread {
    /// `ready` is when the ranks were free to send, if that is known. `burst` is how long one rank
    /// keeps the way busy for the next.
    pub fn of(arrivals: &[Nanos], ready: Option<Nanos>, burst: Nanos) -> Self {
        let median = lower_median(arrivals.iter().copied());
        let lead = median - arrivals.iter().copied().min().unwrap_or(median);
        let beyond_scheduling = TIME_SLICE + 2 * lead + burst;
        let beyond_taking_turns = ready.map(|ready| 2 * (median + burst).saturating_sub(ready));
        let tolerance = beyond_taking_turns.map_or(beyond_scheduling, |t| t.min(beyond_scheduling));
        Self { median, tolerance: tolerance.max(BATCHING) }
    }

    pub fn lag(&self, arrival: Nanos) -> Nanos {
        arrival.saturating_sub(self.median)
    }

    pub fn is_late(&self, arrival: Nanos) -> bool {
        self.lag(arrival) > self.tolerance
    }
}

/// `values` has at most one value for each rank.
pub fn lower_median(values: impl Iterator<Item = Nanos>) -> Nanos {
    let mut sorted = [0; swml_wire::MAX_WORKERS];
    let count = sorted.iter_mut().zip(values).map(|(place, value)| *place = value).count();
    *sorted[..count].select_nth_unstable((count - 1) / 2).1
}

#[derive(Clone, Copy, Debug, Default)]
struct RankLateness {
    late: f64,
    very_late: f64,
    lag: f64,
}

/// How often each rank was late, over trials that are independent of each other.
#[derive(Clone, Debug, Default)]
pub struct LatenessCounts {
    pub trials: f64,
    ranks: Vec<RankLateness>,
}

/// The figures of a rank that is late too often for chance.
#[derive(Clone, Copy, Debug)]
pub struct Lateness {
    pub trials: f64,
    pub late: f64,
    /// The mean lag over the trials in which the rank was late.
    pub lag_s: f64,
}

impl LatenessCounts {
    pub fn new(workers: usize) -> Self {
        Self { trials: 0.0, ranks: vec![RankLateness::default(); workers] }
    }

    /// The slots of one window are late together, so each has only a part of one trial's `weight`.
    pub fn add(&mut self, arrivals: &[Nanos], spread: ArrivalSpread, weight: f64) {
        self.trials += weight;
        for (record, &arrival) in self.ranks.iter_mut().zip(arrivals) {
            if spread.is_late(arrival) {
                record.late += weight;
                record.lag += weight * spread.lag(arrival) as f64;
                if spread.lag(arrival) > VERY_LATE {
                    record.very_late += weight;
                }
            }
        }
    }

    /// Returns `None` unless the rank is usually late, or is very late more often than the others.
    pub fn of_rank(&self, rank: usize) -> Option<Lateness> {
        let RankLateness { late, lag, .. } = self.ranks[rank];
        let share = ratio(late, self.trials);
        // A sign test: at most half of the ranks can be late, so chance gives at most one half.
        let is_usual = share >= 2.0 / 3.0 && late - self.trials / 2.0 >= 0.98 * self.trials.sqrt();
        let very_late: Vec<_> = self.ranks.iter().map(|record| record.very_late).collect();
        let is_recurrent =
            very_late[rank] >= self.trials / 10.0 && stands_out(&very_late, rank, 8.0);
        let lag_s = ratio(lag, late) / 1e9;
        (is_usual || is_recurrent).then_some(Lateness { trials: self.trials, late, lag_s })
    }
}

/// Whether `rank` has too many events for them to have fallen on all ranks alike.
pub fn stands_out(events: &[f64], rank: usize, factor: f64) -> bool {
    let others = events.iter().enumerate().map(|(other, &n)| if other == rank { 0.0 } else { n });
    // Two bad paths must not hide each other, so the worst quarter of the others is left out.
    let mut others: Vec<_> = others.collect();
    others.sort_by(f64::total_cmp);
    let usual = &others[1..others.len() - others.len() / 4];
    !usual.is_empty()
        && events[rank] >= factor * (1.0 + usual.iter().sum::<f64>() / usual.len() as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_take_turns_are_not_late() {
        for workers in 1..=128 {
            for cores in 1..=8 {
                for step in [MICROSECOND, 300 * MICROSECOND, 3 * MILLISECOND] {
                    let arrivals: Vec<_> = (0..workers).map(|r| (r / cores + 1) * step).collect();
                    let spread = ArrivalSpread::of(&arrivals, Some(0), 0);
                    let late = arrivals.iter().filter(|&&arrival| spread.is_late(arrival)).count();
                    assert_eq!(late, 0, "{workers} workers on {cores} cores, {step} ns each");
                }
            }
        }
    }

    #[test]
    fn it_takes_four_trials_to_find_a_rank_slow() {
        let arrivals = [MILLISECOND, 10 * MILLISECOND, MILLISECOND];
        let mut counts = LatenessCounts::new(3);
        for _ in 0..4 {
            assert!(counts.of_rank(1).is_none());
            counts.add(&arrivals, ArrivalSpread::of(&arrivals, Some(0), 0), 1.0);
        }
        assert_eq!(counts.of_rank(1).unwrap().lag_s, 0.009);
        assert!(counts.of_rank(0).is_none());
    }
}
