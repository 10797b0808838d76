//! Four ranks on several daemons, or with one slow host, against the best split and Gloo.

use anyhow::Result;
use swml_tests::Link;

use super::{
    Cases, Finding, WORKER_MEGABITS,
    contest::{self, DAEMON_MEGABITS, RANKS, Rates, Side},
    gloo::Gloo,
    hosts::{Cluster, LINK},
    shares::best_rate_of,
};
use crate::report::Target::AtLeast;

/// The name, and each daemon's Mbit/s.
const CLUSTERS: [(&str, &[u32]); 3] =
    [("4", &[100; 4]), ("8", &[100; 8]), ("unequal", &[400, 100, 25])];

pub fn run(cases: &mut Cases<'_>) -> Result<()> {
    let rounds = cases.rounds();
    cases.measure("slow_host", || {
        let mut cluster = Cluster::new(RANKS, 1, &[DAEMON_MEGABITS, WORKER_MEGABITS]);
        cluster.shape(1, Link { megabits: WORKER_MEGABITS / 2, ..LINK });
        against_best(&cluster, [&[0], &[1]], 0.85, rounds)
    })?;
    for (bursts, are_short) in [("64k", false), ("1ms", true)] {
        for (name, daemons) in CLUSTERS {
            cases.measure(&format!("split_{bursts}_{name}"), || {
                let mut cluster = Cluster::new(RANKS, 1, daemons);
                if are_short {
                    cluster.shorten_bursts();
                }
                against_best(&cluster, [&Vec::from_iter(0..daemons.len()); 2], 0.88, rounds)
            })?;
        }
    }
    Ok(())
}

/// `daemons` has those of a job without embedded shares, which must be enough to fill the hosts'
/// links, and those of a job with them.
fn against_best(
    cluster: &Cluster,
    daemons: [&[usize]; 2],
    least: f64,
    rounds: usize,
) -> Result<Vec<Finding<String>>> {
    let mut daemon = cluster.join_some(0..RANKS, daemons[0], false)?;
    let mut embedded = cluster.join_some(0..RANKS, daemons[1], true)?;
    daemon.settle()?;
    embedded.settle()?;
    let gloo = Gloo::start(&cluster.ranks)?;
    let rates = contest::run(
        rounds,
        [("daemon", &mut daemon), ("embedded", &mut embedded), ("cubic", &mut gloo.on("cubic")?)],
    )?;
    let [daemon, embedded, cubic] = &rates;
    let mut findings = Vec::from(rates.each_ref().map(Rates::megabits));
    let (hosts, servers) = cluster.megabits.split_at(RANKS);
    for (ours, daemons) in [daemon, embedded].into_iter().zip(daemons) {
        let links: Vec<_> = daemons.iter().map(|&daemon| servers[daemon]).collect();
        let (name, best) = (format!("{}_of_best", ours.name), best_rate_of(hosts, &links));
        findings.push((
            name,
            ours.median() / best,
            Some(AtLeast(least)),
            "of the best split's rate",
        ));
        findings.push(ours.versus(cubic, None));
    }
    Ok(findings)
}
