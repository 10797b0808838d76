//! Rank 0 chooses how many threads carry the job's calls, by trying.
//!
//! Busy threads are only a hint, since a thread that polls a full link finds a packet every time.
//! So the job's rate decides, and a step that has not paid is tried less and less often.

use std::mem::take;

/// Each count would be at least a third faster than the one before, which shows above the noise.
const COUNTS: [usize; 8] = [1, 2, 3, 4, 6, 8, 12, 16];
/// A count's rate is the median of this many samples. The first has the windows' slow start.
const SAMPLES: usize = 3;
/// More threads must be this much faster to be taken on, and this much to stay.
const GAIN_TO_ADD: f64 = 1.15;
const GAIN_TO_STAY: f64 = 1.08;
/// In samples. A trial that fails takes 3, and so costs little even the first time.
const FIRST_REST: u32 = 40;
const LONGEST_REST: u32 = 2560;

/// When a step in one direction is next worth a trial.
#[derive(Default)]
struct Backoff {
    rest: u32,
    left: u32,
}

impl Backoff {
    fn lengthen(&mut self) {
        self.rest = (4 * self.rest).clamp(FIRST_REST, LONGEST_REST);
        self.left = self.rest;
    }
}

#[derive(Default)]
pub(super) struct Tuner {
    /// The latest rates of this epoch.
    rates: Vec<f64>,
    /// During a trial, the count before it and that one's rate.
    before: Option<(usize, f64)>,
    more: Backoff,
    fewer: Backoff,
}

impl Tuner {
    /// Rates of another epoch say nothing about this one.
    pub fn note_plan(&mut self) {
        self.rates.clear();
    }

    /// Takes in a sample of the rate with `threads`, and returns the count to change to, if any.
    pub fn hear(&mut self, rate: f64, is_busy: bool, threads: usize, most: usize) -> Option<usize> {
        for backoff in [&mut self.more, &mut self.fewer] {
            backoff.left = backoff.left.saturating_sub(1);
        }
        self.rates.push(rate);
        self.rates.drain(..self.rates.len().saturating_sub(SAMPLES));
        let mut latest: [f64; SAMPLES] = self.rates[..].try_into().ok()?;
        latest.sort_by(f64::total_cmp);
        let rate = latest[SAMPLES / 2];

        // If the count is the same, some rank has declined, and the trial has failed too.
        if let Some((count, its_rate)) = take(&mut self.before).filter(|it| it.0 != threads) {
            let (has_paid, onward, back) = match threads > count {
                true => (rate >= GAIN_TO_ADD * its_rate, &mut self.more, &mut self.fewer),
                false => (its_rate < GAIN_TO_STAY * rate, &mut self.fewer, &mut self.more),
            };
            if !has_paid {
                return Some(count);
            }
            tracing::debug!("threads that send a long call: {threads}, in place of {count}");
            (*onward, *back) = Default::default();
            back.lengthen();
        }

        let counts = || COUNTS.into_iter().map(|count| count.min(most));
        let more = counts().find(|&count| is_busy && count > threads);
        let fewer = counts().rfind(|&count| count < threads);
        let (count, backoff) = [(more, &mut self.more), (fewer, &mut self.fewer)]
            .into_iter()
            .find_map(|(count, backoff)| count.filter(|_| backoff.left == 0).zip(Some(backoff)))?;
        backoff.lengthen();
        self.before = Some((threads, rate));
        Some(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The count in each of `samples`, if `rate` gives the rate of a count at a time.
    fn follow(samples: usize, most: usize, rate: impl Fn(f64, usize) -> f64) -> Vec<usize> {
        let (mut tuner, mut threads) = (Tuner::default(), 1);
        let mut sample = |time| {
            let before = threads;
            if let Some(count) = tuner.hear(rate(threads as f64, time), true, threads, most) {
                threads = count;
                tuner.note_plan();
            }
            before
        };
        (0..samples).map(&mut sample).collect()
    }

    fn part_with(count: usize, counts: &[usize]) -> f64 {
        counts.iter().filter(|&&it| it == count).count() as f64 / counts.len() as f64
    }

    #[test]
    fn it_climbs_to_the_most_that_are_allowed_if_all_help() {
        assert_eq!(follow(30, 8, |threads, _| threads)[15..], [8; 15]);
        assert_eq!(follow(30, 5, |threads, _| threads)[12..], [5; 18]);
    }

    #[test]
    fn it_keeps_no_more_than_help_in_spite_of_noise() {
        for (link, best) in [(1.0, 1), (2.1, 2), (4.0, 4)] {
            let noise = |time: usize| 0.95 + 0.1 * fastrand::Rng::with_seed(time as u64).f64();
            let counts = follow(5000, 8, |threads, time| threads.min(link) * noise(time));
            assert!(part_with(best, &counts) > 0.98, "{counts:?}");
        }
    }

    #[test]
    fn it_gives_threads_up_once_they_no_longer_help() {
        let counts = follow(400, 8, |threads, time| if time < 100 { threads } else { 1.0 });
        assert!(counts[99] == 8 && part_with(1, &counts[300..]) > 0.9, "{counts:?}");
    }

    #[test]
    fn a_count_that_a_rank_declines_is_seldom_asked_for() {
        let mut tuner = Tuner::default();
        assert_eq!((0..1000).filter_map(|_| tuner.hear(1.0, true, 1, 8)).count(), 4);
    }
}
