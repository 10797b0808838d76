//! `swml capture`: frames that tcpdump cannot see, as a pcap file.

use std::{fs::File, io::Write, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use byteorder_slice::BigEndian;
use pcap_file::{
    Endianness, TsResolution,
    pcap::{PcapHeader, PcapPacket},
};
use serde_json::json;

use crate::{admin_client::Daemon, output::remark_line};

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
    let frames = daemon.capture(count)?;
    let unwritable = || format!("cannot write {out:?}");
    let mut file = File::create(&out).with_context(unwritable)?;
    let header = PcapHeader {
        ts_resolution: TsResolution::NanoSecond,
        endianness: Endianness::Big,
        ..PcapHeader::default()
    };
    let mut record = Vec::new();
    header.write_to(&mut record)?;
    file.write_all(&record).with_context(unwritable)?;
    remark_line(format_args!(
        "Capturing {count} frames. Ctrl-C stops early and keeps those so far."
    ));

    let mut missed = 0;
    for (written, frame) in frames.enumerate() {
        let frame = frame.with_context(|| format!("{out:?} has only {written} frames"))?;
        missed += frame.missed;
        let time = Duration::from_nanos(frame.time_ns);
        let packet = PcapPacket::new(time, frame.bytes.len() as u32, &frame.bytes);
        // One write for each frame, so that Ctrl-C cannot leave half of one.
        record.clear();
        packet.write_to::<_, BigEndian>(&mut record, header.ts_resolution, header.snaplen)?;
        file.write_all(&record).with_context(unwritable)?;
    }
    let gaps = match missed {
        0 => String::new(),
        _ => format!(" Between them, {missed} came too fast to be captured."),
    };
    let summary = json!({ "frames": count, "missed": missed });
    daemon.print(&summary, format!("Wrote {count} frames to {out:?}.{gaps}"))
}
