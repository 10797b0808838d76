//! Each verdict of the native protocol, and where its replies go.

use std::net::SocketAddrV4;

use swml_switch::{Change, JobId, JobSpec, Layout, MemberSpec, Verdict, job_key};
use swml_wire::{
    Datagram, Transport, UdpPorts,
    native::{self, Block, HEADER_LEN, Header, Kind, Op, Operation, RoundState, ValueType},
    switchml,
};

use crate::rig::{Rig, SIZE, bytes, ip, template};

pub const JOB: JobId = 20;
const LAYOUT: Layout = Layout { payload: 128, slots: 4 };
const PORT: u16 = 4000;
/// A call of a whole block and two more values.
pub const SUM: Operation = Operation::allreduce(ValueType::I32, Op::Sum, 34);

pub fn key(job: JobId) -> u64 {
    job_key(job, 0x1234_5678_9abc)
}

/// Two cores with a stock job of one rank on host 0, and native jobs of two on hosts 0 and 1.
pub fn rig() -> Rig {
    let mut rig = Rig::udp(2, &JobSpec::udp(1, Some(SIZE), false));
    let members = [0, 1].map(|rank| MemberSpec::udp(ip(rank)));
    for job in [JOB, JOB + 1] {
        rig.add_named_job(job, &JobSpec::native(2, key(job), LAYOUT), &members);
    }
    rig
}

/// The short block of [`SUM`], in a slot that the second core owns.
pub fn data(rank: u8, round: u64) -> Header {
    let block = Block { call: round as u32, index: 1, operation: SUM };
    Header { rank, key: key(JOB), slot: 1, round, block, ..Header::default() }
}

pub fn asking(operation: Operation, header: Header) -> Header {
    Header { block: Block { operation, ..header.block }, ..header }
}

pub fn pair(value: i32) -> Vec<u8> {
    value.to_le_bytes().repeat(2)
}

pub fn at(host: u8) -> SocketAddrV4 {
    SocketAddrV4::new(ip(host), PORT)
}

fn frame(from: SocketAddrV4, datagram: &[u8]) -> Vec<u8> {
    let ports = UdpPorts { source: from.port(), destination: 0xbee3 };
    template(from.ip().octets()[3], Transport::Udp).wrap(ports, datagram)
}

pub type Reply = (SocketAddrV4, Header, Vec<u8>);

pub fn send_from(rig: &mut Rig, from: SocketAddrV4, datagram: &[u8]) -> (Verdict, Vec<Reply>) {
    let (verdict, replies) = rig.send(&frame(from, datagram));
    let parse = |frame: &Vec<u8>| {
        let Datagram { destination, ports, payload, .. } = Datagram::in_frame(frame).unwrap();
        assert!(native::is_intact(payload) && ports.source == 0xbee3);
        let (header, body) = Header::parse(payload).unwrap();
        let is_gathered = header.kind == Kind::Result && header.block.operation.pattern.is_gather();
        assert!(is_gathered || payload.len() <= datagram.len(), "a reply is too long");
        (SocketAddrV4::new(destination, ports.destination), header, body.into())
    };
    (verdict, replies.iter().map(parse).collect())
}

pub fn send(rig: &mut Rig, header: Header, body: &[u8]) -> (Verdict, Vec<Reply>) {
    send_from(rig, at(header.rank), &header.wrap(body))
}

fn complete(rig: &mut Rig, round: u64) {
    assert_eq!(send(rig, data(0, round), &pair(1)).0, Verdict::Added);
    assert_eq!(send(rig, data(1, round), &pair(2)).0, Verdict::Completed);
}

#[test]
fn a_round_is_summed_once_and_resent_until_the_next_completes() {
    let rig = &mut rig();
    assert_eq!(send(rig, data(0, 0), &pair(1)), (Verdict::Added, vec![]));
    assert_eq!(send(rig, data(0, 0), &pair(9)), (Verdict::Repeated, vec![]));
    let result = |host| (at(host), Header { kind: Kind::Result, ..data(1, 0) }, pair(3));
    assert_eq!(send(rig, data(1, 0), &pair(2)), (Verdict::Completed, vec![result(0), result(1)]));
    assert_eq!(send(rig, data(1, 1), &pair(5)), (Verdict::Added, vec![]));
    assert_eq!(send(rig, data(0, 0), &pair(1)), (Verdict::Resent, vec![result(0)]));
    assert_eq!(send(rig, data(0, 1), &pair(5)).0, Verdict::Completed);
    assert_eq!(send(rig, data(0, 0), &pair(1)), (Verdict::LateDuplicate, vec![]));
    assert_eq!(rig.0[0].verdicts[Verdict::HandedOff], 7);
}

#[test]
fn a_new_epoch_skips_rounds_and_nobody_waits_for_the_slots_that_it_leaves_behind() {
    let mut rig = Rig::udp(1, &JobSpec::udp(1, None, false));
    let members = [0, 1].map(|rank| MemberSpec::udp(ip(rank)));
    rig.add_named_job(JOB, &JobSpec::native(2, key(JOB), LAYOUT), &members);
    complete(&mut rig, 0);
    for header in [data(0, 1), Header { slot: 2, ..data(0, 0) }] {
        assert_eq!(send(&mut rig, header, &pair(100)).0, Verdict::Added);
    }
    assert_eq!(send(&mut rig, data(1, 5), &pair(2)), (Verdict::Added, vec![]));
    assert_eq!(send(&mut rig, data(0, 1), &pair(100)), (Verdict::LateDuplicate, vec![]));
    assert_eq!(send(&mut rig, data(0, 4), &pair(100)), (Verdict::WrongSize, vec![]));
    let mut sets = Vec::new();
    rig.0[0].read_sets(JOB, 0, &mut sets);
    assert_eq!(Vec::from_iter(sets.iter().map(|set| (set.slot, set.missing))), [(1, 1)]);
    assert_eq!(send(&mut rig, data(0, 5), &pair(1)).1[0].2, pair(3));
}

#[test]
fn final_data_is_the_result_whether_it_comes_first_or_last() {
    let mut rig = Rig::udp(1, &JobSpec::udp(1, None, false));
    let members = [0, 1].map(|rank| MemberSpec::udp(ip(rank)));
    rig.add_named_job(JOB, &JobSpec::native(2, key(JOB), LAYOUT), &members);
    for round in 0..2 {
        let mut packets = [(Header { is_final: true, ..data(0, round) }, 7), (data(1, round), 3)];
        packets.rotate_left(round as usize);
        let [_, (_, replies)] = packets.map(|(header, value)| send(&mut rig, header, &pair(value)));
        let results = replies.into_iter().map(|(_, header, body)| (header.is_final, body));
        assert_eq!(Vec::from_iter(results), [(false, pair(7)), (false, pair(7))]);
    }
}

#[test]
fn a_part_is_summed_with_its_marks_whether_it_comes_first_or_last() {
    let rig = &mut rig();
    let average = Operation::allreduce(ValueType::F16, Op::Avg, 66);
    let values = |pair: [f32; 2]| pair.map(|it| half::f16::from_f32(it).to_le_bytes()).concat();
    let marked = |round| Header { is_marked: true, ..asking(average, data(0, round)) };
    let large = [values([64.0, 3.0]), vec![0b01]].concat();
    assert_eq!(send(rig, marked(0), &large).0, Verdict::BadHeader, "its senders are ranks");

    let members = [0, 1].map(|rank| MemberSpec::udp(ip(rank)));
    rig.add_named_job(JOB, &JobSpec::native(2, key(JOB), LAYOUT).with_ranks(4), &members);
    assert_eq!(send(rig, marked(0), &large[..4]).0, Verdict::WrongSize);
    for round in 0..2 {
        let plain = asking(average, data(1, round));
        let mut parts = [(marked(round), large.clone()), (plain, values([-1024.0, 5.0]))];
        parts.rotate_left(round as usize);
        let [first, last] = parts.map(|(header, body)| send(rig, header, &body));
        let resent = send(rig, marked(round), &large);
        assert_eq!([first.0, resent.0], [Verdict::Added, Verdict::Resent]);
        for (_, header, body) in [&last.1[0], &last.1[1], &resent.1[0]] {
            assert_eq!((header.is_marked, body), (false, &values([32512.0, 2.0])));
        }
    }
}

#[test]
fn the_gravest_signal_and_the_longest_lead_reach_all_ranks_for_one_round() {
    use swml_wire::native::{Feedback, Signal::*};
    let rig = &mut rig();
    let rounds = [[(Overflow, 1), (Loss, 9), (Overflow, 9)], [(Clear, 3), (Clear, 0), (Clear, 3)]];
    for (round, each) in (0..).zip(rounds) {
        let [first, second, merged] = each.map(|(signal, lead)| Feedback::new(signal, lead));
        send(rig, data(0, round), &pair(1));
        send(rig, Header { feedback: first, ..data(0, round) }, &pair(1));
        let (_, results) = send(rig, Header { feedback: second, ..data(1, round) }, &pair(2));
        let heard: Vec<_> = results.iter().map(|(_, header, _)| header.feedback).collect();
        assert_eq!(heard, [merged; 2]);
    }
}

#[test]
fn each_of_two_ranks_that_differ_is_told_of_the_other() {
    let Block { call, index, operation } = data(1, 0).block;
    let others = [
        Block { call: 1, index, operation },
        Block { call, index: 0, operation },
        Block { call, index, operation: Operation { value_type: ValueType::F32, ..SUM } },
        Block { call, index, operation: Operation { op: Op::Min, ..SUM } },
        Block { call, index, operation: Operation { len: 64, ..SUM } },
    ];
    for block in others {
        let (rig, first, second) = (&mut rig(), data(0, 0), Header { block, ..data(1, 0) });
        let body = vec![0; block.operation.block_len(block.index, LAYOUT.payload)];
        let told = |host, of| {
            (Verdict::CallMismatch, vec![(at(host), Header { kind: Kind::Mismatch, ..of }, vec![])])
        };
        assert_eq!(send(rig, first, &pair(1)).0, Verdict::Added);
        assert_eq!(send(rig, second, &body), told(1, first));
        assert_eq!(send(rig, first, &pair(1)), told(0, second));
        assert_eq!(send(rig, data(1, 0), &pair(2)).0, Verdict::CallMismatch);
    }
}

#[test]
fn a_query_learns_the_state_of_each_slot() {
    let mut rig = Rig::udp(1, &JobSpec::udp(1, None, false));
    let members = [0, 1].map(|rank| MemberSpec::udp(ip(rank)));
    rig.add_named_job(JOB, &JobSpec::native(2, key(JOB), LAYOUT), &members);
    let other = asking(Operation { op: Op::Max, ..SUM }, data(1, 0));
    let [ours, theirs] = [data(0, 0), data(1, 0)];
    for (slot, header) in [(0, theirs), (1, ours), (2, ours), (2, theirs), (3, ours), (3, other)] {
        send(&mut rig, Header { slot, ..header }, &pair(1));
    }
    let query = Header { kind: Kind::Query, slot: 0, ..ours };
    use RoundState::*;
    let states = [Missing, Waiting, Complete, Mismatched, Missing].map(|state| state as u8);
    let status = (at(0), Header { kind: Kind::Status, ..query }, states.into());
    assert_eq!(send(&mut rig, query, &[0; 5]), (Verdict::Queried, vec![status]));
}

#[test]
fn a_packet_that_the_job_cannot_have_sent_is_dropped_and_changes_nothing() {
    use Verdict::*;
    let (rig, good) = (&mut rig(), data(0, 0));
    let wrap = |header: Header| header.wrap(&pair(9));
    let mut cases = vec![
        (Truncated, wrap(good)[..HEADER_LEN - 1].to_vec()),
        (BadChecksum, wrap(good)[..HEADER_LEN + 4].to_vec()),
        (UnknownJob, wrap(Header { key: key(JOB) ^ 1 << 40, ..good })),
        (UnknownJob, wrap(Header { key: key(JOB + 2), ..good })),
        (UnknownJob, wrap(Header { key: u64::MAX, ..good })),
        (UnknownJob, wrap(Header { key: 0, ..good })),
        (UnknownJob, wrap(Header { rank: 2, ..good })),
        (BadHeader, wrap(Header { slot: LAYOUT.slots as u16, ..good })),
        (BadHeader, wrap(asking(Operation { op: Op::Avg, ..SUM }, data(0, 1)))),
        (BadHeader, wrap(asking(Operation { op: Op::Avg, ..SUM }, good))),
        (WrongSize, good.wrap(&[0; 7])),
        (WrongSize, good.wrap(&[0; LAYOUT.payload + 8])),
    ];
    let replies = [Kind::Result, Kind::Status, Kind::Mismatch, Kind::Echo];
    cases.extend(replies.map(|kind| (BadHeader, wrap(Header { kind, ..good }))));
    for bit in 8..8 * wrap(good).len() {
        cases.push_mut((BadChecksum, wrap(good))).1[bit / 8] ^= 1 << (bit % 8);
    }
    for (verdict, datagram) in cases {
        assert_eq!(send_from(rig, at(0), &datagram), (verdict, vec![]), "{datagram:02x?}");
    }
    complete(rig, 0);
}

#[test]
fn blocks_of_different_lengths_are_not_summed() {
    let rig = &mut rig();
    assert_eq!(send(rig, data(0, 0), &pair(1)), (Verdict::Added, vec![]));
    assert_eq!(send(rig, data(1, 0), &pair(1)[..4]), (Verdict::WrongSize, vec![]));
}

#[test]
fn a_short_packet_does_not_fetch_a_long_result() {
    let rig = &mut rig();
    complete(rig, 0);
    let empty = asking(Operation { len: 0, ..SUM }, data(0, 0));
    assert_eq!(send(rig, empty, &[]), (Verdict::WrongSize, vec![]));
}

#[test]
fn a_job_that_is_forming_echoes_probes_and_takes_no_data() {
    let rig = &mut rig();
    let spec = JobSpec::native(2, key(JOB), Layout::default());
    rig.add_named_job(JOB, &spec, &[MemberSpec::udp(ip(0))]);
    let (probe, body) = (Header { kind: Kind::Probe, ..data(0, 7) }, vec![7; 1400]);
    let echo = (at(5), Header { kind: Kind::Echo, slot: 0, ..probe }, body.clone());
    assert_eq!(send_from(rig, at(5), &probe.wrap(&body)), (Verdict::Probed, vec![echo]));
    let has_dont_fragment = rig.send(&frame(at(0), &probe.wrap(&body))).1[0][20] & 0x40 != 0;
    assert!(has_dont_fragment);
    assert_eq!(send(rig, Header { rank: 1, ..probe }, &body), (Verdict::UnknownJob, vec![]));
    assert_eq!(send(rig, data(0, 0), &[]), (Verdict::BadHeader, vec![]));
}

#[test]
fn replies_follow_a_rank_to_another_address_and_back_but_not_its_probes() {
    let rig = &mut rig();
    let translated = SocketAddrV4::new(ip(9), 61000);
    for (round, from) in (0..).zip([at(0), translated, at(0), translated]) {
        send_from(rig, from, &data(0, round).wrap(&pair(1)));
        send_from(rig, at(7), &Header { kind: Kind::Probe, ..data(0, 0) }.wrap(&[]));
        assert_eq!(send(rig, data(1, round), &pair(2)).1[0].0, from);
    }
}

#[test]
fn the_ranks_of_two_jobs_may_all_share_one_flow() {
    let rig = &mut rig();
    for round in 0..3 {
        for (rank, job) in [(0, JOB), (0, JOB + 1), (1, JOB + 1), (1, JOB)] {
            let header = Header { key: key(job), ..data(rank, round) };
            let (_, results) = send_from(rig, at(0), &header.wrap(&pair(job.into())));
            let result = (at(0), Header { kind: Kind::Result, ..header }, pair(2 * i32::from(job)));
            assert_eq!(results, vec![result; 2 * usize::from(rank)]);
        }
    }
}

#[test]
fn a_stock_job_and_a_native_one_may_share_a_flow() {
    let rig = &mut rig();
    for round in 0..3 {
        let header = switchml::Header { slot: 1, set: round % 2, ..switchml::Header::default() };
        let stock = [&header.to_bytes()[..], &bytes(&[3; SIZE.elements()])].concat();
        let (verdict, replies) = rig.send(&frame(at(0), &stock));
        assert_eq!(verdict, Verdict::Completed);
        assert_eq!(Datagram::in_frame(&replies[0]).unwrap().payload, stock);

        // With this length, only the first byte tells the two flows apart.
        let body = vec![0; stock.len() - HEADER_LEN];
        let len = (LAYOUT.payload + body.len()) as u64 / 2;
        let halves = Operation::allreduce(ValueType::F16, Op::Sum, len);
        for (rank, verdict) in [(0, Verdict::Added), (1, Verdict::Completed)] {
            assert_eq!(send(rig, asking(halves, data(rank, round.into())), &body).0, verdict);
        }
    }
}

#[test]
fn a_known_flow_does_not_carry_a_key_into_the_next_job() {
    let rig = &mut rig();
    complete(rig, 0);
    let next = JobSpec::native(1, job_key(JOB, 2), LAYOUT);
    rig.add_named_job(JOB, &next, &[MemberSpec::udp(ip(0))]);
    let fresh = Header { key: job_key(JOB, 2), ..data(0, 0) };
    assert_eq!(send(rig, fresh, &pair(1)).0, Verdict::Completed);
    assert_eq!(send(rig, data(0, 1), &pair(1)), (Verdict::UnknownJob, vec![]));
    rig.apply(&Change::Job(JOB, None));
    assert_eq!(send(rig, fresh, &pair(1)), (Verdict::UnknownJob, vec![]));
}
