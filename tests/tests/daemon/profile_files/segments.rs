//! Captures of reduce-scatters and all-gathers.

use serde_json::{Value, json};
use swml_wire::native::{Block, Header, Kind, Op, Operation, Pattern, ValueType};

use super::native::{Timed, jobs, of_each};

const RANKS: u8 = 3;
const PAYLOAD: usize = 1432;
const TICKET: [u8; 4] = [1, 2, 3, 4];

fn operation(pattern: fn(u16) -> Pattern, value_type: ValueType, len: u64) -> Operation {
    Operation { pattern: pattern(RANKS.into()), value_type, op: Op::Sum, len }
}

/// The packet of `rank` for a block, which is the job's `number`th among `slots` slots.
fn packet(rank: u8, block: Block, (number, slots): (u32, u32), ticket: [u8; 4]) -> Vec<u8> {
    let Block { index, operation, .. } = block;
    let is_owner =
        operation.pattern.has_owners() && operation.segment_of(index) == usize::from(rank);
    let (slot, round) = ((number % slots) as u16, (number / slots).into());
    let header = Header { rank, is_owner, key: 17, slot, round, block, ..Header::default() };
    match operation.pattern.sends_values(is_owner) {
        true => header.wrap(&vec![0; operation.block_len(index, PAYLOAD)]),
        false => Header { kind: Kind::Request, ..header }.wrap(&ticket),
    }
}

/// Twelve calls, in which each window of `slots` blocks leaves at once, a millisecond after the last.
fn calls(operation: Operation, slots: u32) -> Vec<Timed> {
    let blocks = operation.blocks(PAYLOAD) as u32;
    let packets = (0..12 * blocks).flat_map(|number| (0..RANKS).map(move |rank| (number, rank)));
    let timed = |(number, rank): (u32, u8)| {
        let (call, index) = (number / blocks, number % blocks);
        let time = call * 100_000 + index / slots * 1000 + index % slots * 4 + u32::from(rank);
        (time.into(), packet(rank, Block { call, index, operation }, (number, slots), TICKET))
    };
    packets.map(timed).collect()
}

fn job(datagrams: Vec<Timed>) -> Value {
    jobs(datagrams, 128)[0].take()
}

#[test]
fn an_all_gather_has_its_whole_size_and_no_findings_for_its_requests() {
    let job = job(calls(operation(Pattern::AllGather, ValueType::Byte, 14_320), 3));
    assert_eq!(job["findings"], json!([]));
    assert_eq!(of_each(&job["calls"], "bytes"), json!(vec![3 * 14_320; 12]));
    assert_eq!(of_each(&job["calls"], "collective")[0], "all-gather");
    assert_eq!(of_each(&job["ranks"], "bytes"), json!(vec![12 * 14_320; 3]));
    assert_eq!(of_each(&job["ranks"], "packets"), json!(vec![12 * 30; 3]));
    assert_eq!(job["ranks"][0]["packet_sizes"], json!([{"bytes": 2048, "count": 120}]));
}

#[test]
fn short_segments_are_not_blamed_on_the_payload() {
    let job = job(calls(operation(Pattern::ReduceScatter, ValueType::Bf16AsMxfp8, 640), 16));
    assert_eq!(job["findings"], json!([]));
    let kind = json!({
        "collective": "reduce-scatter", "type": "bf16 as mxfp8", "count": 12, "bytes": 12 * 3 * 660,
    });
    assert_eq!(job["kinds"], json!([kind]));
}

#[test]
fn fetching_a_ticket_is_no_loss() {
    let operation = operation(Pattern::AllGather, ValueType::F32, 358);
    let mut datagrams = calls(operation, 16);
    // Rank 2's first two requests come again after a round trip, and its data has overtaken them.
    for index in 0..2 {
        let first_try = packet(2, Block { call: 0, index, operation }, (index, 16), [0; 4]);
        let (time, _) = &mut datagrams[3 * index as usize + 2];
        let first_time = std::mem::replace(time, *time + 500);
        datagrams.push((first_time, first_try));
    }
    let ranks = job(datagrams)["ranks"].take();
    for (key, count) in [("losses", 0), ("retransmissions", 0), ("packets", 36)] {
        assert_eq!(of_each(&ranks, key), json!(vec![count; 3]), "{key}");
    }
}

#[test]
fn a_call_that_another_lane_overtakes_has_lost_nothing() {
    let scatter = operation(Pattern::ReduceScatter, ValueType::F32, 358);
    let gather = operation(Pattern::AllGather, ValueType::F32, 358);
    let mut datagrams = Vec::new();
    for (call, operation, start) in [(0, scatter, 5000), (1, gather, 0)] {
        for (index, rank) in (0..3).flat_map(|index| (0..RANKS).map(move |rank| (index, rank))) {
            let place = (8 * call + index, 16);
            let datagram = packet(rank, Block { call, index, operation }, place, TICKET);
            datagrams.push((start + 200 * u64::from(rank) + u64::from(index), datagram));
        }
    }
    let job = job(datagrams);
    assert_eq!(of_each(&job["ranks"], "losses"), json!([0, 0, 0]));
    assert_eq!(of_each(&job["calls"], "collective"), json!(["reduce-scatter", "all-gather"]));
}
