//! Allreduce and DDP through PyTorch, in turns with Gloo.

use anyhow::Result;

use super::{Cases, hosts::Cluster};
use crate::{pytorch, report::Target::AtLeast, turns::Spread};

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
    let turns = if cases.is_quick { 1 } else { 5 };
    for &(name, ranks, daemons, arguments, target) in ROWS {
        cases.measure(&format!("torch_{name}"), || {
            let cluster = Cluster::new(ranks, 1, daemons);
            let arguments = format!("{arguments} --turns {turns}");
            let turns = pytorch::time(&cluster.ranks, &cluster.controllers, &arguments)?;
            let median = |of: fn(&[f64; 2]) -> f64| Spread::of(turns.iter().map(of)).median;
            let speed_up = median(|[ours, gloo]| gloo / ours);
            Ok(vec![
                ("ms", median(|[ours, _]| ours * 1e3), None, "ms for a call or a step"),
                ("versus_gloo", speed_up, Some(AtLeast(target)), "times Gloo"),
            ])
        })?;
    }
    Ok(())
}
