//! `swml reset`: end jobs.

use anyhow::Result;
use serde_json::json;
use swml_admin::Request;

use crate::admin_client::Daemon;

#[derive(clap::Args)]
pub struct Args {
    /// The job's controller port, as in `swml show jobs` [default: every job]
    job: Option<u16>,
    #[command(flatten)]
    daemon: Daemon,
}

pub fn run(args: Args) -> Result<()> {
    reset(&args.daemon, args.job)
}

pub fn reset(daemon: &Daemon, job: Option<u16>) -> Result<()> {
    let jobs: Vec<u16> = daemon.ask(&Request::Reset { job })?;
    let lines: Vec<String> = jobs.iter().map(|job| format!("Reset job {job}.")).collect();
    daemon.print(&json!({ "reset": jobs }), lines.join("\n"))
}
