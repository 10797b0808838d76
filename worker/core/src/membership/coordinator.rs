//! Rank 0 decides which shares the job uses. A job cannot outlive a rank, so nobody has to succeed it.
//!
//! ```text
//! Starting ──► Steady ──► Calling ──► Halting
//!                ▲           │           │ the next epoch's plan
//!                └───────────┴───────────┘
//! ```
//!
//! A halt that not all ranks hear would stop a job that could go on. So a *roll call* comes first,
//! and during an outage, or while a rank is stopped, nothing else happens. A regrouping has had
//! all ranks' answers, and so goes from `Steady` to `Halting`.

use std::{collections::BTreeMap, time::Duration};

use swml_proto::{Gaps, Order, Plan, Standing};

use super::{Agreement, Destination, probation::Probation, regrouping::Organizer};
use crate::native::gaps;

/// The first plan waits this long for a daemon at which all ranks have claimed.
const START_TIMEOUT: Duration = Duration::from_secs(3);
/// A roll call that takes this long has met a pause. The ranks' doubts then get time to pass.
const SLOW_ROLL_CALL: Duration = Duration::from_millis(700);
const SETTLE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// It has a deadline once all ranks have a standing.
    Starting(Option<Duration>),
    Steady,
    /// The roll call began at this time, with the order of this serial.
    Calling(Duration, u64),
    Settling(Duration),
    Halting,
}

/// What rank 0 itself knows of the shares.
pub(super) struct View<'a> {
    /// Those that it can use, in the order for a plan.
    pub usable: &'a [Destination],
    pub agreement: &'a Agreement,
    /// The ids of those that drain.
    pub draining: Vec<u64>,
    pub daemons: Vec<u64>,
    /// Once a rank has left, no further share is worth a halt.
    pub is_ending: bool,
    /// Whether the job's format can move to other shares at all.
    pub may_move: bool,
}

impl View<'_> {
    fn current(&self) -> &[Destination] {
        &self.agreement.shares
    }
}

pub(super) struct Coordinator {
    pub order: Order,
    pub organizer: Organizer,
    phase: Phase,
    standings: Vec<Option<Standing>>,
    /// For each share's id: how many ranks can use it, and how many more expect to.
    counts: BTreeMap<u64, [usize; 2]>,
    probation: Probation,
}

impl Coordinator {
    pub fn new(ranks: usize) -> Self {
        let (order, organizer, counts, probation) = Default::default();
        Self {
            order,
            organizer,
            phase: Phase::Starting(None),
            standings: vec![None; ranks],
            counts,
            probation,
        }
    }

    pub fn hear(&mut self, standing: Standing) {
        let Some(known) = self.standings.get_mut(standing.rank as usize) else { return };
        if known.as_ref().is_some_and(|known| known.serial >= standing.serial) {
            return;
        }
        let old = known.replace(standing);
        known
            .iter()
            .flat_map(votes)
            .for_each(|(id, kind)| self.counts.entry(id).or_default()[kind] += 1);
        old.iter()
            .flat_map(votes)
            .for_each(|(id, kind)| self.counts.entry(id).or_default()[kind] -= 1);
        self.counts.retain(|_, counts| *counts != [0; 2]);
    }

    /// Returns whether there is a new order.
    pub fn poll(&mut self, view: View<'_>, now: Duration) -> bool {
        if self.standings.iter().any(Option::is_none) {
            return false;
        }
        let (serial, ranks) = (self.order.serial, self.standings.len());
        let is_common =
            |it: &&Destination| self.counts.get(&it.id).is_some_and(|it| it[0] == ranks);
        let common: Vec<_> = view.usable.iter().filter(is_common).collect();
        let wanted = self.probation.admit(&common, view.current(), now);
        let is_whole = view.current().iter().all(|it| is_common(&it));
        let is_enough = wanted.len() == view.current().len()
            && !(view.agreement.has_spare_slots() && self.all().any(|it| it.lacks_slots))
            && (view.agreement.has_tracks || !self.all().any(|it| it.lacks_tracks));
        let needs_change = view.may_move && !(is_whole && (view.is_ending || is_enough));

        if self.order.daemons != view.daemons || (self.order.is_stranded && !wanted.is_empty()) {
            (self.order.daemons, self.order.serial) = (view.daemons.clone(), serial + 1);
            self.order.is_stranded &= wanted.is_empty();
        }
        let may_regroup = self.phase == Phase::Steady && !needs_change && !view.is_ending;
        if !may_regroup && self.phase != Phase::Halting {
            self.organizer.ordered = None;
        }
        let regroups =
            may_regroup && self.organizer.poll(view.agreement, self.standings.iter().flatten());
        self.phase = match self.phase {
            Phase::Starting(deadline) => {
                let deadline = deadline.unwrap_or(now + START_TIMEOUT);
                let is_coming =
                    |&[usable, pending]: &[usize; 2]| pending > 0 && usable + pending == ranks;
                let is_due = now >= deadline || !self.counts.values().any(is_coming);
                if is_due && self.plan(&wanted, &view, now) {
                    Phase::Steady
                } else {
                    Phase::Starting(Some(deadline))
                }
            }
            Phase::Steady if needs_change && !self.order.is_stranded => {
                self.order.serial += 1;
                Phase::Calling(now, self.order.serial)
            }
            Phase::Steady if !regroups => Phase::Steady,
            Phase::Calling(_, serial) if self.all().any(|it| it.heard < serial) => self.phase,
            Phase::Calling(since, _) if now >= since + SLOW_ROLL_CALL => {
                Phase::Settling(now + SETTLE_TIME)
            }
            Phase::Settling(until) if now < until => self.phase,
            Phase::Calling(..) | Phase::Settling(_) if !needs_change => Phase::Steady,
            Phase::Calling(..) | Phase::Settling(_) if wanted.is_empty() => {
                self.strand();
                Phase::Steady
            }
            Phase::Steady | Phase::Calling(..) | Phase::Settling(_) => {
                (self.order.epoch, self.order.serial) =
                    (self.order.epoch + 1, self.order.serial + 1);
                Phase::Halting
            }
            Phase::Halting => {
                let epoch = self.order.epoch;
                let has_halted =
                    self.all().all(|it| it.halt.as_ref().is_some_and(|it| it.epoch == epoch));
                if has_halted && self.plan(&wanted, &view, now) {
                    Phase::Steady
                } else {
                    Phase::Halting
                }
            }
        };
        if self.order.regrouping != self.organizer.ordered {
            (self.order.regrouping, self.order.serial) =
                (self.organizer.ordered, self.order.serial + 1);
        }
        self.order.serial != serial
    }

    pub fn next_tick(&self, now: Duration) -> Option<Duration> {
        let own = match self.phase {
            Phase::Starting(deadline) => deadline,
            Phase::Settling(until) => Some(until),
            _ => None,
        };
        own.into_iter().chain(self.probation.ends()).filter(|&time| time > now).min()
    }

    fn all(&self) -> impl Iterator<Item = &Standing> + Clone {
        self.standings.iter().flatten()
    }

    fn strand(&mut self) {
        if !self.order.is_stranded {
            (self.order.is_stranded, self.order.serial) = (true, self.order.serial + 1);
        }
    }

    /// Returns whether there is any share to plan with.
    fn plan(&mut self, wanted: &[&Destination], view: &View<'_>, now: Duration) -> bool {
        if wanted.is_empty() {
            self.strand();
            return false;
        }
        self.probation.note_plan(wanted, view.current(), &view.draining, now);
        let shares: Vec<_> = wanted.iter().map(|share| share.id).collect();
        let ways = self.all().flat_map(|it| &it.ways).filter(|way| shares.contains(&way.id));
        let least = || ways.map(|way| way.payload).min().unwrap_or_default();
        let payload = self.order.plan.as_ref().map_or_else(least, |plan| plan.payload);

        let halts = self.standings.iter().flatten().filter_map(|standing| standing.halt.as_ref());
        let threads = halts.clone().map(|halt| halt.gaps.len()).max().unwrap_or_default();
        let of_thread =
            |thread| gaps::union(halts.clone().filter_map(move |it| it.gaps.get(thread)));
        // A round is left out, so that every slot skips, and forgets the epoch before.
        let first_round = halts.clone().map(|halt| halt.next_round + 1).max().unwrap_or_default();
        let (epoch, gaps) = (self.order.epoch, (0..threads).map(of_thread).collect());
        let speeds = halts.clone().next().map(|own| own.speeds.clone()).unwrap_or_default();
        let threads = view.agreement.threads as u32;
        let Agreement { has_all_slots, has_tracks, .. } = *view.agreement;
        let mut plan = Plan {
            epoch,
            shares,
            payload,
            first_round,
            gaps,
            speeds,
            threads,
            has_all_slots,
            has_tracks,
        };
        // The ranks have made their new threads ready for the shares and the slots that they had.
        if let Some((threads, call)) = self.organizer.conclude(self.standings.iter().flatten())
            && plan.shares.iter().eq(view.current().iter().map(|share| &share.id))
        {
            regroup(&mut plan, threads, call);
        } else {
            plan.has_tracks |= self.all().any(|it| it.lacks_tracks);
            plan.has_all_slots |= plan.has_tracks || self.all().any(|it| it.lacks_slots);
        }
        (self.order.plan, self.order.serial) = (Some(plan), self.order.serial + 1);
        true
    }
}

/// Gives the calls from `from_call` on to another count of threads, each with its part of the rates.
fn regroup(plan: &mut Plan, threads: usize, from_call: u64) {
    let part = plan.threads as f32 / threads as f32;
    let mut speeds = plan.speeds.first().cloned().unwrap_or_default();
    speeds.rates.iter_mut().chain([&mut speeds.link]).for_each(|rate| *rate *= part);
    plan.speeds = vec![speeds; threads];
    plan.gaps = vec![Gaps { from_call, earlier: Vec::new() }; threads];
    plan.threads = threads as u32;
}

/// The ids that a rank lists, each with the index of its count.
fn votes(standing: &Standing) -> impl Iterator<Item = (u64, usize)> {
    standing.ways.iter().map(|way| (way.id, 0)).chain(standing.pending.iter().map(|&id| (id, 1)))
}
