//! What fraction of the blocks goes to each share. `docs/internals/native-protocol.md` gives the reasons.
//!
//! Every host keeps a [`Split`] and feeds it the same reports, so all cut each call alike. It uses
//! only the four operations of IEEE 754, which give the same bits everywhere.

use std::mem::replace;

use super::{
    daemon_rate::{DaemonRate, NEWS},
    meter::Rates,
    slow_hosts::SlowHosts,
};

/// The hosts' links are planned to be this full, so that the daemons' rates are their own.
const LINK_USE: f32 = 0.98;
/// The links are probed once in this many reports. Such a probe lasts for this many.
const REPORTS_PER_PROBE: u64 = 24;
const PROBE_REPORTS: u64 = 2;
/// A probe of the links plans for this much of their rate. Another follows if they gain this much.
const LINK_PROBE: f32 = 1.06;
const LINK_GAIN: f32 = 1.01;
/// The same for the daemons. A probe of those costs more, so it comes half as often, for one report.
const DAEMON_PROBE: f32 = 1.25;
const DAEMON_GAIN: f32 = 1.08;
/// A plan has shown in the reports after this many.
const LAG: u64 = 3;
/// The links are full at this part of their known rate. Less lowers that, by `DECLINE` at most.
const FULL: f32 = 0.95;
const DECLINE: f32 = 0.85;
/// The links have held a span up if the embedded shares ran alone for this part of it.
const HELD_UP: f32 = 0.03;
/// Embedded shares that would take less than this are not worth their latency.
const LEAST_EMBEDDED: f32 = 0.1;

/// A daemon's *speed* is its link's as a part of a host's. An unknown daemon is taken to have this one.
const UNKNOWN_SPEED: f32 = 1.0 / 12.0;
/// Below this speed a daemon is slow, unless such daemons together could take this part of the blocks.
pub const SLOW_SPEED: f32 = 1.0 / 6.0;
const NEEDED_PART: f32 = 0.1;
/// Equal daemons may seem to differ by this factor, and in a sample by this one.
const ALIKE: f32 = 1.08;
const SAMPLE_ERROR: f32 = 4.0;
/// From this speed on, a daemon may have been held back by the hosts' full links.
const HIDDEN_SPEED: f32 = 0.3;
/// A late daemon holds the whole job up, however little it adds. So a slower one gets less than it
/// could take: by this part of the links' rate, or at most by this part of its own.
const MARGIN: f32 = 0.015;
const MOST_MARGIN: f32 = 0.4;

/// A share that gets no blocks because the job is faster without it.
#[derive(Clone, Copy, Debug)]
pub struct Laggard {
    pub share: usize,
    /// A daemon's link as a part of the fastest other. No figure is known for a host's.
    pub speed: Option<f32>,
}

/// What a split rests on, and hands on to the next epoch's. A daemon's rate is 0 if it is unknown.
#[derive(Debug)]
pub struct Knowledge {
    pub rates: Vec<f32>,
    pub link: f32,
    pub calibrations: u32,
}

/// The shares are the daemons, and then the embedded ones. Rates are in blocks a second.
#[derive(Debug)]
pub struct Split {
    daemons: Vec<DaemonRate>,
    embedded: usize,
    hosts: usize,
    slow_hosts: SlowHosts,
    /// The best rate that the slowest host's link has lately carried, and the latest report's.
    link: f32,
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
        let mut split = Self {
            daemons: vec![DaemonRate::default(); daemons],
            embedded,
            hosts,
            slow_hosts: SlowHosts::new(embedded),
            link: 0.0,
            latest_link: 0.0,
            probed_daemons: 0.0,
            calibrations: 0,
            reports: 0,
            link_probe_end: 0,
            daemon_probe_end: 0,
            doubt_end: 0,
            fractions: vec![0.0; daemons + embedded],
        };
        split.plan();
        split
    }

    pub fn is_measured(&self) -> bool {
        self.link > 0.0
    }

    /// There is none until the links have been measured.
    pub fn knowledge(&self) -> Option<Knowledge> {
        let Self { link, calibrations, .. } = *self;
        let rates = self.daemons.iter().map(|it| it.known).collect();
        self.is_measured().then_some(Knowledge { rates, link, calibrations })
    }

    /// Goes on from what an earlier epoch knew. An unknown daemon needs new calibrations.
    pub fn inherit(&mut self, Knowledge { rates, link, calibrations }: Knowledge) {
        if rates.iter().any(is_rate) && is_rate(&link) {
            let inherited =
                |rate: &f32| DaemonRate::inherited(if is_rate(rate) { *rate } else { 0.0 });
            self.daemons = rates.iter().map(inherited).collect();
            (self.link, self.latest_link, self.probed_daemons) = (link, link, self.daemons_rate());
            self.calibrations = if rates.iter().all(is_rate) { calibrations } else { 0 };
            self.plan();
        }
    }

    /// The part of the blocks that each share gets.
    pub fn fractions(&self) -> &[f32] {
        &self.fractions
    }

    /// The hosts whose shares could be left out. With two, a share costs its host's link nothing.
    pub fn watched_hosts(&self) -> usize {
        if self.embedded == self.hosts && self.hosts > 2 { self.hosts } else { 0 }
    }

    /// What the slowest host's link carries each way for each block that goes to an embedded share.
    pub fn embedded_cost(&self) -> f32 {
        if self.embedded == 0 || self.slow_hosts.serving().contains(&false) {
            return 1.0;
        }
        // A host sends to the other shares, and answers the other hosts for its own.
        (self.embedded + self.hosts).saturating_sub(2).max(1) as f32 / self.embedded as f32
    }

    /// The fastest daemon unless that is slow, or else the first host that serves.
    pub fn favourite(&self) -> usize {
        let faster = |best: usize, next: usize| {
            if self.daemons[next].known > self.daemons[best].known { next } else { best }
        };
        let fastest = (0..self.daemons.len()).fold(0, faster);
        match self.slow_hosts.serving().iter().position(|&serves| serves) {
            Some(host) if self.daemons.get(fastest).is_none_or(DaemonRate::is_slow) => {
                self.daemons.len() + host
            }
            _ => fastest,
        }
    }

    pub fn laggards(&self) -> impl Iterator<Item = Laggard> {
        let daemons = self.daemons.iter().enumerate().filter(|it| it.1.is_left_out());
        let host = |host| Laggard { share: self.daemons.len() + host, speed: None };
        let daemon = |(share, it): (_, &DaemonRate)| Laggard { share, speed: Some(self.speed(it)) };
        daemons.map(daemon).chain(self.slow_hosts.left_out().map(host))
    }

    pub fn is_unknown(&self, daemon: usize) -> bool {
        !self.lacks_sample() && self.daemons[daemon].known == 0.0
    }

    /// Whether a daemon may be faster than it has seemed beside the embedded shares.
    pub fn may_be_hidden(&self, daemon: usize) -> bool {
        self.speed(&self.daemons[daemon]) >= HIDDEN_SPEED
    }

    /// Whether it should have this many calibrations, and has learned from fewer.
    pub fn lacks_calibrations(&self, count: u32) -> bool {
        self.calibrations < count
            && self.embedded > 0
            && self.daemons.iter().all(|it| it.known > 0.0)
            && (0..self.daemons.len()).any(|daemon| self.may_be_hidden(daemon))
    }

    /// Whether it has only daemons, and so nothing to fall back on while it knows none of them.
    pub fn lacks_sample(&self) -> bool {
        self.embedded == 0 && !self.is_measured()
    }

    /// Takes in the rates of a few blocks, which show only gross differences.
    pub fn learn_sample(&mut self, rates: &[f32]) {
        let fastest = rates.iter().copied().fold(0.0, f32::max);
        let rough = |&rate: &f32| if rate * SAMPLE_ERROR > fastest { fastest } else { rate };
        let rates: Vec<_> = rates.iter().map(rough).collect();
        self.inherit(Knowledge { link: rates.iter().sum(), rates, calibrations: 0 });
    }

    /// Takes in the maximum of all hosts' rates, since the one that came last waited for nobody.
    pub fn learn(&mut self, rates: &Rates) {
        let Rates { calibrated, carried, .. } = *rates;
        if !is_rate(&(calibrated + carried)) {
            return;
        }
        self.reports += 1;
        for (daemon, &rate) in rates.daemons.iter().enumerate().filter(|it| is_rate(it.1)) {
            let gets_few = !self.may_be_hidden(daemon);
            if self.daemons[daemon].learn(rate, gets_few) {
                self.doubt_end = self.doubt_end.max(self.reports + LAG);
            }
        }
        if calibrated > 0.0 {
            (self.link, self.latest_link) = (calibrated.max(self.link * DECLINE), calibrated);
            self.calibrations = self.calibrations.saturating_add(1);
        } else if self.embedded == 0 {
            self.link = self.daemons_rate();
        } else if !self.slow_hosts.is_trying() {
            self.learn_link(rates);
            self.consider_daemon_probe(carried);
        }
        self.judge_daemons();
        if carried > 0.0 && self.watched_hosts() > 0 {
            let is_steady = self.reports > self.daemon_probe_end + 1
                && !self.lacks_calibrations(1)
                && carried >= self.link * FULL
                && self.daemons.iter().all(|it| !it.is_slow() || !it.is_used());
            self.slow_hosts.learn(rates.job, &rates.came_last, is_steady && self.uses_embedded());
        }
        self.plan();
    }

    fn judge_daemons(&mut self) {
        let is_slow = |it: &DaemonRate| it.known > 0.0 && self.speed(it) < SLOW_SPEED;
        let are_slow: Vec<_> = self.daemons.iter().map(is_slow).collect();
        let slow: f32 = self.daemons.iter().filter(|it| is_slow(it)).map(|it| it.known).sum();
        let are_needed = slow * self.embedded_cost() >= self.link * NEEDED_PART;
        self.daemons
            .iter_mut()
            .zip(are_slow)
            .for_each(|(it, is_slow)| it.judge(is_slow && !are_needed));
    }

    fn speed(&self, daemon: &DaemonRate) -> f32 {
        daemon.known / self.full_speed()
    }

    /// The rate of a daemon whose speed is 1. Its link carries each block once for each host.
    fn full_speed(&self) -> f32 {
        let fastest = self.daemons.iter().map(|it| it.known).fold(0.0, f32::max);
        if self.embedded > 0 { self.link / self.hosts as f32 } else { fastest }
    }

    /// Full links slow the daemons, which then seem to leave more room. So the plan must stay
    /// below what the links have carried, except to probe.
    fn learn_link(&mut self, &Rates { carried, embedded_alone, .. }: &Rates) {
        let before = replace(&mut self.latest_link, carried);
        let (least, most) = (carried.min(before), carried.max(before));
        // Links that wait for a daemon carry less too, and giving that still more would be no cure.
        let is_held_up = embedded_alone >= HELD_UP && self.reports >= self.doubt_end;
        if most < self.link * FULL && is_held_up {
            self.link = ((self.link + most) / 2.0).max(self.link * DECLINE);
        }
        let has_gained = self.is_measured() && least > self.link * LINK_GAIN;
        if has_gained || self.reports.is_multiple_of(REPORTS_PER_PROBE) {
            self.link_probe_end = self.reports + PROBE_REPORTS;
        }
        self.link =
            self.link.max(if self.reports <= LAG && self.calibrations == 0 { most } else { least });
    }

    /// Full links also hide that the daemons could do more, if the embedded shares did less.
    fn consider_daemon_probe(&mut self, carried: f32) {
        let daemons = self.daemons_rate();
        let has_changed = !(NEWS.recip()..DAEMON_GAIN).contains(&(daemons / self.probed_daemons));
        let is_due = has_changed || self.reports >= self.daemon_probe_end + 2 * REPORTS_PER_PROBE;
        let may_gain = (0..self.daemons.len()).any(|daemon| self.may_be_hidden(daemon));
        if is_due
            && may_gain
            && !self.lacks_calibrations(1)
            && carried >= self.link * FULL
            && self.uses_embedded()
        {
            (self.daemon_probe_end, self.probed_daemons) = (self.reports + 1, daemons);
            self.doubt_end = self.daemon_probe_end + LAG;
        }
    }

    fn daemons_rate(&self) -> f32 {
        self.daemons.iter().map(|it| it.known).sum()
    }

    fn uses_embedded(&self) -> bool {
        self.fractions[self.daemons.len()..].iter().any(|&fraction| fraction > 0.0)
    }

    /// The mean of the rates that are about `rate`. While the links are full, a daemon that gets a
    /// little more also seems a little faster, and equal ones would drift apart.
    fn evened(&self, rate: f32) -> f32 {
        let is_alike = |other: &f32| (ALIKE.recip()..ALIKE).contains(&(other / rate));
        let alike = self.daemons.iter().map(|it| it.known).filter(is_alike);
        alike.clone().sum::<f32>() / alike.count() as f32
    }

    fn plan(&mut self) {
        let (link_use, daemon_use) = match self.reports {
            now if now < self.daemon_probe_end => (LINK_USE, DAEMON_PROBE),
            now if now < self.link_probe_end => (LINK_PROBE, 1.0),
            _ => (LINK_USE, 1.0),
        };
        // Until anything is known, only the proportions matter.
        let (link, cost) = (if self.is_measured() { self.link } else { 1.0 }, self.embedded_cost());
        let (margin, unit) = (
            MARGIN * link,
            if self.is_measured() { self.full_speed() } else { 1.0 / self.hosts as f32 },
        );
        let rate_of = |(index, daemon): (usize, &DaemonRate)| match daemon.known {
            _ if !daemon.is_used() => 0.0,
            0.0 => unit * UNKNOWN_SPEED,
            known if self.may_be_hidden(index) => self.evened(known) * daemon_use,
            known => known - margin.min(known * MOST_MARGIN),
        };
        let mut rates: Vec<_> = self.daemons.iter().enumerate().map(rate_of).collect();
        let daemons: f32 = rates.iter().sum();
        // A block costs the links least if it goes to a daemon, so the others get what is left.
        let rest = (link * link_use - daemons) / cost;
        let embedded =
            if self.embedded > 0 && rest > daemons * LEAST_EMBEDDED { rest } else { 0.0 };
        let serving = self.slow_hosts.serving();
        let each = embedded / serving.iter().filter(|&&serves| serves).count() as f32;
        rates.extend(serving.iter().map(|&serves| if serves { each } else { 0.0 }));
        self.fractions = rates.iter().map(|rate| rate / (daemons + embedded)).collect();
    }
}

fn is_rate(rate: &f32) -> bool {
    rate.is_normal() && *rate > 0.0
}

#[cfg(test)]
mod tests;
