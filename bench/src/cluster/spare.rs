//! A spare daemon that is slow or busy, and must not hold a job back.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use anyhow::Result;

use super::{
    Cases, Finding, WORKER_MEGABITS,
    contest::{self, DAEMON_MEGABITS, RANKS, Rates, Side},
    gloo::Gloo,
    hosts::Cluster,
};

/// Each cluster has a daemon that can serve the job alone, and a spare one.
const MAIN: usize = 0;
const SPARE: usize = 1;

pub fn run(cases: &mut Cases<'_>) -> Result<()> {
    let rounds = cases.rounds();
    cases.measure("slow_spare", || {
        with_and_without(&Cluster::new(RANKS, 1, &[DAEMON_MEGABITS, WORKER_MEGABITS / 10]), rounds)
    })?;
    cases.measure("slow_busy", || busy_spare(rounds))
}

/// Adds the spare daemon to the main one, and to embedded shares.
fn with_and_without(cluster: &Cluster, rounds: usize) -> Result<Vec<Finding<String>>> {
    let join = |daemons, embed| cluster.join_some(0..RANKS, daemons, embed);
    let (mut daemon, mut embedded) = (join(&[MAIN, SPARE], false)?, join(&[SPARE], true)?);
    let (mut daemon_alone, mut embedded_alone) = (join(&[MAIN], false)?, join(&[], true)?);
    let firsts = [
        (daemon.settle()?, daemon_alone.settle()?),
        (embedded.settle()?, embedded_alone.settle()?),
    ];
    let gloo = Gloo::start(&cluster.ranks[..RANKS])?;
    let rates = contest::run(
        rounds,
        [
            ("without", &mut daemon_alone),
            ("daemon", &mut daemon),
            ("cubic", &mut gloo.on("cubic")?),
            ("embedded", &mut embedded),
            ("without", &mut embedded_alone),
        ],
    )?;
    let [daemon_alone, daemon, cubic, embedded, embedded_alone] = &rates;
    let mut findings = Vec::from([daemon, embedded, cubic].map(Rates::megabits));
    let pairs = [(daemon, daemon_alone), (embedded, embedded_alone)];
    for ((ours, alone), (first, first_alone)) in pairs.into_iter().zip(firsts) {
        let unit = "of the rate without the spare, in the first calls";
        findings.extend([
            ours.versus(alone, Some(0.97)),
            (format!("{}_at_first", ours.name), first / first_alone, None, unit),
            ours.versus(cubic, None),
        ]);
    }
    Ok(findings)
}

/// A job on further hosts has only the spare daemon, and fills its link all the time.
fn busy_spare(rounds: usize) -> Result<Vec<Finding<String>>> {
    let cluster = Cluster::new(2 * RANKS, 1, &[DAEMON_MEGABITS, WORKER_MEGABITS]);
    let mut other = cluster.join_some(RANKS..2 * RANKS, &[SPARE], false)?;
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let other = scope.spawn(|| other.keep_summing(&stop));
        // On a thread of its own, even a panic lets the other job stop.
        let findings = scope.spawn(|| with_and_without(&cluster, rounds)).join();
        stop.store(true, Relaxed);
        let load = other.join().expect("it does not panic")? / f64::from(WORKER_MEGABITS);
        let mut findings = findings.expect("the measurement has panicked")?;
        findings.push(("other_job".into(), load, None, "of the spare's link"));
        Ok(findings)
    })
}
