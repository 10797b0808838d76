//! What fraction of the blocks goes to each share. `docs/internals/native-protocol.md` gives the reasons.
//!
//! Every host keeps a [`Split`] and feeds it the same reports, so all cut each call alike. It uses
//! only the four operations of IEEE 754, which give the same bits everywhere.

use std::mem::replace;

/// The hosts' links are planned to be this full, so that the daemons' rates are their own.
const LINK_USE: f32 = 0.98;
/// The links are probed once in this many reports. Any probe lasts for this many.
const REPORTS_PER_PROBE: u64 = 24;
const PROBE_REPORTS: u64 = 2;
/// A probe of the links plans for this much of their rate. Another follows if they gain this much.
const LINK_PROBE: f32 = 1.06;
const LINK_GAIN: f32 = 1.01;
/// The same for the daemons. A probe of those costs more, so it comes half as often.
const DAEMON_PROBE: f32 = 1.25;
const DAEMON_GAIN: f32 = 1.12;
/// A plan has shown in the reports after this many.
const LAG: u64 = 3;
/// The links are full at this part of their known rate. Less lowers that, by `DECLINE` at most.
const FULL: f32 = 0.95;
const DECLINE: f32 = 0.85;
/// A daemon's rate that is not within this factor of the known one is news.
const NEWS: f32 = 1.25;
/// Embedded shares that would take less than this are not worth their latency.
const LEAST_EMBEDDED: f32 = 0.1;

/// What a host has measured since its last report, in blocks a second. What it has not is 0.
#[derive(Debug, Default)]
pub struct Rates {
    pub daemons: Vec<f32>,
    /// Its link's rate, as a calibration found it and as other calls did.
    pub calibrated: f32,
    pub carried: f32,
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
    /// The latest report's rates for the daemons, and for the links. One span can be an accident.
    latest_daemons: Vec<f32>,
    latest_link: f32,
    /// The daemons' total rate when they were last probed.
    probed_daemons: f32,
    calibrations: u32,
    /// The reports so far, and what that count will be when each probe ends.
    reports: u64,
    link_probe_end: u64,
    daemon_probe_end: u64,
    /// Until this count, something else than the links may hold the job up.
    doubt_end: u64,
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
            latest_daemons: vec![0.0; daemons],
            latest_link: 0.0,
            probed_daemons: 0.0,
            calibrations: 0,
            reports: 0,
            link_probe_end: 0,
            daemon_probe_end: 0,
            doubt_end: 0,
            fractions: vec![(shares as f32).recip(); shares],
        }
    }

    /// The daemons' rates and the links', once they have been measured.
    pub fn known(&self) -> Option<(&[f32], f32)> {
        (self.link > 0.0).then_some((&self.daemons, self.link))
    }

    /// Starts from what an earlier epoch knew, with no calibration. A daemon whose rate is 0 is
    /// taken to be like the others.
    pub fn inherit(&mut self, daemons: &[f32], link: f32) {
        let known = || daemons.iter().copied().filter(is_rate);
        let mean = known().sum::<f32>() / known().count() as f32;
        if is_rate(&mean) && is_rate(&link) {
            self.daemons = daemons.iter().map(|it| if is_rate(it) { *it } else { mean }).collect();
            (self.link, self.latest_link, self.calibrations) = (link, link, u32::MAX);
            self.probed_daemons = self.daemons.iter().sum();
            self.plan();
        }
    }

    /// The part of the blocks that each share gets.
    pub fn fractions(&self) -> &[f32] {
        &self.fractions
    }

    pub fn embedded_cost(&self) -> f32 {
        self.embedded_cost
    }

    /// The fastest daemon, or else the first host.
    pub fn favourite(&self) -> usize {
        let faster = |best: usize, next: usize| {
            if self.daemons[next] > self.daemons[best] { next } else { best }
        };
        (0..self.daemons.len()).fold(0, faster)
    }

    /// How many calibrations it has learned from.
    pub fn calibrations(&self) -> u32 {
        self.calibrations
    }

    /// Takes in the maximum of all hosts' rates, since the one that came last waited for nobody.
    pub fn learn(&mut self, &Rates { daemons: ref rates, calibrated, carried }: &Rates) {
        let is_known = |(rate, known)| is_rate(rate) || (*rate == 0.0 && is_rate(known));
        let link = if self.embedded > 0 && self.calibrations == 0 {
            calibrated
        } else {
            calibrated + carried
        };
        if !rates.iter().zip(&self.daemons).all(is_known) || !is_rate(&link) {
            return;
        }
        self.reports += 1;
        self.learn_daemons(rates);
        if calibrated > 0.0 {
            (self.link, self.latest_link) = (calibrated.max(self.link * DECLINE), calibrated);
            self.calibrations = self.calibrations.saturating_add(1);
            self.link_probe_end = self.reports + PROBE_REPORTS;
        } else {
            self.learn_link(carried);
            self.consider_daemon_probe(carried);
        }
        self.plan();
    }

    fn learn_daemons(&mut self, rates: &[f32]) {
        let each = self.daemons.iter_mut().zip(&mut self.latest_daemons).zip(rates);
        for ((known, latest), &rate) in each.filter(|&(_, &rate)| rate > 0.0) {
            // A small difference is mostly noise, and a large one is news. Work that has left a
            // daemon is slow to come back, so bad news must be heard twice.
            let is_near = (NEWS.recip()..NEWS).contains(&(rate / *known));
            let before = replace(latest, rate);
            *known = if is_near { (*known + rate) / 2.0 } else { rate.max(before.min(*known)) };
            if !is_near {
                self.doubt_end = self.doubt_end.max(self.reports + LAG);
            }
        }
    }

    /// Full links slow the daemons, which then seem to leave more room. So the plan must stay
    /// below what the links have carried, except to probe.
    fn learn_link(&mut self, carried: f32) {
        let before = replace(&mut self.latest_link, carried);
        let (least, most) = (carried.min(before), carried.max(before));
        if most < self.link * FULL && self.reports >= self.doubt_end && self.uses_embedded() {
            self.link = ((self.link + most) / 2.0).max(self.link * DECLINE);
        }
        if least > self.link * LINK_GAIN || self.reports.is_multiple_of(REPORTS_PER_PROBE) {
            self.link_probe_end = self.reports + PROBE_REPORTS;
        }
        self.link = self.link.max(least);
    }

    /// Full links also hide that the daemons could do more, if the embedded shares did less.
    fn consider_daemon_probe(&mut self, carried: f32) {
        let daemons: f32 = self.daemons.iter().sum();
        let has_changed = !(NEWS.recip()..DAEMON_GAIN).contains(&(daemons / self.probed_daemons));
        let is_due = has_changed || self.reports >= self.daemon_probe_end + 2 * REPORTS_PER_PROBE;
        if is_due && carried >= self.link * FULL && self.uses_embedded() {
            (self.daemon_probe_end, self.probed_daemons) = (self.reports + PROBE_REPORTS, daemons);
            self.doubt_end = self.daemon_probe_end + LAG;
        }
    }

    fn uses_embedded(&self) -> bool {
        self.fractions.get(self.daemons.len()) > Some(&0.0)
    }

    fn plan(&mut self) {
        let (link_use, daemon_use) = match self.reports {
            now if now < self.daemon_probe_end => (LINK_USE, DAEMON_PROBE),
            now if now < self.link_probe_end => (LINK_PROBE, 1.0),
            _ => (LINK_USE, 1.0),
        };
        let rates = self.daemons.iter().map(|rate| rate * daemon_use);
        let daemons: f32 = rates.clone().sum();
        // A block costs the links least if it goes to a daemon, so the others get what is left.
        let rest = (self.link * link_use - daemons) / self.embedded_cost;
        let embedded =
            if self.embedded > 0 && rest > daemons * LEAST_EMBEDDED { rest } else { 0.0 };
        let rates = rates.chain(std::iter::repeat(embedded / self.embedded.max(1) as f32));
        let fractions = self.fractions.iter_mut().zip(rates);
        fractions.for_each(|(fraction, rate)| *fraction = rate / (daemons + embedded));
    }
}

fn is_rate(rate: &f32) -> bool {
    rate.is_normal() && *rate > 0.0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rates(daemons: &[f32], calibrated: f32, carried: f32) -> Rates {
        Rates { daemons: daemons.into(), calibrated, carried }
    }

    #[test]
    fn full_links_do_not_move_the_work_from_daemons_to_embedded_shares() {
        // The daemons could fill the links, but start with a tenth of the work taken from them.
        let mut split = Split::new(1, 8, 8);
        split.learn(&rates(&[900.0], 1000.0, 0.0));
        for _ in 0..100 {
            let daemon = split.fractions()[0];
            split.learn(&rates(&[1000.0 * daemon / (daemon + 1.75 * (1.0 - daemon))], 0.0, 1000.0));
        }
        assert_eq!(split.fractions()[0], 1.0);
    }

    #[test]
    fn a_daemon_that_was_measured_badly_gets_its_work_back_although_the_links_seem_faster() {
        let mut split = Split::new(1, 8, 8);
        split.learn(&rates(&[400.0], 1030.0, 0.0));
        for _ in 0..20 {
            let daemon = split.fractions()[0];
            split.learn(&rates(&[1000.0 * daemon / (daemon + 1.75 * (1.0 - daemon))], 0.0, 1000.0));
        }
        assert_eq!(split.fractions()[0], 1.0);
    }

    #[test]
    fn one_odd_call_takes_no_work_from_daemons_that_fill_the_links() {
        for odd in [[600.0, 0.0, 600.0], [1000.0, 0.0, 1500.0]] {
            let mut split = Split::new(1, 8, 8);
            for [daemon, calibrated, carried] in [[1000.0, 1000.0, 0.0], [1000.0, 0.0, 1000.0], odd]
            {
                split.learn(&rates(&[daemon], calibrated, carried));
            }
            assert_eq!(split.fractions()[0], 1.0, "after {odd:?}");
        }
    }

    #[test]
    fn a_new_epoch_starts_from_the_rates_of_the_last() {
        let mut split = Split::new(3, 8, 8);
        split.inherit(&[1500.0, 0.0, 500.0], 8000.0);
        // The links have 4,840 to spare, and a block for an embedded share costs them 1.75.
        let rates = split.fractions().iter().map(|it| (it * 5765.7).round());
        assert_eq!(Vec::from_iter(rates)[..4], [1500.0, 1000.0, 500.0, 346.0]);
    }

    #[test]
    fn a_poor_first_calibration_does_not_hide_the_links_rate() {
        let mut split = Split::new(1, 8, 8);
        [500.0, 1000.0].iter().for_each(|&link| split.learn(&rates(&[600.0], link, 0.0)));
        assert!(split.fractions()[0] < 0.8, "{:?}", split.fractions());
    }

    #[test]
    fn daemons_get_what_the_best_split_gives_them() {
        // With eight hosts and k daemons on equal links, that is 2k(n - 1) / (n² + kn - 2k).
        for (daemons, best) in [(1, 0.2), (4, 0.636), (8, 1.0)] {
            let mut split = Split::new(daemons, 8, 8);
            let report = rates(&vec![1000.0; daemons], 0.0, 8000.0);
            split.learn(&rates(&report.daemons, 8000.0, 0.0));
            (0..3).for_each(|_| split.learn(&report));
            let given: f32 = split.fractions()[..daemons].iter().sum();
            assert!((given - best).abs() < 0.015, "{given} for {daemons}");
        }
    }
}
