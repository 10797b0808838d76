//! The native header in `swml trace` and in Wireshark.

use std::time::Duration;

use pcap_file::pcap::{PcapPacket, PcapWriter};
use swml_tests::{Netns, Station, frames, has_program, require_root};
use swml_wire::{
    native::{Block, Feedback, Header, Kind, Op, Operation, Pattern, Signal, ValueType},
    roce::{Bth, opcode},
};
use tempfile::NamedTempFile;

use super::{assert_says, commands::start_capture, packaging::CONFIG};
use crate::rig::{Backend, Rig};

fn packet(kind: Kind, value_type: ValueType, body: &[u8]) -> Vec<u8> {
    let operation = Operation::allreduce(value_type, Op::Max, 1 << 39);
    let signal = if kind == Kind::Result { Signal::Overflow } else { Signal::Clear };
    let (block, feedback) = (Block { call: 7, index: 9, operation }, Feedback::new(signal, 200));
    let key = 0xabcd_0000_0000_0011;
    let (rank, slot, round) = (2, 300, 1 << 33);
    Header { kind, rank, feedback, key, slot, round, block, ..Header::default() }.wrap(body)
}

/// An owner's data in a reduce-scatter and in an all-gather.
fn with_owners() -> Vec<Vec<u8>> {
    let header = Header::parse(&packet(Kind::Data, ValueType::I32, &[])).unwrap().0;
    let of = |pattern, value_type, op| {
        let block =
            Block { operation: Operation { pattern, value_type, op, len: 5 }, ..header.block };
        frame(&Header { is_owner: true, block, ..header }.wrap(&[0; 33]))
    };
    vec![
        of(Pattern::ReduceScatter(300), ValueType::Bf16AsMxfp8, Op::Avg),
        of(Pattern::AllGather(4), ValueType::Byte, Op::Sum),
    ]
}

fn frame(datagram: &[u8]) -> Vec<u8> {
    frames::udp(Station::worker(0), Station::SWITCH, (4000, frames::SWITCHML_PORT), datagram)
}

/// A frame of each kind, and then a probe in a RoCE SEND.
fn every_kind() -> Vec<Vec<u8>> {
    let of_kind = |kind| packet(kind, ValueType::F32, &[0, 1, 1, 2]);
    let send = Bth::new(opcode::UC_SEND_ONLY, 0x80_0000, 0).to_bytes();
    let send = [&send[..], &of_kind(Kind::Probe)].concat();
    let roce = frames::roce(Station::worker(0), Station::SWITCH, 4000, &send);
    Kind::ALL.map(|kind| frame(&of_kind(kind))).into_iter().chain([roce]).collect()
}

/// A line for each frame, with these fields.
fn dissect(frames: &[Vec<u8>], fields: &str) -> Vec<String> {
    let file = NamedTempFile::new().unwrap();
    let mut writer = PcapWriter::new(file.as_file()).unwrap();
    for frame in frames {
        writer.write_packet(&PcapPacket::new(Duration::ZERO, frame.len() as u32, frame)).unwrap();
    }
    let fields = fields.replace(' ', " -e ");
    let text = Netns::machine().sh(&format!(
        "tshark -X lua_script:'{CONFIG}/wireshark/switchml.lua' -r {:?} -T fields -e {fields} \
         -e _ws.expert.message",
        file.path()
    ));
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn a_trace_decodes_every_kind() {
    require_root!();
    let rig = Rig::new(Backend::AfPacket, "");
    let mut damaged = packet(Kind::Data, ValueType::I32, &[0; 4]);
    damaged[41] = 1;
    let mut trace = start_capture(&rig, "trace 15");
    rig.send_all(
        &[every_kind(), with_owners(), vec![frame(&damaged), frame(&damaged[..39])]].concat(),
    );
    let call =
        "job #17 rank 2 slot 300 round 8589934592 call 7 block 9 (the max of 549755813888 f32)";
    let expected = [
        &format!("swml data {call} 4 B"),
        &format!("swml result {call} 4 B overflow"),
        "swml query job #17 rank 2 slot 300 round 8589934592 count 4",
        "swml status job #17 rank 2 slot 300 round 8589934592 missing 1 waiting 2 complete 1",
        &format!("swml mismatch {call}"),
        "swml probe job #17 rank 2 4 B",
        "swml echo job #17 rank 2 4 B",
        &format!("swml request {call}"),
        &format!("swml receipt {call}"),
        &format!("swml ticket {call}"),
        "RoCE SEND qpn 0x800000 swml probe job #17 rank 2 4 B",
        "(the scattered avg of 300 × 5 bf16 as mxfp8) owner 33 B",
        "(the all-gather of 4 × 5 bytes) owner 33 B",
        "4 B, with a wrong check",
        "shorter than its headers say",
    ];
    let text = trace.wait().success();
    assert_eq!(text.lines().count(), expected.len());
    text.lines().zip(expected).for_each(|(line, phrase)| assert_says(line, &[phrase]));
}

#[test]
fn the_dissector_reads_every_kind() {
    if !has_program("tshark") {
        return;
    }
    let place = "job=#17 rank=2 slot=300 round=8589934592";
    let call = format!("{place} call=7 block=9 max of 549755813888 f32");
    let expected = [
        &format!("Data {call}"),
        &format!("Result {call} overflow"),
        &format!("Query {place}"),
        &format!("Status {place} 0,1,1,2"),
        &format!("Mismatch {call}"),
        "Probe job=#17 rank=2",
        "Echo job=#17 rank=2",
        &format!("Request {call} 0x02010100"),
        &format!("Receipt {call}"),
        &format!("Ticket {call} 0x02010100"),
        "Probe job=#17 rank=2",
        &format!("Data {place} call=7 block=9 scattered avg of 300 x 5 bf16 as mxfp8 owner"),
        &format!("Data {place} call=7 block=9 all-gather of 4 x 5 bytes owner"),
    ];
    let frames = [every_kind(), with_owners()].concat();
    assert_eq!(dissect(&frames, "_ws.col.Info swml.state swml.ticket"), expected);
    let fields =
        dissect(&every_kind()[Kind::ALL.len()..], "swml.key swml.round swml.length swml.body");
    assert_eq!(fields, ["0xabcd000000000011 8589934592 549755813888 00010102"]);
    let short = frame(&packet(Kind::Data, ValueType::I32, &[])[..39]);
    assert_says(&dissect(&[short], "swml.kind")[0], &["The header is short"]);
}

#[test]
fn the_dissector_reads_values_of_every_type() {
    if !has_program("tshark") {
        return;
    }
    let bodies: [&[u8]; 7] = [
        &(-5_i32).to_le_bytes(),
        &(-1_i64 << 40).to_le_bytes(),
        &[0x00, 0xbe, 0x00, 0x7c, 0x00, 0x02],
        &[0x20, 0x40],
        &0.25_f32.to_le_bytes(),
        &(-0.125_f64).to_le_bytes(),
        &[0x80, 0xbf],
    ];
    let frames = ValueType::ALL.into_iter().zip(bodies);
    let frames: Vec<_> = frames.map(|(its, body)| frame(&packet(Kind::Data, its, body))).collect();
    let expected =
        ["-5", "-1099511627776", "-1.5,inf,3.0517578125e-05", "2.5", "0.25", "-0.125", "-1"];
    assert_eq!(dissect(&frames, "swml.integer swml.float"), expected);

    // The second group's scale stands for NaN. The codes are 1, −448 and the least above zero.
    let body = [&[128, 255, 0x38, 0xfe, 0x01][..], &[0; 61]].concat();
    let mxfp8 = [ValueType::F32AsMxfp8, ValueType::Bf16AsMxfp8];
    for line in dissect(&mxfp8.map(|its| frame(&packet(Kind::Data, its, &body))), "swml.float") {
        let values: Vec<f64> = line.split(',').map(|value| value.parse().unwrap()).collect();
        assert_eq!(values[..4], [2.0, -896.0, 1.0 / 256.0, 0.0]);
        assert!(values.len() == 64 && values[32..].iter().all(|value| value.is_nan()), "{line}");
    }

    let body = [[0x00, 0x3c].repeat(9), vec![0xff, 0x01]].concat();
    let header = Header::parse(&packet(Kind::Data, ValueType::F16, &[])).unwrap().0;
    let marked = frame(&Header { is_marked: true, ..header }.wrap(&body));
    assert_eq!(dissect(&[marked], "swml.float"), [["1"; 9].join(",")]);
}
