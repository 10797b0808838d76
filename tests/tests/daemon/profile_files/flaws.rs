//! Captures whose packets are doubled, or whose timestamps are wrong.

use std::{fs, time::Duration};

use pcap_file::{
    DataLink,
    pcap::{PcapHeader, PcapPacket, PcapWriter},
};
use serde_json::{Value, json};
use swml_tests::{
    Station,
    frames::{self, Block, SWITCHML_PORT},
};

use super::WorkDir;

const SECOND: u64 = 1_000_000;

#[derive(Clone)]
struct Packet {
    microsecond: u64,
    rank: usize,
    /// The direction in its cooked header.
    is_outgoing: bool,
    block: Vec<u8>,
}

/// Rank 2 of three starts each call 30 ms late. Rank 0 sends one packet again.
fn clean() -> Vec<Packet> {
    let (mut packets, mut microsecond) = (Vec::new(), 100 * SECOND);
    for (job_number, tsi, rank) in (0..12 * 4 * 3).map(|n| (n / 12, n / 3 % 4, n % 3)) {
        microsecond += if (tsi, rank) == (0, 2) { 30_000 } else { 5 };
        let (job_number, set, values) = (job_number as u8, tsi as u8 % 2, vec![0; 256]);
        let block = Block { job_number, tsi, set, values, ..Block::default() }.to_bytes();
        packets.push(Packet { microsecond, rank: rank as usize, is_outgoing: false, block });
    }
    packets
        .insert(2, Packet { microsecond: packets[0].microsecond + 10_000, ..packets[0].clone() });
    packets
}

/// Returns the findings and the ranks' retransmissions, and the notes.
fn profile(packets: &[Packet]) -> (Value, String) {
    let work = WorkDir::new();
    let header = PcapHeader { datalink: DataLink::LINUX_SLL, ..PcapHeader::default() };
    let file = fs::File::create(work.path("capture")).unwrap();
    let mut writer = PcapWriter::with_header(file, header).unwrap();
    for Packet { microsecond, rank, is_outgoing, block } in packets {
        let frame =
            frames::udp(Station::worker(*rank), Station::SWITCH, (4000, SWITCHML_PORT), block);
        let cooked = [&[0, 4 * u8::from(*is_outgoing)], &frame[..]].concat();
        let time = Duration::from_micros(*microsecond);
        writer.write_packet(&PcapPacket::new(time, cooked.len() as u32, &cooked)).unwrap();
    }
    let summary = work.profile(&work.path("capture"), "--json").json();
    let rows = |key: &str| summary["jobs"][0][key].as_array().unwrap().iter();
    let findings: Value = rows("findings").map(|it| json!([it["cause"], it["rank"]])).collect();
    let resent: Value = rows("ranks").map(|rank| rank["retransmissions"].clone()).collect();
    (json!([findings, resent]), json!(summary["notes"].as_array().unwrap()[1..]).to_string())
}

#[track_caller]
fn assert_as_clean(packets: &[Packet], note: &str) {
    let (outcome, notes) = profile(packets);
    assert_eq!(outcome, json!([[["late_start", 2]], [1, 0, 0]]), "{notes}");
    assert!(notes.contains(note), "{notes}");
}

fn shifted(range: std::ops::Range<usize>, by: i64) -> Vec<Packet> {
    let mut packets = clean();
    packets[range].iter_mut().for_each(|it| it.microsecond = it.microsecond.strict_add_signed(by));
    packets
}

#[test]
fn copies_are_left_out_and_retransmissions_are_not() {
    assert_as_clean(&clean(), "[]");
    // The first is `any` at a bridge with a queue, and the second a mirror port.
    for (delay, is_outgoing) in [(3000, true), (2, false)] {
        let copy = |it: Packet| Packet { microsecond: it.microsecond + delay, is_outgoing, ..it };
        let mut packets: Vec<_> =
            clean().into_iter().flat_map(|it| [it.clone(), copy(it)]).collect();
        packets.sort_by_key(|packet| packet.microsecond);
        assert_as_clean(&packets, "145 copies were left out");
    }
}

#[test]
fn a_wrong_timestamp_or_a_step_back_changes_no_finding() {
    let (two_seconds, len) = (2 * SECOND as i64, clean().len());
    for (at, by) in [(0, two_seconds), (20, two_seconds), (20, -two_seconds)] {
        assert_as_clean(&shifted(at..at + 1, by), "wrong timestamp");
    }
    assert_as_clean(&shifted(20..len, -two_seconds), "step back, by 2");
}

#[test]
fn what_cannot_be_mended_is_named_and_accuses_nobody() {
    let step_forward = shifted(20..clean().len(), 1000 * SECOND as i64);
    let mut by_host = clean();
    by_host.sort_by_key(|packet| packet.rank);
    let mut by_queue = clean();
    by_queue.chunks_mut(24).for_each(|batch| batch.sort_by_key(|packet| packet.rank));
    for (packets, note) in
        [(step_forward, "stepped forward"), (by_host, "mergecap"), (by_queue, "reordercap")]
    {
        let (outcome, notes) = profile(&packets);
        let findings = outcome[0].as_array().unwrap();
        assert!(
            findings.iter().all(|it| it[1].is_null()) && notes.contains(note),
            "{outcome} {notes}"
        );
    }
}
