//! What a core counts for each rank and queue pair.

use std::ops::AddAssign;

use crate::{Nanos, Verdict, Verdicts};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberCounters {
    /// Of the frames that came from this rank.
    pub verdicts: Verdicts,
    pub replies: u64,
    /// RoCE replies that were kept back because they would have landed at the wrong offset.
    pub replies_withheld: u64,
    pub congestion: CongestionCounters,
    /// When its latest frame came, whatever the verdict.
    pub last_heard: Option<Nanos>,
    pub last_drop: Option<(Nanos, Verdict)>,
}

impl MemberCounters {
    #[inline(always)]
    pub(crate) fn heard(&mut self, verdict: Verdict, now: Nanos) {
        self.verdicts.count(verdict);
        self.last_heard = Some(now);
        if verdict.is_drop() {
            self.last_drop = Some((now, verdict));
        }
    }
}

impl AddAssign<&Self> for MemberCounters {
    fn add_assign(&mut self, other: &Self) {
        self.verdicts += &other.verdicts;
        self.replies += other.replies;
        self.replies_withheld += other.replies_withheld;
        self.congestion += other.congestion;
        self.last_heard = self.last_heard.max(other.last_heard);
        self.last_drop = self.last_drop.max(other.last_drop);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueuePairCounters {
    pub packets: u64,
    pub messages: u64,
    pub sequence_violations: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CongestionCounters {
    /// RoCE packets that came marked CE.
    pub marked: u64,
    pub cnps_sent: u64,
    /// Each says that replies were marked on their way to the rank.
    pub cnps_received: u64,
}

impl AddAssign for CongestionCounters {
    fn add_assign(&mut self, other: Self) {
        self.marked += other.marked;
        self.cnps_sent += other.cnps_sent;
        self.cnps_received += other.cnps_received;
    }
}
