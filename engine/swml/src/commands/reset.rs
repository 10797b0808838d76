//! `swml reset`: end jobs.

use anyhow::Result;
use serde_json::json;
use swml_admin::Request;

use crate::admin_client::Daemon;

#[derive(clap::Args)]
pub struct Args {
    /// A job's name, or a controller port for all of its jobs [default: every job]
    job: Option<String>,
    #[command(flatten)]
    daemon: Daemon,
}

pub fn run(args: Args) -> Result<()> {
    reset(&args.daemon, args.job.as_deref())
}

pub fn reset(daemon: &Daemon, job: Option<&str>) -> Result<()> {
    let ports: Vec<u16> = daemon.ask(&Request::Reset { job: job.map(String::from) })?;
    // A number that is not the port which was reset was a job's name.
    if let Some(name) = job.filter(|job| !job.parse().is_ok_and(|port: u16| ports == [port])) {
        let object = json!({ "reset": ports, "job_name": name });
        return daemon.print(&object, format!("Reset job {name:?}."));
    }
    let lines: Vec<String> = ports.iter().map(|port| format!("Reset job {port}.")).collect();
    daemon.print(&json!({ "reset": ports }), lines.join("\n"))
}
