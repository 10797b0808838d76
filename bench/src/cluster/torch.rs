//! Calls and training steps through PyTorch, in turns with Gloo.

use anyhow::Result;

use super::{
    Cases,
    hosts::Cluster,
    ring::{ALL_GATHER, ALLREDUCE, Call, REDUCE_SCATTER, Ring},
};
use crate::{pytorch, report::Target::AtLeast, turns::Spread};

const BYTES: usize = 4 << 20;

/// The name, the hosts and each one's ranks, each daemon's Mbit/s, the script's arguments, the
/// target, and the calls of Open MPI's that do the same, one after the other.
type Row = (&'static str, [usize; 2], &'static [u32], &'static str, f64, &'static [Call]);

#[rustfmt::skip]
const ROWS: &[Row] = &[
    ("0",                   [8, 1], &[],       "allreduce",                            0.95, &[]),
    ("1",                   [8, 1], &[100],    "allreduce",                            1.0,  &[]),
    ("4",                   [8, 1], &[100; 4], "allreduce",                            1.25, &[]),
    ("fast_4m",             [8, 1], &[800],    "allreduce",                            1.65, &[]),
    ("fast_256k",           [8, 1], &[800],    "allreduce --bytes 262144 --calls 20",  1.5,  &[]),
    ("fast_8",              [8, 1], &[800],    "allreduce --bytes 8 --calls 200",      2.0,  &[]),
    ("fast_bf16",           [8, 1], &[800],    "bf16",                                 3.2,  &[]),
    ("fast_ddp",            [4, 1], &[800],    "ddp",                                  1.25, &[]),
    ("mxfp8_0",             [8, 1], &[],       "mxfp8",                                3.4,  &[ALLREDUCE]),
    ("mxfp8_fast",          [8, 1], &[800],    "mxfp8",                                6.0,  &[ALLREDUCE]),
    ("reduce_scatter_0",    [8, 1], &[],       "reduce_scatter",                       1.7,  &[REDUCE_SCATTER]),
    ("reduce_scatter_fast", [8, 1], &[800],    "reduce_scatter",                       1.7,  &[REDUCE_SCATTER]),
    ("all_gather_0",        [8, 1], &[],       "all_gather",                           0.95, &[ALL_GATHER]),
    ("all_gather_fast",     [8, 1], &[800],    "all_gather",                           0.95, &[ALL_GATHER]),
    ("both_0",              [8, 1], &[],       "both",                                 1.3,  &[REDUCE_SCATTER, ALL_GATHER]),
    ("both_fast",           [8, 1], &[800],    "both",                                 2.1,  &[REDUCE_SCATTER, ALL_GATHER]),
    ("fsdp_0",              [8, 1], &[],       "fsdp --calls 1",                       1.2,  &[]),
    ("fsdp_fast",           [8, 1], &[800],    "fsdp --calls 1",                       1.2,  &[]),
    ("fsdp_2_hosts",        [2, 4], &[],       "fsdp --calls 1",                       1.8,  &[]),
];

pub fn run(cases: &mut Cases<'_>) -> Result<()> {
    let turns = if cases.is_quick { 1 } else { 5 };
    for &(name, [hosts, ranks_per_host], daemons, arguments, target, of_mpi) in ROWS {
        cases.measure(&format!("torch_{name}"), || {
            let cluster = Cluster::new(hosts, ranks_per_host, daemons);
            let arguments = format!("--bytes {BYTES} --turns {turns} --step {arguments}");
            let turns = pytorch::time(&cluster.ranks, &cluster.controllers, &arguments)?;
            let median = |of: fn(&[f64; 2]) -> f64| Spread::of(turns.iter().map(of)).median;
            let (seconds, speed_up) =
                (median(|[ours, _]| *ours), median(|[ours, gloo]| gloo / ours));
            let mut findings = vec![
                ("ms", seconds * 1e3, None, "ms for a call or a step"),
                ("versus_gloo", speed_up, Some(AtLeast(target)), "times Gloo"),
            ];
            let seconds_of = |&call| {
                let ring = Ring::tuned(&cluster.lan.workers[..hosts], ranks_per_host, call, BYTES)?;
                Ok(BYTES as f64 * 8e-6 / ring.turn()?)
            };
            if !of_mpi.is_empty() {
                let theirs = of_mpi.iter().map(seconds_of).sum::<Result<f64>>()?;
                findings.push(("versus_mpi", theirs / seconds, None, "times Open MPI's best"));
            }
            Ok(findings)
        })?;
    }
    Ok(())
}
