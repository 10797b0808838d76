//! `swml doctor`: looks at a host and an interface, changes nothing, and says what to fix.

mod facts;
mod finding;
mod host;
mod nic;
#[cfg(test)]
mod tests;

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;
use swml_config::{BackendName, CoreList};

use self::{
    facts::Facts,
    finding::{Finding, Level},
};

#[derive(Args)]
pub struct DoctorArgs {
    /// The interface to check, or a PCI address for DPDK
    #[arg(long, value_name = "IF")]
    interface: String,
    /// The back end that will run on it
    #[arg(long, value_name = "NAME", default_value = "af-xdp")]
    backend: BackendName,
    /// The CPUs that will poll it. Give several to get steering rules [default: one]
    #[arg(long, value_name = "LIST")]
    cores: Option<CoreList>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: DoctorArgs) -> Result<()> {
    let cores = args.cores.map(|list| list.0).unwrap_or_default();
    let findings = examine(&Facts::gather(&args.interface, args.backend.0, cores)?);
    let problems = findings.iter().filter(|finding| finding.level == Level::Problem).count();

    let mut out = io::stdout().lock();
    if args.json {
        let report =
            json!({ "interface": args.interface, "ready": problems == 0, "findings": findings });
        writeln!(out, "{report:#}")?;
    } else {
        findings.iter().try_for_each(|finding| write!(out, "{finding}"))?;
    }
    ensure!(problems == 0, "the switch will not work here until each problem above is fixed");
    Ok(())
}

fn examine(facts: &Facts) -> Vec<Finding> {
    let mut findings = host::examine(facts);
    findings.extend(facts.nic.iter().flat_map(|nic| nic::examine(facts, nic)));
    findings
}
