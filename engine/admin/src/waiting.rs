//! Works out which jobs cannot advance, and why.
//!
//! A job waits in `setup`, at the controller, or once it is `running`. There the switch's own
//! `faults` come first, since they make every rank look guilty. Otherwise `ranks` gives each rank a
//! [`Cause`](crate::report::Cause) from the evidence against it. Trouble that belongs to no rank,
//! such as a full ring, is added as `hints`.

mod faults;
mod hints;
mod ranks;
mod running;
mod setup;

use std::time::Duration;

use swml_control::{JobName, JobSnapshot, Snapshot};
use swml_switch::Nanos;

use crate::report::{JobState, MissingRank, Status, Waiting, label, seconds};

/// What holds a job up may have happened this many seconds before the job began to wait.
const HEAD_START: f64 = 10.0;

struct Diagnosis<'a> {
    status: &'a Status,
    snapshot: &'a Snapshot,
    /// Since when each port has been unable to send, if it is.
    outages: &'a [Option<Nanos>],
    stall_after: f64,
}

/// Fills in which jobs wait, and marks those that have stalled.
pub fn diagnose(
    status: &mut Status,
    snapshot: &Snapshot,
    outages: &[Option<Nanos>],
    stall_after: Duration,
) {
    let diagnosis = Diagnosis { status, snapshot, outages, stall_after: stall_after.as_secs_f64() };
    let (mut setting_up, mut waiting) = (Vec::new(), Vec::new());
    let mut workers = status.launches().map(|(_, workers)| workers);
    // Workers of a new launch may wait in set-up while the last launch's slots are unfinished.
    for job @ JobSnapshot { name, launch, .. } in &snapshot.jobs {
        setting_up.extend(diagnosis.at_controller(job));
        if let Some(launch) = launch {
            let workers = workers.next().unwrap_or_default();
            match launch.probing {
                _ if launch.is_left_out => {}
                Some(_) => setting_up.extend(diagnosis.forming(name, launch)),
                None => waiting.extend(diagnosis.running(job, launch, workers)),
            }
        }
    }
    drop(workers);
    status.hints = diagnosis.general_hints();
    for stall in setting_up.iter().chain(&waiting).filter(|waiting| waiting.stalled) {
        if let Some(job) = status.jobs.iter_mut().find(|job| job.job == stall.job) {
            job.state = JobState::Stalled;
        }
    }
    (status.setting_up, status.waiting) = (setting_up, waiting);
}

impl Diagnosis<'_> {
    fn ago(&self, time: Nanos) -> f64 {
        seconds(self.snapshot.time.saturating_sub(time))
    }

    fn report(&self, job: &JobName, waited: f64, ranks: Vec<MissingRank>) -> Waiting {
        Waiting {
            id: job.id,
            job: label(job),
            stalled: waited >= self.stall_after,
            waiting_seconds: waited,
            in_setup: false,
            unfinished_slots: 0,
            cause: None,
            explanation: None,
            missing_ranks: ranks.iter().map(|missing| missing.rank).collect(),
            ranks,
            hints: self.port_troubles().collect(),
        }
    }
}
