//! Whole jobs on hosts whose links have a rate and a small queue.

mod congestion;
mod contest;
mod failover;
mod gloo;
mod hosts;
mod job;
mod nccl;
mod nccl_net;
mod paths;
mod ring;
mod shares;
mod spare;
mod split;
mod torch;

use std::fmt::Display;

use anyhow::{Result, ensure};
use swml_tests::has_root;

use crate::{
    pytorch,
    report::{Figure, Report, Target},
};

/// The link of every worker, in Mbit/s.
const WORKER_MEGABITS: u32 = 100;
/// The shaper shares the CPUs with the ranks, and this bucket lasts for one of their time slices.
const BURST_KIB: u32 = 64;

/// Collects the figures of the cases that are wanted.
struct Cases<'a> {
    is_quick: bool,
    is_wanted: &'a dyn Fn(&str) -> bool,
    report: &'a mut Report,
}

/// A figure's name within its case, its value, its target and its unit.
type Finding<Name = &'static str> = (Name, f64, Option<Target>, &'static str);

impl Cases<'_> {
    /// How many turns each side of a comparison gets.
    fn rounds(&self) -> usize {
        if self.is_quick { 1 } else { 3 }
    }

    fn measure<Name: Display>(
        &mut self,
        case: &str,
        measure: impl FnOnce() -> Result<Vec<Finding<Name>>>,
    ) -> Result<()> {
        if (self.is_wanted)(case) {
            for (name, value, target, unit) in measure()? {
                let figure = Figure { name: format!("{case}_{name}"), value, target, unit };
                eprintln!("{figure}");
                self.report.cluster.push(figure);
            }
        }
        Ok(())
    }
}

pub fn run(is_quick: bool, is_wanted: &dyn Fn(&str) -> bool, report: &mut Report) -> Result<()> {
    ensure!(has_root(), "--cluster makes network namespaces: run it as root");
    let cases = &mut Cases { is_quick, is_wanted, report };
    congestion::run(cases)?;
    shares::run(cases)?;
    failover::run(cases)?;
    nccl_net::run(cases)?;
    nccl::run(cases)?;
    if !pytorch::is_installed() {
        eprintln!("The rows against Gloo are left out: they need {}.", pytorch::NEEDS);
        return Ok(());
    }
    paths::run(cases)?;
    spare::run(cases)?;
    split::run(cases)?;
    torch::run(cases)
}
