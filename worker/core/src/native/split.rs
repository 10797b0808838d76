//! How much of each call goes to each share. `docs/internals/native-protocol.md` gives the reasons.
//!
//! Every host keeps a [`Split`] and feeds it the same reports, so all cut each call alike. It uses
//! only the four operations of IEEE 754, which give the same bits everywhere.

use std::{mem::replace, ops::Range};

/// A call of up to this many blocks goes to one share.
const SMALL_CALL: u32 = 4;
/// A call says something about speed once it has this many blocks in all.
pub const LARGE_CALL: u64 = 64;
/// Each thread's piece of it must also have this many for each share.
const LARGE_CALL_PER_SHARE: u32 = 8;
/// A daemon gets this many blocks of every large call, so that its recovery would be noticed.
const LEAST_BLOCKS: u32 = 2;
/// In this many large calls, the first, daemons and embedded shares take turns.
const CALIBRATIONS: u32 = 2;
/// The hosts' links are planned to be this full, so that the daemons' rates are their own.
const LINK_USE: f32 = 0.98;
/// A probe plans for this much instead, in two calls. Another follows if both beat the known rate.
const PROBE_USE: f32 = 1.06;
const GAIN: f32 = 1.01;
const CALLS_PER_PROBE: u32 = 24;
/// A call that gets less than this part of the links' known rate lowers it, by `DECLINE` at most.
const SHORTFALL: f32 = 0.95;
const DECLINE: f32 = 0.85;
/// Embedded shares that would take less of a call than this are not worth their latency.
const LEAST_EMBEDDED: f32 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    /// The call is too short to be timed.
    Short,
    Large,
    /// The call is large, and its embedded shares wait until the daemons have finished.
    Calibration,
}

/// What a host saw of one large call.
pub struct Timing<'a> {
    /// For each share, its blocks and the seconds that they took.
    pub shares: &'a [(u32, f32)],
    pub size: Size,
}

/// The shares are the daemons, and then the embedded ones. Rates are in blocks a second.
#[derive(Debug)]
pub struct Split {
    /// A daemon's rate is 0 until it has been measured.
    daemons: Vec<f32>,
    embedded: usize,
    /// What a host's link carries each way for each block that goes to an embedded share.
    embedded_cost: f32,
    /// The best rate that the hosts' links have lately carried.
    link: f32,
    /// Whether the latest report showed a large change in a daemon's rate.
    has_news: bool,
    /// That report's rates for the daemons, and for the links. One call can be an accident.
    latest_daemons: Vec<f32>,
    latest_link: f32,
    /// How many calls of a probe are still to come.
    probe_calls: u8,
    large_calls: u32,
    fractions: Vec<f32>,
}

impl Split {
    pub fn new(daemons: usize, embedded: usize, hosts: usize) -> Self {
        let shares = daemons + embedded;
        Self {
            daemons: vec![0.0; daemons],
            embedded,
            // A host sends to the other shares, and answers the other hosts for its own.
            embedded_cost: ((embedded + hosts).saturating_sub(2).max(1)) as f32
                / embedded.max(1) as f32,
            link: 0.0,
            has_news: false,
            latest_daemons: vec![0.0; daemons],
            latest_link: 0.0,
            probe_calls: 0,
            large_calls: 0,
            fractions: vec![(shares as f32).recip(); shares],
        }
    }

    /// The part of a large call that each share gets.
    pub fn fractions(&self) -> &[f32] {
        &self.fractions
    }

    /// The share that gets a part of every call, and so sees any difference between the ranks.
    pub fn lead(&self) -> usize {
        let faster = |best: usize, next: usize| {
            if self.daemons[next] > self.daemons[best] { next } else { best }
        };
        (0..self.daemons.len()).fold(0, faster)
    }

    /// Returns the blocks of the next call for each share.
    pub fn cut(&mut self, all: Range<u32>, may_time: bool) -> (Size, Vec<Range<u32>>) {
        let (shares, lead, blocks) = (self.fractions.len(), self.lead(), all.len() as u32);
        let can_adapt = may_time && shares > 1 && !self.daemons.is_empty();
        let is_large = can_adapt && blocks >= LARGE_CALL_PER_SHARE * shares as u32;
        let least = |share| match share < self.daemons.len() && is_large {
            true => LEAST_BLOCKS,
            false if share == lead => {
                if blocks <= SMALL_CALL {
                    blocks
                } else {
                    1
                }
            }
            false => 0,
        };
        let free = blocks - (0..shares).map(least).sum::<u32>();
        let (mut fraction, mut reserved, mut start) = (0.0, all.start, all.start);
        let ranges = self.fractions.iter().enumerate().map(|(share, &own)| {
            (fraction, reserved) = (fraction + f64::from(own), reserved + least(share));
            let end = reserved + free.min((fraction * f64::from(free) + 0.5) as u32);
            let end = if share + 1 == shares { all.end } else { end };
            replace(&mut start, end)..end
        });
        let ranges = ranges.collect();

        self.large_calls = self.large_calls.saturating_add(is_large.into());
        let size = match is_large {
            true if self.embedded > 0 && self.large_calls <= CALIBRATIONS => Size::Calibration,
            true => Size::Large,
            false => Size::Short,
        };
        (size, ranges)
    }

    /// Returns a host's report: each daemon's rate, and its link's as a calibration found it and as
    /// another call did. What is not known is 0.
    ///
    /// The hosts take the maximum of each number, since the one that came last waited for nobody.
    pub fn report(&self, timing: Option<Timing<'_>>) -> Vec<f32> {
        let Some(Timing { shares, size }) = timing else {
            return vec![0.0; self.daemons.len() + 2];
        };
        let (daemons, embedded) = shares.split_at(self.daemons.len());
        let blocks = |shares: &[(u32, f32)]| shares.iter().map(|share| share.0).sum::<u32>() as f32;
        let seconds = |shares: &[(u32, f32)]| {
            shares.iter().map(|share| share.1).fold(f32::MIN_POSITIVE, f32::max)
        };
        let load = self.embedded_cost * blocks(embedded);
        let link = match size {
            Size::Calibration => [load / seconds(embedded), 0.0],
            _ => [0.0, (load + blocks(daemons)) / seconds(shares)],
        };
        daemons.iter().map(|&(blocks, seconds)| blocks as f32 / seconds).chain(link).collect()
    }

    /// Takes in the maximum of all hosts' [reports](Self::report).
    pub fn learn(&mut self, report: &[f32]) {
        let Some((rates, &[calibrated, carried])) = report.split_last_chunk() else {
            return;
        };
        if !rates.iter().all(|rate| rate.is_normal() && *rate > 0.0)
            || !(calibrated + carried).is_finite()
        {
            return;
        }
        let had_news = std::mem::take(&mut self.has_news);
        for ((known, latest), &rate) in
            self.daemons.iter_mut().zip(&mut self.latest_daemons).zip(rates)
        {
            // A small difference is mostly noise, and a large one is news. Work that has left a
            // daemon is slow to come back, so bad news must be heard twice.
            let (is_near, before) = ((0.8..1.25).contains(&(rate / *known)), replace(latest, rate));
            *known = if is_near { (*known + rate) / 2.0 } else { rate.max(before.min(*known)) };
            self.has_news |= !is_near;
        }
        // A daemon that has slowed holds three calls up, which say nothing about the links.
        if carried > 0.0 && carried < self.link * SHORTFALL && !(had_news || self.has_news) {
            self.link = ((self.link + carried) / 2.0).max(self.link * DECLINE);
        }
        let before = replace(&mut self.latest_link, calibrated + carried);
        let confirmed = if before > 0.0 { self.latest_link.min(before) } else { self.latest_link };
        // Full links slow the daemons, which then seem to leave more room. So the plan must stay
        // below what the links have carried, except to probe.
        if confirmed > self.link * GAIN || self.large_calls.is_multiple_of(CALLS_PER_PROBE) {
            self.probe_calls = 2;
        }
        self.link = self.link.max(calibrated).max(confirmed);
        let daemons: f32 = self.daemons.iter().sum();

        // A block costs the links least if it goes to a daemon, so the others get what is left.
        let link_use = if self.probe_calls > 0 || calibrated > 0.0 { PROBE_USE } else { LINK_USE };
        self.probe_calls = self.probe_calls.saturating_sub(1);
        let rest = (self.link * link_use - daemons) / self.embedded_cost;
        let embedded =
            if self.embedded > 0 && rest > daemons * LEAST_EMBEDDED { rest } else { 0.0 };
        let rates = self
            .daemons
            .iter()
            .copied()
            .chain(std::iter::repeat(embedded / self.embedded.max(1) as f32));
        self.fractions
            .iter_mut()
            .zip(rates)
            .for_each(|(fraction, rate)| *fraction = rate / (daemons + embedded));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_block_goes_to_one_share_and_the_lead_always_has_one() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let (daemons, embedded) = (rng.usize(..6), rng.usize(..6));
            let mut split = Split::new(daemons.max(usize::from(embedded == 0)), embedded, 8);
            let report: Vec<_> =
                split.report(None).iter().map(|_| rng.f32().powi(9) * 1e6).collect();
            split.learn(&report);
            let blocks = rng.u32(1..=u32::MAX) >> rng.u32(..32) | 1;
            let (lead, (_, ranges)) = (split.lead(), split.cut(0..blocks, true));
            assert!(ranges.windows(2).all(|pair| pair[0].end == pair[1].start), "{ranges:?}");
            assert_eq!(ranges.iter().map(|range| range.len()).sum::<usize>(), blocks as usize);
            assert!(ranges[lead].len() >= if blocks <= SMALL_CALL { blocks as usize } else { 1 });
        }
    }

    #[test]
    fn full_links_do_not_move_the_work_from_daemons_to_embedded_shares() {
        // The daemons could fill the links, but start with a tenth of the work taken from them.
        let mut split = Split::new(1, 8, 8);
        split.learn(&[900.0, 1000.0, 0.0]);
        for _ in 0..100 {
            let daemon = split.fractions()[0];
            split.cut(0..1000, true);
            split.learn(&[1000.0 * daemon / (daemon + 1.75 * (1.0 - daemon)), 0.0, 1000.0]);
        }
        assert_eq!(split.fractions()[0], 1.0);
    }

    #[test]
    fn one_odd_call_takes_no_work_from_daemons_that_fill_the_links() {
        for odd in [[600.0, 0.0, 600.0], [1000.0, 0.0, 1500.0]] {
            let mut split = Split::new(1, 8, 8);
            for report in [[1000.0, 1000.0, 0.0], [1000.0, 0.0, 1000.0], odd] {
                split.cut(0..1000, true);
                split.learn(&report);
            }
            assert_eq!(split.fractions()[0], 1.0, "after {odd:?}");
        }
    }

    #[test]
    fn a_poor_first_calibration_does_not_hide_the_links_rate() {
        let mut split = Split::new(1, 8, 8);
        [500.0, 1000.0].iter().for_each(|&link| split.learn(&[600.0, link, 0.0]));
        assert!(split.fractions()[0] < 0.8, "{:?}", split.fractions());
    }

    #[test]
    fn daemons_get_what_the_best_split_gives_them() {
        // With eight hosts and k daemons on equal links, that is 2k(n - 1) / (n² + kn - 2k).
        for (daemons, best) in [(1, 0.2), (4, 0.636), (8, 1.0)] {
            let mut split = Split::new(daemons, 8, 8);
            let report = [vec![1000.0; daemons], vec![0.0, 8000.0]].concat();
            split.cut(0..1000, true);
            (0..3).for_each(|_| split.learn(&report));
            let given: f32 = split.fractions()[..daemons].iter().sum();
            assert!((given - best).abs() < 0.015, "{given} for {daemons}");
        }
    }
}
