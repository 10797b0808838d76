//! `swml trace`: frames and their verdicts.

use anyhow::Result;
use serde_json::json;
use swml_admin::text::{describe_frame, printable};

use crate::{admin_client::Daemon, output::remark_line};

#[derive(clap::Args)]
pub struct Args {
    /// How many frames to print, received or sent
    #[arg(value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    #[command(flatten)]
    daemon: Daemon,
}

pub fn run(Args { count, daemon }: Args) -> Result<()> {
    let frames = daemon.capture(count)?;
    remark_line(format_args!("Tracing the next {count} frames."));
    let mut start = None;
    for frame in frames {
        let frame = frame?;
        if frame.missed > 0 {
            remark_line(format_args!("({} frames came too fast to be traced)", frame.missed));
        }
        let seconds =
            frame.time_ns.saturating_sub(*start.get_or_insert(frame.time_ns)) as f64 / 1e9;
        let direction = if frame.verdict.is_some() { "rx" } else { "tx" };
        let verdict = frame.verdict.as_deref().unwrap_or("sent");
        let (port, decoded) = (printable(&frame.port), describe_frame(&frame.bytes));
        let object = json!({
            "time_ns": frame.time_ns,
            "port": frame.port,
            "direction": direction,
            "verdict": verdict,
            "length": frame.bytes.len(),
            "decoded": decoded,
        });
        daemon
            .print(&object, format!("{seconds:.6} {port} {direction} {verdict:<10} {decoded}"))?;
    }
    Ok(())
}
