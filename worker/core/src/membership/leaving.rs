//! How a rank leaves its job, and how it hears that another has.
//!
//! A rank that has finished *lingers* until all have. Another may still lack a result, and if that
//! result's share is lost, only a rank that has kept the result can give it.

use std::time::Duration;

use swml_proto::{Cause, Leave, Left};

use crate::{Error, calls::Farewell, printable};

/// How long a rank that leaves waits for the controllers to take note, so that it is not thought dead.
pub(super) const LEAVE_TIMEOUT: Duration = Duration::from_millis(500);
/// Once a rank has failed, the others have given up within this time.
const LINGER_AFTER_FAILURE: Duration = Duration::from_secs(3);
/// A rank that lacks a result has it within this time, or has doubted the share and halted the job.
const SETTLE_TIME: Duration = Duration::from_secs(10);

/// The departures that a rank has heard of: the first, and the first failure or death.
#[derive(Default)]
pub(super) struct Departures {
    heard: Vec<Left>,
    /// How many of them the calls have been told of.
    passed_on: usize,
}

impl Departures {
    pub fn hear(&mut self, left: &Left) {
        if self.heard.is_empty() || (left.cause() != Cause::Finished && !self.has_failure()) {
            self.heard.push(left.clone());
        }
    }

    pub fn first(&self) -> Option<&Left> {
        self.heard.first()
    }

    pub fn has_failure(&self) -> bool {
        self.heard.iter().any(|left| left.cause() != Cause::Finished)
    }

    /// The error of a rank that is still joining. If the other had joined, the plan is on its way.
    pub fn obstacle(&self) -> Option<Error> {
        self.heard.iter().find(|left| !left.has_joined).map(error_of)
    }

    pub fn take_new(&mut self) -> &[Left] {
        &self.heard[std::mem::replace(&mut self.passed_on, self.heard.len())..]
    }

    pub fn leave(&self, farewell: &Farewell, has_joined: bool) -> Leave {
        let leave = Leave { has_joined, follows: self.first().cloned(), ..Leave::default() };
        match farewell {
            &Farewell::Finished(calls) => Leave { calls: Some(calls), ..leave },
            Farewell::Cancelled => leave,
            Farewell::Failed(error) => Leave {
                error: error.to_string(),
                is_mismatch: matches!(error, Error::Mismatch),
                ..leave
            },
        }
    }
}

pub(super) fn error_of(left: &Left) -> Error {
    let (address, reason) = (printable(&left.address), printable(&left.reason));
    let (rank, is_mismatch) = (left.rank as usize, left.cause() == Cause::Mismatched);
    Error::RankLeft { rank, address, reason, is_mismatch }
}

/// For how long a rank lingers.
#[derive(Clone, Copy)]
pub(super) struct Lingering {
    until: Duration,
    /// While there is an outage, it ends sooner.
    outage_end: Option<Duration>,
}

impl Lingering {
    pub fn new(until: Duration) -> Self {
        Self { until, outage_end: None }
    }

    /// `outage` is how long to outlast one, if there is one.
    pub fn update(&mut self, has_failure: bool, outage: Option<Duration>, now: Duration) {
        if has_failure {
            self.until = self.until.min(now + LINGER_AFTER_FAILURE);
        }
        self.outage_end = outage.map(|patience| self.outage_end.unwrap_or(now + patience));
    }

    pub fn end(&self) -> Duration {
        self.outage_end.map_or(self.until, |end| end.min(self.until))
    }
}

/// How many of a rank's calls all ranks have had time to get the results of.
#[derive(Default)]
pub(super) struct Settled {
    pub calls: u64,
    /// How many calls had ended at this time, since when the job has had a share.
    sample: Option<(u64, Duration)>,
}

impl Settled {
    pub fn poll(&mut self, ended: u64, is_served: bool, now: Duration) {
        if let Some((calls, _)) =
            self.sample.take_if(|&mut (_, time)| !is_served || now >= time + SETTLE_TIME)
        {
            self.calls = if is_served { calls } else { self.calls };
        }
        self.sample = self.sample.or(is_served.then_some((ended, now)));
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.sample.map(|(_, time)| time + SETTLE_TIME)
    }
}
