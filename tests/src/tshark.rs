//! Decodes frames with Wireshark, as an independent check of their layout.

use pcap_file::pcap::{PcapPacket, PcapWriter};
use std::time::Duration;
use tempfile::NamedTempFile;

use crate::{Netns, Process};

/// One summary line for each frame. Panics if any of them earns a warning or is malformed.
#[track_caller]
pub fn decode(frames: &[Vec<u8>]) -> Vec<String> {
    let file = NamedTempFile::new().unwrap();
    let mut writer = PcapWriter::new(file.as_file()).unwrap();
    for frame in frames {
        writer.write_packet(&PcapPacket::new(Duration::ZERO, frame.len() as u32, frame)).unwrap();
    }
    let mut command = Netns::machine().command("tshark");
    command.arg("-r").arg(file.path()).args(["-n", "-o", "ip.check_checksum:TRUE", "-T", "fields"]);
    command.args(["-e", "_ws.col.Info", "-e", "_ws.malformed", "-e", "_ws.expert.message"]);
    let output = Process::run(command).success();
    let summaries: Vec<String> = output.lines().map(|line| line.trim_end().into()).collect();
    for summary in &summaries {
        assert!(!summary.contains('\t'), "tshark complains: {summary}");
    }
    assert_eq!(summaries.len(), frames.len());
    summaries
}
