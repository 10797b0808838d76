//! What a job loses with one of its daemons, and how fast it is afterwards.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use swml_tests::TIMEOUT;

use super::{
    Cases, Finding, WORKER_MEGABITS,
    hosts::Cluster,
    job::Job,
    shares::{BYTES, SETTLING_CALLS, best_rate},
};
use crate::report::Target::{AtLeast, AtMost};

const HOSTS: usize = 8;
const DAEMONS: [u32; 4] = [WORKER_MEGABITS; 4];
/// Calls of this size show to about 10 ms when the job goes on.
const SHORT_BYTES: usize = 64 << 10;
/// This is well within the first of the long calls.
const STRIKE_AFTER: Duration = Duration::from_millis(150);

#[derive(Clone, Copy)]
enum Fault {
    Kill,
    Cable,
    Drain,
}

impl Fault {
    fn strike(self, cluster: &Cluster, daemon: usize) {
        match self {
            Self::Kill => cluster.daemons[daemon].signal(Signal::SIGKILL),
            Self::Cable => cluster.lan.unplug(HOSTS + daemon),
            Self::Drain => cluster.daemons[daemon].signal(Signal::SIGTERM),
        }
    }

    fn mend(self, cluster: &mut Cluster, daemon: usize) {
        if let Self::Cable = self {
            cluster.lan.plug(HOSTS + daemon);
        } else {
            cluster.daemons[daemon].wait();
            cluster.daemons[daemon] = cluster.lan.serve_on(HOSTS + daemon);
        }
    }
}

pub fn run(cases: &mut Cases<'_>) -> Result<()> {
    cases.measure("failover_kill", || measure(Fault::Kill, Some(1.0), None))?;
    cases.measure("failover_cable", || measure(Fault::Cable, Some(5.0), None))?;
    cases.measure("failover_drain", || measure(Fault::Drain, None, Some(0.5)))
}

/// The fault strikes one daemon under short calls, and after its return another under long ones.
fn measure(
    fault: Fault,
    resumes_within: Option<f64>,
    loses_under: Option<f64>,
) -> Result<Vec<Finding>> {
    let mut cluster = Cluster::new(HOSTS, 1, &DAEMONS);
    let mut job = cluster.join()?;
    seconds_until_on(&mut job, DAEMONS.len(), || ())?;
    let resumed = seconds_until_on(&mut job, DAEMONS.len() - 1, || fault.strike(&cluster, 0))?;
    let rejoined = seconds_until_on(&mut job, DAEMONS.len(), || fault.mend(&mut cluster, 0))?;

    job.sum(BYTES, SETTLING_CALLS)?;
    let disturbed = thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(STRIKE_AFTER);
            fault.strike(&cluster, 1);
        });
        job.sum(BYTES, SETTLING_CALLS)
    })?;
    ensure!(daemons_of(&job) == DAEMONS.len() - 1, "the job has not moved within ten calls");
    let rate = job.sum(BYTES, 5)?;
    let lost = (BYTES * SETTLING_CALLS) as f64 * 8e-6 * (disturbed.recip() - rate.recip());
    let of_best = rate / best_rate(HOSTS, &DAEMONS[1..]);
    Ok(vec![
        ("resumes", resumed, resumes_within.map(AtMost), "seconds until a call on the others"),
        ("loses", lost, loses_under.map(AtMost), "seconds in ten long calls"),
        ("of_best", of_best, Some(AtLeast(0.85)), "of the new best split's rate"),
        ("rejoins", rejoined, Some(AtMost(10.0)), "seconds until a call with the daemon"),
    ])
}

/// The time from the start of `change` to the end of the first call that began on so many daemons.
fn seconds_until_on(job: &mut Job, daemons: usize, change: impl FnOnce()) -> Result<f64> {
    let start = Instant::now();
    change();
    loop {
        let has_moved = daemons_of(job) == daemons;
        job.sum(SHORT_BYTES, 1)?;
        if has_moved {
            return Ok(start.elapsed().as_secs_f64());
        }
        ensure!(start.elapsed() < TIMEOUT, "the job has not moved to {daemons} daemons");
    }
}

fn daemons_of(job: &Job) -> usize {
    job.workers[0].shares().iter().filter(|share| !share.is_embedded).count()
}
