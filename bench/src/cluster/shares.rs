//! Calls that are spread over daemons and embedded shares, against the best split and a ring.

use std::{fs, time::Instant};

use anyhow::{Context, Result};
use swml_tests::{Link, has_program};

use super::{
    Cases, Finding, WORKER_MEGABITS,
    hosts::{Cluster, LINK},
    ring::{ALLREDUCE, Ring},
};
use crate::{
    report::Target::{AtLeast, AtMost},
    turns::{self, Spread},
};

pub const BYTES: usize = 4 << 20;
/// The split has this many calls to settle.
pub const SETTLING_CALLS: usize = 10;

/// The name, the hosts, the ranks on each, each daemon's Mbit/s, and the part of the best rate to reach.
const CLUSTERS: &[(&str, usize, usize, &[u32], f64)] = &[
    ("0", 8, 1, &[], 0.85),
    ("1", 8, 1, &[100], 0.85),
    ("2", 8, 1, &[100; 2], 0.85),
    ("4", 8, 1, &[100; 4], 0.88),
    ("8", 8, 1, &[100; 8], 0.88),
    ("unequal", 8, 1, &[400, 100, 25], 0.88),
    ("pairs", 4, 2, &[400], 0.85),
];
/// These also run on links that pass bursts of only a millisecond.
const WITH_SHORT_BURSTS: [&str; 3] = ["4", "8", "unequal"];

/// The Mbit/s of BytePS's split, if packets had no headers.
pub fn best_rate(hosts: usize, daemons: &[u32]) -> f64 {
    best_rate_of(&vec![WORKER_MEGABITS; hosts], daemons)
}

/// The same for any links. A host that serves a part `p` of each call carries `1 + (n - 2) p` calls,
/// and a daemon `n p`. At best all links are full, unless the slowest host's is with `p = 0`.
pub fn best_rate_of(hosts: &[u32], daemons: &[u32]) -> f64 {
    let (n, total) = (hosts.len() as f64, |links: &[u32]| f64::from(links.iter().sum::<u32>()));
    let all_full = (total(hosts) + total(daemons) * (n - 2.0) / n) / (2.0 * (n - 1.0));
    hosts.iter().copied().map(f64::from).fold(all_full, f64::min)
}

pub fn run(cases: &mut Cases<'_>) -> Result<()> {
    let (turns, is_quick) = (cases.rounds(), cases.is_quick);
    for &(name, hosts, ranks_per_host, daemons, least) in CLUSTERS {
        let measure = |cluster: Cluster, has_ring: bool| {
            let mut job = cluster.join()?;
            job.sum(BYTES, SETTLING_CALLS)?;
            let (rate, versus_ring) = if has_ring && has_program("mpirun") {
                let ring =
                    Ring::tuned(&cluster.lan.workers[..hosts], ranks_per_host, ALLREDUCE, BYTES)?;
                let comparison = turns::compare(turns, || job.sum(BYTES, 2), || ring.turn())?;
                (comparison.ours.median, Some(comparison.ratio.median))
            } else {
                (
                    Spread::of((0..turns).map(|_| job.sum(BYTES, 2)).collect::<Result<Vec<_>>>()?)
                        .median,
                    None,
                )
            };
            let mut findings = vec![
                (
                    "megabits",
                    rate,
                    (ranks_per_host > 1).then_some(AtLeast(80.0)),
                    "Mbit/s of one rank's values",
                ),
                (
                    "of_best",
                    rate / best_rate(hosts, daemons),
                    (ranks_per_host == 1).then_some(AtLeast(least)),
                    "of the best split's rate",
                ),
            ];
            findings.extend(versus_ring.map(|ratio| {
                ("versus_ring", ratio, Some(AtLeast(1.0)), "times Open MPI's best ring")
            }));
            Ok(findings)
        };
        let cluster = || Cluster::new(hosts, ranks_per_host, daemons);
        cases.measure(&format!("shares_{name}"), || measure(cluster(), !is_quick))?;
        if WITH_SHORT_BURSTS.contains(&name) {
            cases.measure(&format!("bursts_{name}"), || {
                let mut cluster = cluster();
                cluster.shorten_bursts();
                measure(cluster, false)
            })?;
        }
    }
    cases.measure("shares_slowed", slowed_daemon)?;
    cases.measure("scale", scale)
}

/// One of two daemons drops to a quarter of its rate.
fn slowed_daemon() -> Result<Vec<Finding>> {
    let mut cluster = Cluster::new(8, 1, &[200, 200]);
    let mut job = cluster.join()?;
    job.sum(BYTES, 4)?;
    cluster.shape(9, Link { megabits: 50, ..LINK });
    job.sum(BYTES, SETTLING_CALLS)?;
    let share = job.sum(BYTES, 3)? / best_rate(8, &[200, 50]);
    Ok(vec![("of_best", share, Some(AtLeast(0.85)), "of the best split's rate")])
}

/// Each rank is a host, so ranks times shares grows from 8 × 9 to 80 × 81.
fn scale() -> Result<Vec<Finding>> {
    let measure = |hosts| -> Result<[f64; 2]> {
        let cluster = Cluster::new(hosts, 1, &[400]);
        let resident = || -> Result<f64> {
            let status = fs::read_to_string("/proc/self/statm")?;
            let pages: f64 = status.split(' ').nth(1).context("statm is short")?.parse()?;
            Ok(pages / 256.0 + cluster.daemons[0].resident_kib() as f64 / 1024.0)
        };
        let (before, start) = (resident()?, Instant::now());
        let mut job = cluster.join()?;
        let seconds = start.elapsed().as_secs_f64();
        job.sum(BYTES / 4, 1)?;
        Ok([seconds, resident()? - before])
    };
    let ([small_time, small_memory], [large_time, large_memory]) = (measure(8)?, measure(80)?);
    let growth = Some(AtMost(80.0 * 81.0 / (8.0 * 9.0)));
    Ok(vec![
        ("join_8", small_time, None, "seconds"),
        ("join_80", large_time, None, "seconds"),
        ("join_growth", large_time / small_time, growth, "times"),
        ("memory_8", small_memory, None, "MiB of all ranks and the daemon"),
        ("memory_80", large_memory, None, "MiB of all ranks and the daemon"),
        ("memory_growth", large_memory / small_memory, growth, "times"),
    ])
}
