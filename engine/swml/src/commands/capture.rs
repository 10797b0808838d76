//! `swml capture`: frames that tcpdump cannot see, as a pcap file.

use std::{fs::File, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use pcap_file::{
    TsResolution,
    pcap::{PcapHeader, PcapPacket, PcapWriter},
};
use serde_json::json;

use crate::admin_client::Daemon;

#[derive(clap::Args)]
pub struct Args {
    /// Stop after this many frames, received or sent
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// The pcap file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    daemon: Daemon,
}

pub fn run(Args { count, out, daemon }: Args) -> Result<()> {
    let frames = daemon.tap(count)?;
    let unwritable = || format!("cannot write {out:?}");
    let file = File::create(&out).with_context(unwritable)?;
    let header = PcapHeader { ts_resolution: TsResolution::NanoSecond, ..PcapHeader::default() };
    let mut pcap = PcapWriter::with_header(file, header).with_context(unwritable)?;
    eprintln!("Capturing {count} frames. Ctrl-C stops early and keeps those so far.");

    let mut missed = 0;
    for (written, frame) in frames.enumerate() {
        let frame = frame.with_context(|| format!("{out:?} has only {written} frames"))?;
        missed += frame.missed;
        let time = Duration::from_nanos(frame.time_ns);
        let packet = PcapPacket::new(time, frame.bytes.len() as u32, &frame.bytes);
        pcap.write_packet(&packet).with_context(unwritable)?;
    }
    let gaps = match missed {
        0 => String::new(),
        _ => format!(" Between them, {missed} came too fast to be captured."),
    };
    let summary = json!({ "frames": count, "missed": missed });
    daemon.print(&summary, format!("Wrote {count} frames to {out:?}.{gaps}"))
}
