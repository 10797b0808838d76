//! Allreduce and DDP through PyTorch, in turns with Gloo.

use std::{env, process::Command, time::Duration};

use anyhow::Result;
use swml_tests::{Netns, Process, Station};

use super::{Cases, Finding, hosts::Cluster};
use crate::{report::Target::AtLeast, turns::Spread};

/// The name, the ranks, each daemon's Mbit/s, the script's arguments, and the target.
const ROWS: &[(&str, usize, &[u32], &str, f64)] = &[
    ("0", 8, &[], "--bytes 4194304", 0.95),
    ("1", 8, &[100], "--bytes 4194304", 1.0),
    ("4", 8, &[100; 4], "--bytes 4194304", 1.25),
    ("fast_4m", 8, &[800], "--bytes 4194304", 1.65),
    ("fast_256k", 8, &[800], "--bytes 262144 --calls 20", 1.5),
    ("fast_8", 8, &[800], "--bytes 8 --calls 200", 2.0),
    ("fast_bf16", 8, &[800], "--bytes 4194304 --bf16", 3.2),
    ("fast_ddp", 4, &[800], "--ddp", 1.25),
];

pub fn run(cases: &mut Cases<'_>) -> Result<()> {
    let Some(python) = env::var_os("SWML_PYTHON") else {
        eprintln!("The rows for PyTorch are left out: they need micromamba, or SWML_PYTHON.");
        return Ok(());
    };
    let turns = if cases.is_quick { 1 } else { 5 };
    for &(name, ranks, daemons, arguments, target) in ROWS {
        cases.measure(&format!("torch_{name}"), || {
            let cluster = Cluster::new(ranks, 1, daemons);
            let mut command = Command::new(&python);
            command
                .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/torch_allreduce.py"))
                .args(format!("{arguments} --turns {turns}").split(' '))
                .args(cluster.ranks.iter().map(Netns::path))
                .env("SWML_CONTROLLER", &cluster.controllers)
                .env("MASTER_ADDR", Station::worker(0).ip.to_string());
            findings(
                &Process::spawn(command).wait_within(Duration::from_secs(600)).success(),
                target,
            )
        })?;
    }
    Ok(())
}

/// `output` has our seconds and Gloo's for each turn.
fn findings(output: &str, target: f64) -> Result<Vec<Finding>> {
    let turns: Vec<[f64; 2]> = serde_json::from_str(output)?;
    let median = |of: fn(&[f64; 2]) -> f64| Spread::of(turns.iter().map(of)).median;
    Ok(vec![
        ("ms", median(|[ours, _]| ours * 1e3), None, "ms for a call or a step"),
        ("versus_gloo", median(|[ours, gloo]| gloo / ours), Some(AtLeast(target)), "times Gloo"),
    ])
}
