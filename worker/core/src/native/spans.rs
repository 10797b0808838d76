//! When the hosts tell each other what they have measured, and when that changes their split.
//!
//! A thread's calls are grouped into *spans* by their counts of blocks, and so alike on all hosts.
//! A span opens with a *report*, a short allreduce of what the hosts have measured by then. Its
//! result gives the split and the length of the next span.

use std::{mem::take, time::Duration};

use swml_wire::native::Pattern;

use super::{
    Exchange, Laggard, Plan,
    lead_trials::LeadTrials,
    meter::{Load, Meter, Rates},
    split::{Knowledge, Split},
};

/// A backlog says something about rates once it has this many blocks over all threads, and each
/// thread's has this many for each share.
const FULL_LOAD: usize = 64;
const FULL_LOAD_PER_SHARE: usize = 8;
/// So does one of this many bytes over all threads, since some callers never have much more.
const FULL_LOAD_BYTES: usize = 1 << 20;
/// A span need not outlast a longer backlog than this, which is more than the windows hold.
const LONGEST_BACKLOG_BYTES: usize = 4 << 20;
/// A daemon that is in use gets this many blocks of every span, so that a change would be noticed.
const LEAST_BLOCKS: f64 = 2.0;
/// One whose rate is unknown gets this many at most, which do little harm however slow it is.
const MOST_IF_UNKNOWN: f64 = 64.0;
/// The links are half idle while a calibration's daemons run. So each gets only this part of its
/// blocks, or this many, and all leave this part of the span to the embedded shares.
const CALIBRATED_PART: f64 = 0.25;
const CALIBRATED_BLOCKS: f64 = 48.0;
const MOST_FOR_DAEMONS: f64 = 0.5;

/// Equal parts would hold a job without embedded shares to its slowest daemon's pace for two spans.
/// So its first long call begins with a *sample*, and then waits for the report of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sampling {
    Due,
    Running,
    Reported,
    Over,
}

#[derive(Debug)]
pub struct Spans {
    split: Split,
    meter: Meter,
    trials: LeadTrials,
    daemons: usize,
    /// If there is nothing to choose between, the first span never ends.
    can_adapt: bool,
    /// The blocks of a full load, and the bounds of a span's length.
    full_load: u64,
    shortest: u64,
    longest: u64,
    /// The blocks that the span is to have, and those that it has, if it has been opened.
    length: u64,
    filled: Option<u64>,
    /// The result of its report, once that is back.
    heard: Option<Vec<f32>>,
    /// The blocks of the unfinished calls, and the most that overlapping ones have lately had.
    backlog: u64,
    deepest: u64,
    /// The latest report's maximum of that.
    reported: u64,
    /// Whether the backlog has been a full load since it was last empty.
    is_loaded: bool,
    sample: Sampling,
}

impl Spans {
    pub fn new(daemons: usize, shares: usize, Plan { workers, payload, thread, .. }: Plan) -> Self {
        let split = Split::new(daemons, shares - daemons, workers);
        let hosts = split.watched_hosts();
        let shortest = (FULL_LOAD / thread.count).max(FULL_LOAD_PER_SHARE * shares);
        let full_load = shortest.min(FULL_LOAD_BYTES / thread.count / payload);
        let trials = LeadTrials::new(shares.min(daemons + 1));
        let unknown =
            [&Rates::unknown(daemons, hosts).to_values(), trials.report(), &[0.0]].concat();
        Self {
            trials,
            meter: Meter::new(daemons, shares, hosts, split.embedded_cost()),
            split,
            daemons,
            can_adapt: (daemons > 0 && shares > 1) || hosts > 0,
            full_load: full_load as u64,
            shortest: shortest as u64,
            longest: shortest.max(LONGEST_BACKLOG_BYTES / payload) as u64,
            length: shortest as u64,
            // The first span has nothing to report.
            filled: Some(0),
            heard: Some(unknown),
            backlog: 0,
            deepest: 0,
            reported: 0,
            is_loaded: false,
            sample: Sampling::Due,
        }
    }

    pub fn split(&self) -> &Split {
        &self.split
    }

    /// The share that should lead the next call.
    pub fn favourite(&self) -> usize {
        self.trials().map_or_else(|| self.split.favourite(), LeadTrials::lead)
    }

    pub fn laggards(&self) -> impl Iterator<Item = Laggard> {
        let of_trials = self.trials().into_iter().flat_map(|it| it.laggards(self.daemons));
        self.split.laggards().chain(of_trials)
    }

    /// They stand in for the split until that has rates.
    fn trials(&self) -> Option<&LeadTrials> {
        (self.can_adapt && self.daemons > 0 && !self.split.is_measured()).then_some(&self.trials)
    }

    /// See [`LeadTrials::note_call`].
    pub fn note_small_call(&mut self, lead: (usize, &Exchange), bytes: usize, now: Duration) {
        if self.trials().is_some() && self.trials.note_call(lead, bytes, now) {
            self.length = 0;
        }
    }

    /// See [`Split::inherit`].
    pub fn inherit(&mut self, knowledge: Knowledge) {
        self.split.inherit(knowledge);
    }

    /// A call of this many blocks has been made.
    pub fn begin(&mut self, blocks: u64) {
        if self.backlog > 0 {
            self.deepest = self.deepest.max(self.backlog + blocks);
        }
        self.backlog += blocks;
        self.is_loaded |= self.can_adapt && self.backlog >= self.full_load;
    }

    pub fn finish(&mut self, blocks: u64) {
        self.backlog -= blocks;
        self.is_loaded &= self.backlog > 0;
    }

    /// Opens a span unless one is open, and returns this host's report for it.
    pub fn open(&mut self, exchanges: &[Exchange]) -> Option<Vec<f32>> {
        if self.is_open() {
            return None;
        }
        self.filled = Some(0);
        let mut report = self.meter.take(exchanges, self.full_load).to_values();
        report.extend(self.trials.report());
        report.push(take(&mut self.deepest) as f32);
        Some(report)
    }

    /// How many of a call's remaining `blocks` to add next. Call it once for each [`Spans::add`].
    pub fn next_part(&mut self, blocks: u64) -> u64 {
        let is_long = self.can_adapt && blocks >= 2 * self.shortest;
        (self.sample, self.length) = match self.sample {
            Sampling::Due if is_long && self.split.lacks_sample() => {
                (Sampling::Running, self.shortest)
            }
            // A span of one block brings the report.
            Sampling::Running => (Sampling::Reported, 1),
            _ => return blocks,
        };
        self.length
    }

    /// Whether a report has to wait until the blocks that are running are done.
    pub fn is_sampling(&self) -> bool {
        self.sample == Sampling::Running
    }

    /// Adds a call to the span, and returns how it is to run and the weights to cut it by.
    pub fn add(&mut self, blocks: u64) -> (Load, Vec<f64>) {
        let filled = self.filled.unwrap_or_default();
        self.filled = self.filled.map(|filled| filled + blocks);
        let length = self.length.max(filled + blocks) as f64;
        let mut weights: Vec<_> = self.split.fractions().iter().copied().map(f64::from).collect();
        let (daemons, embedded) = weights.split_at_mut(self.daemons);
        for (daemon, weight) in daemons.iter_mut().enumerate().filter(|it| *it.1 > 0.0) {
            let most = if self.split.is_unknown(daemon) { MOST_IF_UNKNOWN } else { length };
            *weight = (*weight * length).min(most).max(LEAST_BLOCKS) / length;
        }
        if blocks == 0 || !self.is_calibration(blocks) {
            return (if self.is_loaded { Load::Full } else { Load::Light }, weights);
        }
        for (daemon, weight) in daemons.iter_mut().enumerate() {
            let part = (*weight * CALIBRATED_PART).max(weight.min(CALIBRATED_BLOCKS / length));
            *weight = if self.split.may_be_hidden(daemon) { part } else { 0.0 };
        }
        // The daemons get the span's first blocks, so that nothing has to wait for a later call.
        let of_daemons: f64 = daemons.iter().sum();
        let theirs = of_daemons.min(MOST_FOR_DAEMONS) * length - filled as f64;
        let part = (theirs / blocks as f64).clamp(0.0, 1.0);
        daemons.iter_mut().for_each(|weight| *weight *= part / of_daemons);
        embedded.fill((1.0 - part) / embedded.len() as f64);
        (Load::Calibration, weights)
    }

    /// Whether a call of this many blocks would be part of a calibration.
    pub fn is_calibration(&self, blocks: u64) -> bool {
        // A stream's first spans are too short to trust, since its backlog is not known by then.
        let needed = if self.reported > 0 { 2 } else { 1 };
        self.split.lacks_calibrations(needed) && blocks.max(self.reported) >= self.full_load
    }

    pub fn is_open(&self) -> bool {
        self.filled.is_some()
    }

    /// Takes in the maximum of all hosts' reports.
    pub fn hear(&mut self, report: Vec<f32>) {
        self.heard = Some(report);
    }

    /// Closes the span if it is full and its report is back. Returns whether a call may be added.
    pub fn make_room(&mut self) -> bool {
        if !self.can_adapt || self.filled < Some(self.length) {
            return true;
        }
        let Some(report) = self.heard.take() else { return false };
        let (&deepest, rates) = report.split_last().expect("it is as long as this host's");
        let (rates, trial) = rates.split_at(rates.len() - self.trials.report().len());
        self.trials.hear(trial);
        let rates = Rates::from_values(rates, self.daemons).expect("as above");
        if self.sample == Sampling::Reported {
            self.split.learn_sample(&rates.daemons);
            self.sample = Sampling::Over;
        } else {
            self.split.learn(&rates);
        }
        self.meter.embedded_cost = self.split.embedded_cost();
        self.reported = deepest as u64;
        // A report travels behind the backlog, so a span as long as that does not wait for it.
        (self.length, self.filled) = (self.reported.clamp(self.shortest, self.longest), None);
        true
    }

    /// `latest` is the load of the latest call, which may have been made before the backlog grew.
    /// See [`Meter::read`] for the rest.
    pub fn measure(
        &mut self,
        exchanges: &[Exchange],
        latest: Option<Load>,
        oldest: Pattern,
        now: Duration,
    ) {
        if self.can_adapt {
            let load = match latest {
                _ if !self.is_loaded => Load::Light,
                Some(Load::Calibration) => Load::Calibration,
                _ => Load::Full,
            };
            self.meter.read(exchanges, load, oldest, now);
            self.trials.measure(exchanges, now);
        }
    }
}
