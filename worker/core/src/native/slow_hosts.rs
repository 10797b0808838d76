//! Finds hosts whose links are so slow that the job is faster if they serve no share.
//!
//! Every block needs every host, so all shares run at the slowest link's pace and their rates do not
//! say which that is. Its host's data comes last, but so does that of a host that is far away. So the
//! job tries it without that host's share, and keeps the faster way.

use std::mem::{replace, take};

/// A host is a suspect if it comes last in this part of the blocks of two reports in a row.
const SUSPECT: f32 = 0.5;
/// Without its share it must still come last in this part, and the job's rate rise by this factor.
const STILL_SUSPECT: f32 = 0.4;
const GAIN: f32 = 1.05;
/// A trial shows in this report after it.
const LAG: u32 = 2;
/// After a trial the next waits for this many reports, and twice as many after each that has failed.
const FIRST_PAUSE: u32 = 16;
const LONGEST_PAUSE: u32 = 1024;

#[derive(Debug)]
struct Trial {
    /// Which hosts served before it, and the job's rate then.
    serving: Vec<bool>,
    rate: f32,
    age: u32,
}

#[derive(Debug)]
pub struct SlowHosts {
    serving: Vec<bool>,
    /// The latest report's rate of the job, and the part of its blocks in which each host came last.
    latest: (f32, Vec<f32>),
    trial: Option<Trial>,
    pause: u32,
    reports_to_wait: u32,
}

impl SlowHosts {
    pub fn new(hosts: usize) -> Self {
        let (serving, latest) = (vec![true; hosts], (0.0, vec![0.0; hosts]));
        Self { serving, latest, trial: None, pause: FIRST_PAUSE, reports_to_wait: 0 }
    }

    pub fn serving(&self) -> &[bool] {
        &self.serving
    }

    /// The hosts that a trial has shown to be better without a share.
    pub fn left_out(&self) -> impl Iterator<Item = usize> {
        let proven = self.trial.as_ref().map_or(&self.serving, |trial| &trial.serving);
        (0..proven.len()).filter(|&host| !proven[host])
    }

    pub fn is_trying(&self) -> bool {
        self.trial.is_some()
    }

    /// A trial begins only if the plan `is_steady`, so that nothing else changes the job's rate.
    pub fn learn(&mut self, rate: f32, came_last: &[f32], is_steady: bool) {
        let (rate_before, last_before) = replace(&mut self.latest, (rate, came_last.into()));
        if let Some(trial) = &mut self.trial {
            trial.age += 1;
            return self.judge(rate, came_last);
        }
        self.reports_to_wait = self.reports_to_wait.saturating_sub(1);
        if !is_steady || self.reports_to_wait > 0 {
            return;
        }
        let is_suspect = |host: &usize| came_last[*host].min(last_before[*host]) > SUSPECT;
        let suspect = (0..came_last.len()).find(is_suspect);
        let before = self.serving.clone();
        match suspect {
            Some(host) if 2 * (self.left_out().count() + 1) <= before.len() => {
                self.serving[host] = false
            }
            Some(_) => {}
            // A host that no longer holds the job up may have recovered.
            None => self.serving.fill(true),
        }
        if self.serving != before {
            self.trial = Some(Trial { serving: before, rate: rate.max(rate_before), age: 0 });
        }
    }

    fn judge(&mut self, rate: f32, came_last: &[f32]) {
        let Some(mut trial) = self.trial.take_if(|trial| trial.age >= LAG) else { return };
        let is_fewer = self.serving.contains(&false);
        // A host that is as fast as the others is early once it does less, so a gain had another cause.
        let is_early = |host: usize| {
            trial.serving[host] && !self.serving[host] && came_last[host] < STILL_SUSPECT
        };
        let least = trial.rate * if is_fewer { GAIN } else { 1.0 };
        if rate >= least && !(0..came_last.len()).any(is_early) {
            self.pause = FIRST_PAUSE;
        } else {
            (self.serving, self.pause) =
                (take(&mut trial.serving), (2 * self.pause).min(LONGEST_PAUSE));
        }
        self.reports_to_wait = self.pause;
    }
}
