//! `swml doctor`: looks at a host and an interface, changes nothing, and says what to fix.
//!
//! It first reads all [`facts`]. The checks in [`host`], [`dpdk`], [`nic`], [`xdp`] and
//! [`interrupts`] are functions of those alone, and each makes at most one [`finding`].

mod attached;
mod dpdk;
mod drivers;
mod facts;
mod files;
mod finding;
mod host;
mod interrupts;
mod irq;
mod mode;
mod nic;
mod pci;
mod subject;
#[cfg(test)]
mod tests;
mod xdp;

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use swml_config::CoreList;
use swml_io::Backend;

use self::{
    facts::Facts,
    finding::{Finding, Level},
    mode::Settings,
};

#[derive(Args)]
pub struct DoctorArgs {
    /// The interface to check, or a PCI address for DPDK
    #[arg(long, value_name = "IF")]
    interface: String,
    /// The back end that will run on it
    #[arg(long, value_name = "NAME", default_value = "af-xdp")]
    backend: Backend,
    /// The CPUs that will poll it. Give several to get steering rules [default: one]
    #[arg(long, value_name = "LIST")]
    cores: Option<CoreList>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: DoctorArgs) -> Result<()> {
    let cores = args.cores.map(|list| list.0).unwrap_or_default();
    let facts = Facts::gather(&args.interface, args.backend, cores)?;
    let findings = examine(&facts);
    let problems = findings.iter().filter(|finding| finding.level == Level::Problem).count();

    let mut out = io::stdout().lock();
    if args.json {
        let report = json!({
            "interface": args.interface,
            "ready": problems == 0,
            "mode": predicted_mode(&facts),
            "findings": findings,
        });
        writeln!(out, "{report:#}")?;
    } else {
        findings.iter().try_for_each(|finding| write!(out, "{finding}"))?;
    }
    ensure!(problems == 0, "the daemon will not work here until each problem above is fixed");
    Ok(())
}

/// The findings, in the order in which their fixes work.
fn examine(facts: &Facts) -> Vec<Finding> {
    let mut findings = host::examine(facts);
    findings.extend(dpdk::examine(facts));
    if let Some(nic) = facts.nic.as_ref().filter(|_| !dpdk::takes_device(facts)) {
        findings.extend(nic::examine(facts, nic));
    }
    findings
}

fn predicted_mode(facts: &Facts) -> Option<&'static str> {
    let nic = facts.nic.as_ref().filter(|_| facts.backend == Backend::AfXdp)?;
    Some(Settings::present(facts, nic).mode(facts, nic).name())
}
