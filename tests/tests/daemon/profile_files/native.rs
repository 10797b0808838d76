//! Captures of native jobs.

use std::{fs, path::PathBuf, time::Duration};

use pcap_file::pcap::{PcapPacket, PcapWriter};
use serde_json::{Value, json};
use swml_tests::{
    Station,
    frames::{self, SWITCHML_PORT},
};
use swml_wire::native::{Block, Header, Kind, Op, Operation, ValueType};

use super::WorkDir;

const PAYLOAD: usize = 1432;
const SLOTS: u64 = 16;
/// Every call has two full packets and a short one.
const OPERATION: Operation = Operation::allreduce(ValueType::I32, Op::Sum, 800);

/// A datagram, and the microsecond at which it is captured.
pub type Timed = (u64, Vec<u8>);

/// The job has run for long, and its call numbers are about to wrap.
fn data(job: u64, rank: u8, call: u32, index: u32) -> Vec<u8> {
    let number = 1_000_000 + u64::from(call * 3 + index);
    let block = Block { call: call.wrapping_sub(4), index, operation: OPERATION };
    let (key, slot, round) = (0xabcd_ef01_2345_0000 | job, (number % SLOTS) as u16, number / SLOTS);
    let header = Header { rank, key, slot, round, block, ..Header::default() };
    header.wrap(&vec![0; OPERATION.block_len(index, PAYLOAD)])
}

/// Twelve calls of three ranks. `time` is given the rank, the call and the block.
fn calls(job: u64, time: impl Fn(u8, u64, u64) -> u64) -> Vec<Timed> {
    let packets = (0..3).flat_map(|rank| (0..36).map(move |number| (rank, number / 3, number % 3)));
    let timed = |(rank, call, index): (u8, u32, u32)| {
        (time(rank, call.into(), index.into()), data(job, rank, call, index))
    };
    packets.map(timed).collect()
}

/// All ranks are behind one address and port, as NAT could make them seem.
fn capture(work: &WorkDir, mut datagrams: Vec<Timed>, snap_length: usize) -> PathBuf {
    datagrams.sort_by_key(|&(time, _)| time);
    let mut writer = PcapWriter::new(fs::File::create(work.path("native")).unwrap()).unwrap();
    for (time, datagram) in datagrams {
        let frame =
            frames::udp(Station::worker(0), Station::SWITCH, (4000, SWITCHML_PORT), &datagram);
        let (time, captured) = (Duration::from_micros(time), frame.len().min(snap_length));
        writer
            .write_packet(&PcapPacket::new(time, frame.len() as u32, &frame[..captured]))
            .unwrap();
    }
    work.path("native")
}

pub fn jobs(datagrams: Vec<Timed>, snap_length: usize) -> Value {
    let work = WorkDir::new();
    work.profile(&capture(&work, datagrams, snap_length), "--json").json()["jobs"].take()
}

pub fn of_each(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[key].clone()).collect()
}

fn on_time(rank: u8, call: u64, index: u64) -> u64 {
    call * 100_000 + index * 10 + u64::from(rank)
}

#[test]
fn jobs_and_ranks_are_told_apart_by_their_headers() {
    let late = |rank, call, index| 5 + on_time(rank, call, index) + u64::from(rank == 1) * 30_000;
    let mut datagrams = [calls(18, on_time), calls(17, late)].concat();
    for kind in [Kind::Query, Kind::Probe, Kind::Result] {
        let (header, _) = Header::parse(&datagrams[0].1).unwrap();
        datagrams.push((50, Header { kind, ..header }.wrap(&[0; 8])));
    }
    let whole = jobs(datagrams.clone(), usize::MAX);
    assert_eq!(jobs(datagrams, 128), whole);

    assert_eq!(of_each(&whole, "name"), json!(["198.18.0.254#18", "198.18.0.254#17"]));
    assert_eq!(whole[0]["findings"], json!([]));
    assert_eq!(of_each(&whole[1]["findings"], "cause"), json!(["late_start"]));
    assert_eq!(of_each(&whole[1]["slow_ranks"], "rank"), json!([1]));
    let figures = ["format", "workers", "payload_bytes", "window"].map(|key| &whole[0][key]);
    assert_eq!(json!(figures), json!(["native", 3, PAYLOAD, 3]));
    assert_eq!(of_each(&whole[0]["calls"], "bytes"), json!(vec![3200; 12]));
    assert_eq!(of_each(&whole[0]["ranks"], "packets"), json!([36, 36, 36]));
}

#[test]
fn segments_are_split_and_damaged_packets_left_out() {
    let packets = calls(17, on_time);
    let joined = |call: &[Timed]| (call[0].0, call.iter().flat_map(|it| it.1.clone()).collect());
    let mut datagrams: Vec<Timed> = packets.chunks(3).map(joined).collect();
    let mut damaged = data(17, 0, 0, 0);
    damaged[2] = 9;
    datagrams.push((50, damaged));
    assert_eq!(
        of_each(&jobs(datagrams, usize::MAX)[0]["ranks"], "bytes"),
        json!(vec![12 * 3200; 3])
    );
}

#[test]
fn lost_data_and_lost_results_count_against_their_own_rank() {
    let repaired =
        |rank, call, index| on_time(rank, call, index) + u64::from((rank, index) == (2, 0)) * 200;
    let mut datagrams = calls(17, repaired);
    datagrams.push((900, data(17, 0, 0, 1)));
    let job = jobs(datagrams, 128)[0].take();
    assert_eq!(of_each(&job["ranks"], "retransmissions"), json!([1, 0, 0]));
    assert_eq!(of_each(&job["ranks"], "losses"), json!([1, 0, 12]));
    let slow = &job["slow_ranks"];
    assert_eq!(json!([of_each(slow, "rank"), of_each(slow, "cause")]), json!([[2], ["loss"]]));
}

#[test]
fn calls_that_are_in_flight_together_share_their_time() {
    // Rank 1 is four calls behind, which the slots allow.
    let job =
        jobs(calls(17, |rank, call, index| (call + 4 * u64::from(rank == 1)) * 100 + index), 128)
            [0]
        .take();
    assert_eq!(job["call_count"], 12);
    let [busy, duration] = ["busy_s", "duration_s"].map(|key| job[key].as_f64().unwrap());
    assert_eq!(busy, duration);
}

#[test]
fn a_late_start_shows_behind_a_small_congestion_window() {
    // The others send one packet, and the rest only once the late rank has completed that.
    let time =
        |rank, call, index| on_time(rank, call, index) + u64::from(rank == 1 || index > 0) * 30_000;
    let job = jobs(calls(17, time), 128)[0].take();
    assert_eq!(
        json!([of_each(&job["slow_ranks"], "rank"), of_each(&job["findings"], "cause")]),
        json!([[1], ["late_start"]])
    );
}
