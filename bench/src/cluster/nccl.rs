//! NCCL's stream of small requests through the plugin's CollNet, against the best split.

use std::time::Duration;

use anyhow::{Result, ensure};
use swml_tests::{Process, nccl::Driver};
use tempfile::TempDir;

use super::{Cases, hosts::Cluster, shares::best_rate};
use crate::{report::Target::AtLeast, turns::Spread};

const HOSTS: usize = 8;
/// This is DDP's bucket, of which NCCL makes 100 requests.
const BUCKET: usize = 25 << 20;
const SETTLING_BUCKETS: usize = 2;
/// Before each bucket, each host starts this much later than another.
const SKEW_MS: usize = 20;
const PATIENCE: Duration = Duration::from_secs(120);

/// The name, and each daemon's Mbit/s.
const CLUSTERS: &[(&str, &[u32])] = &[("0", &[]), ("fast", &[800]), ("unequal", &[400, 100, 25])];

pub fn run(cases: &mut Cases<'_>) -> Result<()> {
    let (turns, mut driver) = (if cases.is_quick { 1 } else { 5 }, None);
    for &(name, daemons) in CLUSTERS {
        for mtu in [1500, 9000] {
            cases.measure(&format!("nccl_{name}_{mtu}"), || {
                let driver = driver.get_or_insert_with(|| Driver::compile("collnet"));
                let cluster = Cluster::with_mtu(HOSTS, 1, daemons, mtu);
                let seconds = time_buckets(driver, &cluster, SETTLING_BUCKETS + turns)?;
                let seconds = Spread::of(seconds.into_iter().skip(SETTLING_BUCKETS)).median;
                let of_best = BUCKET as f64 * 8e-6 / seconds / best_rate(HOSTS, daemons);
                Ok(vec![("of_best", of_best, Some(AtLeast(0.85)), "of the best split's rate")])
            })?;
        }
    }
    Ok(())
}

/// Returns the seconds that each bucket took on the host that began it last.
fn time_buckets(driver: &Driver, cluster: &Cluster, buckets: usize) -> Result<Vec<f64>> {
    let directory = TempDir::new()?;
    let start = |(rank, host)| {
        let mut command = driver.command(host);
        command.env("SWML_CONTROLLER", &cluster.controllers).arg("12").arg(directory.path());
        command.args([rank, HOSTS].map(|it: usize| it.to_string())).arg("connect");
        for bucket in 0..buckets {
            let pause = (rank + bucket) % HOSTS * SKEW_MS;
            command.args(["sum:4:1".into(), format!("sleep:{pause}"), format!("sum:{BUCKET}:1")]);
        }
        command.arg("close");
        Process::spawn(command)
    };
    let processes: Vec<_> = cluster.ranks.iter().enumerate().map(start).collect();
    let mut least = vec![f64::MAX; buckets];
    for mut process in processes {
        let finished = process.wait_within(PATIENCE);
        let output = finished.success();
        let times = output.lines().filter_map(|line| line.strip_prefix("summed in "));
        let times: Vec<f64> = times.skip(1).step_by(2).map(str::parse).collect::<Result<_, _>>()?;
        ensure!(times.len() == buckets, "a rank did not sum every bucket: {output}");
        least.iter_mut().zip(times).for_each(|(least, time)| *least = least.min(time));
    }
    Ok(least)
}
