//! PSNs.

use fastrand::Rng;
use swml_switch::{JobSpec, MemberSpec, QueuePairSpec, Verdict::*};
use swml_wire::{
    Datagram,
    roce::{self, Bth, Reth, SwitchQpn, Write},
};

use super::{Exchange, Job, RANKS, noise};
use crate::{
    rig::{Rig, SIZE, ip},
    roce::frame,
};

const QUEUES: u16 = 2;
const ROUNDS: u32 = 24;

/// Gives a message's first PSN, from how many packets its queue pair has sent in all, and in this
/// call of four rounds.
type Numbering = fn(u32, u32) -> u32;

const NIC: Numbering = |sent, _| 0xff_ffe0 + sent;
const OTHERS: [Numbering; 5] =
    [|_, _| 0, |_, _| 77, |sent, _| noise(sent), |sent, _| 5000 - sent, |_, in_call| in_call];

fn spec(packets: u32) -> (JobSpec, Vec<MemberSpec>) {
    let queue_pairs = vec![Some(QueuePairSpec { qpn: 7, psn: 0 }); QUEUES.into()];
    let member =
        |rank| MemberSpec { queue_pairs: queue_pairs.clone(), ..MemberSpec::udp(ip(rank)) };
    let spec = JobSpec::roce(RANKS, SIZE, packets as usize, QUEUES.into(), false);
    (spec, (0..RANKS).map(member).collect())
}

fn job(packets: u32) -> Job {
    let (spec, members) = spec(packets);
    Job::new(spec, &members)
}

/// The packets of a message. Its values depend on all of its round, and its set on the last bit.
fn message(qpn: SwitchQpn, packets: u32, round: u32, psn: u32) -> Vec<Vec<u8>> {
    let rkey = Reth::pool_key(qpn.queue * packets as u16, round as u8 % 2);
    let packet = |place| {
        let reth = (place == 0).then_some(Reth { rkey, ..Reth::default() });
        let write = Write { reth, is_last: place + 1 == packets, immediate: None };
        let value = noise((qpn, round, place)).cast_signed();
        frame(qpn, psn.wrapping_add(place) & roce::MASK_24, &write, value)
    };
    (0..packets).map(packet).collect()
}

/// What reaches a Tofino from ranks with these numberings, over a lossy link.
fn trace(seed: u64, packets: u32, numberings: [Numbering; RANKS as usize]) -> Vec<Exchange> {
    let (mut random, mut trace) = (Rng::with_seed(seed), Vec::new());
    let (spec, members) = spec(packets);
    let mut tofino = Rig::new(1, &spec, &members);
    let mut sent = [[(0, 0); QUEUES as usize]; RANKS as usize];
    for (round, queue) in (0..ROUNDS).flat_map(|round| (0..QUEUES).map(move |it| (round, it))) {
        let (channel, mut has_result) = (usize::from(queue), [false; RANKS as usize]);
        if round % 4 == 0 {
            sent.iter_mut().for_each(|of_rank| of_rank[channel].1 = 0);
        }
        while has_result.contains(&false) {
            let rank = random.u8(..RANKS);
            let (in_all, in_call) = &mut sent[usize::from(rank)][channel];
            let psn = numberings[usize::from(rank)](*in_all, *in_call);
            let is_lossy = *in_call > 0 && round > 1;
            // The first message, sent again with its own PSNs or those just before, is a copy.
            let back = numberings[usize::from(rank)](0, 0).wrapping_sub(psn);
            if round == 0 && *in_all > 0 && back < 1 << 16 {
                continue;
            }
            (*in_all, *in_call) = (*in_all + packets, *in_call + packets);
            for frame in message(SwitchQpn { rank, queue }, packets, round, psn) {
                if is_lossy && random.u8(..10) == 0 {
                    continue;
                }
                let outcome = tofino.send(&frame);
                for reply in outcome.1.iter().map(|frame| Datagram::in_frame(frame).unwrap()) {
                    let (bth, body) = Bth::parse(reply.payload).unwrap();
                    has_result[usize::from(reply.destination.octets()[3])] |=
                        Write::parse(bth.opcode, body).unwrap().0.is_last;
                }
                trace.push(Exchange { rank, channel, supersedes: true, frame, outcome });
            }
        }
    }
    trace
}

#[test]
fn a_nics_late_copies_change_nothing_from_its_first_message_on() {
    for seed in 0..60 {
        let (packets, reach) = (1 << (seed % 3), 8 << (seed % 7));
        let mut job = job(packets);
        job.replay(&trace(seed, packets, [NIC; _]), &[0, 1, 2], reach, seed);
        assert_eq!(job.safe_ranks(), [0, 1, 2]);
    }
}

#[test]
fn other_psns_get_the_tofinos_replies_and_leave_a_nic_beside_them_safe() {
    for (seed, other) in (0..60).zip(OTHERS.into_iter().cycle()) {
        let packets = 1 << (seed % 3);
        let mut job = job(packets);
        job.replay(&trace(seed, packets, [other, NIC, other]), &[1], 100, seed);
        assert_eq!(job.safe_ranks(), [1], "seed {seed}");
    }
}

const FIRST: SwitchQpn = SwitchQpn { rank: 0, queue: 0 };

#[test]
fn a_first_try_that_its_retransmission_has_overtaken_is_dropped() {
    let mut job = job(1);
    let verdicts = [(0, 11), (1, 13), (0, 10), (0, 12)]
        .map(|(round, psn)| job.rig.send(&message(FIRST, 1, round, psn)[0]).0);
    assert_eq!(verdicts, [Added, Added, LateDuplicate, LateDuplicate]);
}

#[test]
fn a_copy_is_still_dropped_where_the_psns_have_come_round() {
    let mut job = job(1);
    let frame = |round| message(FIRST, 1, round, round << 15).remove(0);
    for round in 1..1100 {
        assert!(!job.rig.send(&frame(round)).0.is_drop());
        assert!(round == 1 || job.rig.send(&frame(round - 1)).0 == LateDuplicate, "{round}");
    }
}

#[test]
fn a_sender_that_retransmits_with_the_same_psn_is_served_after_a_second_of_asking() {
    let mut job = job(1);
    let frame = &message(FIRST, 1, 0, 5)[0];
    assert_eq!(job.rig.send(frame).0, Added);
    assert_eq!(job.insist(frame, 0, 5000), Some(1000));
    assert_eq!(job.safe_ranks(), [1, 2]);
}
