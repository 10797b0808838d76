//! The NCCL plugin's transport in turns with plain sockets, where only the CPU limits them.

use std::time::Duration;

use anyhow::Result;
use swml_tests::{Lan, Process, Station, nccl::Driver};

use super::{Cases, Finding};
use crate::{report::Target::AtLeast, turns::Comparison};

/// The name, and `NCCL_SOCKET_NTHREADS`. A veth says that it has 10 Gbit/s, and so gets streams.
const ROWS: [(&str, Option<&str>); 2] = [("default", None), ("helpers", Some("2"))];

pub fn run(cases: &mut Cases<'_>) -> Result<()> {
    let turns = if cases.is_quick { 3 } else { 9 };
    for (name, threads) in ROWS {
        cases.measure(&format!("nccl_net_{name}"), || measure(threads, turns))?;
    }
    Ok(())
}

fn measure(threads: Option<&str>, turns: usize) -> Result<Vec<Finding>> {
    let (lan, driver, directory) =
        (Lan::new(2), Driver::compile("net_speed"), tempfile::tempdir()?);
    let ranks = [0, 1].map(|rank| {
        lan.offload(Some(rank));
        let mut command = driver.command(&lan.workers[rank]);
        command.envs(threads.map(|it| ("NCCL_SOCKET_NTHREADS", it))).arg(directory.path());
        command.args([
            rank.to_string(),
            Station::worker(1 - rank).ip.to_string(),
            turns.to_string(),
        ]);
        Process::spawn(command)
    });
    let outputs = ranks.map(|mut rank| rank.wait_within(Duration::from_secs(600)).success());
    // Plain sockets may favour one direction, so a turn's rate is the mean of both ranks'.
    let compare = |name: &str| {
        let [first, second] = outputs.each_ref().map(|output| pairs(output, name));
        let means = first.zip(second).map(|(a, b)| (a.0.midpoint(b.0), a.1.midpoint(b.1)));
        Comparison::of(&means.collect::<Vec<_>>())
    };
    // The baseline's threads spin or sleep, whichever is harder to match.
    let [short, long] = ["512k", "1024k"].map(|slice| {
        let [spinning, sleeping] =
            ["spinning", "sleeping"].map(|way| compare(&format!("{slice} {way} ")));
        std::cmp::min_by(spinning, sleeping, |a, b| a.ratio.median.total_cmp(&b.ratio.median))
    });
    let small = compare("small ");
    let (target, ratio) = (Some(AtLeast(0.95)), "of plain sockets' rate");
    Ok(vec![
        ("gbit", long.ours.median * 8e-9, None, "Gbit/s each way, in slices of 1 MiB"),
        ("512k", short.ratio.median, target, ratio),
        ("1m", long.ratio.median, target, ratio),
        ("rtt_us", 1e6 / small.ours.median, None, "µs for 64 B there and back"),
        ("rtt", 1.0 / small.ratio.median, None, "times a plain socket's"),
    ])
}

/// The plugin's rate and the plain one, from each line that starts with `name`.
fn pairs<'a>(output: &'a str, name: &'a str) -> impl Iterator<Item = (f64, f64)> + 'a {
    output.lines().filter_map(move |line| {
        let (ours, plain) = line.strip_prefix(name)?.split_once(' ')?;
        Some((ours.parse().ok()?, plain.parse().ok()?))
    })
}
