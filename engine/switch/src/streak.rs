//! Notices a rank that keeps trying and gets nowhere.

use crate::{Nanos, Verdict};

/// Frames that are closer together than this are one attempt: a window, sent again.
const SAME_ATTEMPT: Nanos = 1_000_000;
/// Any lossy link gives two in a row.
const TELLING_ATTEMPTS: u32 = 3;
/// Beyond its back-off, a rank's next attempt may be late by this much.
const SLACK: Nanos = 1_000_000_000;

/// What one of a rank's frames shows to have gone wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setback {
    /// It asks for a result that it has been sent.
    ResultLost,
    /// It asks about data that never arrived.
    DataLost,
    Dropped(Verdict),
}

/// A rank's setbacks since its last new data. Streaks are ordered by their ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Streak {
    pub last: Nanos,
    pub since: Nanos,
    pub latest: Setback,
    attempts: u32,
    longest_gap: Nanos,
    /// How many packets of new data the rank had sent to this core.
    new_data: u64,
}

impl Streak {
    /// Continues `streak`, or begins another if the rank has sent new data since.
    #[cold]
    pub(crate) fn extend(streak: &mut Option<Self>, latest: Setback, now: Nanos, new_data: u64) {
        let first = Self { last: now, since: now, latest, attempts: 1, longest_gap: 0, new_data };
        let before = Self::unbroken(*streak, new_data).unwrap_or(first);
        let gap = now.saturating_sub(before.last);
        *streak = Some(Self {
            attempts: before.attempts.saturating_add((gap >= SAME_ATTEMPT).into()),
            longest_gap: before.longest_gap.max(gap),
            since: before.since,
            ..first
        });
    }

    pub(crate) fn unbroken(streak: Option<Self>, new_data: u64) -> Option<Self> {
        streak.filter(|streak| streak.new_data == new_data)
    }

    /// Whether the rank has tried too often for bad luck, and is still trying. It may double its
    /// pauses.
    pub fn persists(&self, now: Nanos) -> bool {
        self.attempts >= TELLING_ATTEMPTS && now <= self.last + 2 * self.longest_gap + SLACK
    }
}
