//! Measures how fast a rank's long calls go, and how busy they keep its threads.
//!
//! Each thread's [`Timesheet`] turns its polls into stints, and the rank's [`Gauge`] adds those up.
//! Their times are from a clock that all threads of the rank have in common.

use std::{mem::take, ops::Range, time::Duration};

/// A sample covers at least this much time in long calls, and ends with one.
const SAMPLE_TIME: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sample {
    pub bytes_per_second: f64,
    /// The part of the time in which the average thread had something to do.
    pub busy: f64,
}

/// What a poll has done while its thread had a piece of a long call.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Turn {
    pub has_worked: bool,
    pub has_progress: bool,
    /// Whether it has finished such a piece, and whether it has another.
    pub has_finished: bool,
    pub has_more: bool,
}

/// The time that a thread has taken for a piece, and how much of that it has worked.
#[derive(Debug, PartialEq)]
pub(crate) struct Stint {
    during: Range<Duration>,
    busy: Duration,
}

#[derive(Default)]
pub(crate) struct Timesheet {
    since: Option<Duration>,
    busy: Duration,
    /// Whether there has been progress since the thread last had no such piece.
    is_under_way: bool,
    shortest_wait: Option<Duration>,
}

impl Timesheet {
    pub fn note(&mut self, poll: Range<Duration>, turn: Turn, threads: usize) -> Option<Stint> {
        let since = self.since.get_or_insert(poll.start);
        if turn.has_progress && !self.is_under_way {
            // A first result that takes longer than it can has waited for a late rank. Sending a
            // large window takes long too, and the rank's threads may have to take turns at that.
            let wait = poll.start.saturating_sub(*since + self.busy * threads as u32);
            let shortest = self.shortest_wait.map_or(wait, |it| it.min(wait));
            *since += wait - shortest;
            (self.shortest_wait, self.is_under_way) = (Some(shortest), true);
        }
        if turn.has_worked {
            self.busy += poll.end - poll.start;
        }
        if !turn.has_finished {
            return None;
        }
        let during = *since..poll.end;
        (self.since, self.is_under_way) = (turn.has_more.then_some(poll.end), turn.has_more);
        Some(Stint { during, busy: take(&mut self.busy) })
    }
}

#[derive(Default)]
pub(super) struct Gauge {
    /// The latest time without a break in which some thread had a stint.
    covered: Range<Duration>,
    time: Duration,
    busy: Duration,
    bytes: u64,
}

impl Gauge {
    /// A long call has ended. Its last stint comes after this.
    pub fn count(&mut self, bytes: u64) {
        self.bytes += bytes;
    }

    pub fn add(&mut self, Stint { during, busy }: Stint, threads: usize) -> Option<Sample> {
        let Self { covered, .. } = self;
        if during.start > covered.end {
            *covered = during.start..during.start;
        }
        let before = covered.end - covered.start;
        *covered = covered.start.min(during.start)..covered.end.max(during.end);
        self.time += covered.end - covered.start - before;
        self.busy += busy;
        (self.time >= SAMPLE_TIME && self.bytes > 0).then(|| {
            let seconds = take(&mut self.time).as_secs_f64();
            Sample {
                bytes_per_second: take(&mut self.bytes) as f64 / seconds,
                busy: take(&mut self.busy).as_secs_f64() / seconds / threads as f64,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(Range { start, end }: Range<u64>) -> Range<Duration> {
        Duration::from_millis(start)..Duration::from_millis(end)
    }

    #[test]
    fn the_wait_for_a_late_rank_is_left_out_but_not_a_round_trip() {
        let mut sheet = Timesheet::default();
        let mut piece = |start, wait| {
            let sends = Turn { has_worked: true, ..Turn::default() };
            assert_eq!(sheet.note(ms(start..start + 1), sends, 1), None);
            let ends = Turn { has_progress: true, has_finished: true, ..sends };
            sheet.note(ms(start + wait..start + wait + 2), ends, 1).unwrap()
        };
        let busy = Duration::from_millis(3);
        assert_eq!(piece(0, 20), Stint { during: ms(0..22), busy });
        assert_eq!(piece(100, 500), Stint { during: ms(580..602), busy });
    }

    #[test]
    fn threads_are_faster_only_if_they_work_at_the_same_time() {
        let sample = |first: Range<u64>, second: Range<u64>| {
            let mut gauge = Gauge::default();
            let stint = |during| Stint { during: ms(during), busy: Duration::from_millis(500) };
            assert_eq!(gauge.add(stint(first), 2), None);
            gauge.count(1000);
            gauge.add(stint(second), 2).map(|it| (it.bytes_per_second, it.busy)).unwrap()
        };
        assert_eq!(sample(100..600, 100..600), (2000.0, 1.0));
        assert_eq!(sample(100..600, 600..1100), (1000.0, 0.5));
        assert_eq!(sample(300..900, 100..1100), (1000.0, 0.5));
    }
}
