//! Job numbers and tsis.

use std::collections::VecDeque;

use fastrand::Rng;
use swml_switch::{JobSpec, MemberSpec, Verdict, Verdict::*};
use swml_wire::{Datagram, switchml::Header};

use super::{Exchange, Job, RANKS, noise};
use crate::{
    rig::{Rig, SIZE, ip},
    udp::packet,
};

/// Turns the stock worker's count of calls and its index into a job number and a tsi. The last
/// argument is random for each packet.
type Numbering = fn(u32, u32, u32) -> (u32, u32);

const STOCK: Numbering = |call, index, _| (call, index);
const OTHERS: [Numbering; 10] = [
    |_, _, _| (0, 0),
    |_, index, _| (7, index),
    |_, index, _| (0, index.swap_bytes()),
    |call, index, _| (call, index.swap_bytes()),
    |call, index, _| (call % 7, index),
    |call, index, _| (255 - call % 256, index),
    |call, index, _| (noise(call), index),
    |_, index, random| (random, index),
    |call, _, random| (call, random),
    |_, _, random| (random >> 8, random),
];

fn job(workers: u8) -> Job {
    let members: Vec<_> = (0..workers).map(|rank| MemberSpec::udp(ip(rank))).collect();
    Job::new(JobSpec::udp(workers, Some(SIZE), false), &members)
}

/// The packets of a call, as its index and its header, for each slot in the order of their first.
type Call = Vec<VecDeque<(u32, Header)>>;

/// Calls with their counts, on the slots that the stock worker's threads would choose.
fn plan(random: &mut Rng, calls: usize) -> Vec<(u32, Call)> {
    let (window, threads, is_float) = (random.u32(1..=4), random.usize(1..=3), random.bool());
    // With whole turns of both sets, each call begins where the first did.
    let unit = if random.bool() { 2 * window } else { 1 };
    let (mut count, mut shifts) = (random.u32(..3), vec![0; threads]);
    let mut next = |number| {
        let (mut slots, longest) = (Call::new(), if number % 16 == 0 { 12 } else { 3 });
        let blocks = unit * random.u32(1..=longest);
        for (thread, shift) in (0..).zip(&mut shifts) {
            // Later threads get less of a call, and nothing of a tiny one.
            let blocks = blocks - u32::from(thread > 0 && unit == 1);
            let packets = blocks + if is_float { blocks.min(window) } else { 0 };
            let header = |index| {
                let (turn, slot) = ((*shift + index) / window, (*shift + index) % window);
                let (slot, set) = ((2 * window * thread + slot) as u16, turn as u8 % 2);
                (index, Header { slot, set, ..Header::default() })
            };
            let of_slot = |first| (first..packets).step_by(window as usize).map(header).collect();
            slots.extend((0..window.min(packets)).map(of_slot));
            *shift += packets;
        }
        count += 1 + if random.u8(..8) == 0 { random.u32(..5) } else { 0 };
        (count, slots)
    };
    (0..calls).map(&mut next).collect()
}

/// What ranks with these numberings send to a Tofino, if some replies are lost.
fn trace(seed: u64, calls: usize, numberings: [Numbering; RANKS as usize]) -> Vec<Exchange> {
    let mut random = Rng::with_seed(seed);
    let mut tofino = Rig::udp(1, &JobSpec::udp(RANKS, Some(SIZE), false));
    let mut ranks = [(); RANKS as usize].map({
        let plan = VecDeque::from(plan(&mut random, calls));
        move |()| (plan.clone(), 0)
    });
    let mut trace = Vec::new();
    while ranks.iter().any(|(calls, _)| !calls.is_empty()) {
        let rank = random.u8(..RANKS);
        let (calls, opened) = &mut ranks[usize::from(rank)];
        let Some((count, slots)) = calls.front() else { continue };
        // A call begins with its first window, in order.
        let at = if *opened < slots.len() { *opened } else { random.usize(..slots.len()) };
        *opened += 1;
        let Some(&(index, header)) = slots[at].front() else { continue };
        let value = noise((seed, rank, count, index, header.slot));
        let (job_number, tsi) = numberings[usize::from(rank)](*count, index, value);
        let header = Header { job_number: job_number as u8, tsi, ..header };
        let frame = packet(rank, header, value.cast_signed()).to_frame();
        let outcome = tofino.send(&frame);
        for reply in outcome.1.iter().filter(|_| random.u8(..5) > 0) {
            let rank = Datagram::in_frame(reply).unwrap().destination.octets()[3];
            let (calls, opened) = &mut ranks[usize::from(rank)];
            calls[0].1[at].pop_front();
            if calls[0].1.iter().all(VecDeque::is_empty) {
                calls.pop_front();
                *opened = 0;
            }
        }
        let supersedes = matches!(outcome.0, Added | Completed);
        trace.push(Exchange { rank, channel: header.slot.into(), supersedes, frame, outcome });
    }
    trace
}

#[test]
fn a_stock_workers_late_copies_change_nothing_from_its_first_call_on() {
    for seed in 0..100 {
        let mut job = job(RANKS);
        let (calls, reach) = if seed < 8 { (300, 400) } else { (6, 1 << (7 + seed % 3)) };
        job.replay(&trace(seed, calls, [STOCK; _]), &[0, 1, 2], reach, seed);
        assert_eq!(job.safe_ranks(), [0, 1, 2]);
    }
}

#[test]
fn other_numberings_get_the_tofinos_replies() {
    for (seed, numbering) in (0..200).zip(OTHERS.into_iter().cycle()) {
        let mut job = job(RANKS);
        job.replay(&trace(seed, 20, [numbering; _]), &[], 0, seed);
        assert_eq!(job.safe_ranks(), [], "seed {seed}");
    }
}

#[test]
fn stock_ranks_stay_safe_beside_one_that_numbers_in_another_way() {
    for (seed, other) in (0..50).zip(OTHERS.into_iter().cycle()) {
        let mut job = job(RANKS);
        job.replay(&trace(seed, 20, [STOCK, other, STOCK]), &[0, 2], 200, seed);
        assert_eq!(job.safe_ranks(), [0, 2], "seed {seed}");
    }
}

/// The one packet of a call, with the same values in all.
fn only_packet(rank: u8, call: u32, turn: u32) -> Vec<u8> {
    let header = Header { job_number: call as u8, set: turn as u8 % 2, ..Header::default() };
    packet(rank, header, 1).to_frame()
}

impl Job {
    fn send(&mut self, rank: u8, call: u32, turn: u32) -> Verdict {
        self.rig.send(&only_packet(rank, call, turn)).0
    }

    #[track_caller]
    fn complete(&mut self, call: u32, turn: u32) {
        assert_eq!([0, 1].map(|rank| self.send(rank, call, turn)), [Added, Completed], "{call}");
    }
}

#[test]
fn a_copy_is_dropped_until_it_is_240_calls_late() {
    let mut job = job(2);
    for newest in 0..=600 {
        job.complete(newest, newest);
        for old in newest.saturating_sub(239)..newest {
            assert_eq!(job.send(0, old, old), LateDuplicate, "{old} after {newest}");
        }
    }
    assert_eq!(job.send(0, 600 - 241, 1), Added);
}

#[test]
fn any_number_of_empty_calls_passes_and_up_to_126_keep_a_rank_safe() {
    for empty in [16, 31, 63, 126, 127, 199, 255] {
        let mut job = job(2);
        let call = |turn| turn * (empty + 1);
        for turn in 0..40 {
            job.complete(call(turn), turn);
            if turn > 0 && empty < 127 {
                assert_eq!(job.send(0, call(turn - 1), turn - 1), LateDuplicate);
            }
        }
        assert_eq!(job.safe_ranks().is_empty(), empty >= 127, "{empty}");
    }
}

#[test]
fn a_packet_that_overtakes_a_round_does_not_get_the_last_calls_sums() {
    let mut job = job(2);
    job.complete(0, 0);
    let second = Header { job_number: 1, tsi: 1, ..Header::default() };
    assert_eq!(job.rig.send_udp(&packet(0, second, 2)).0, LateDuplicate);
}

#[test]
fn a_rank_whose_calls_overlap_is_served() {
    let mut job = job(1);
    for (job_number, slot, tsi) in [(0, 0, 0), (0, 0, 1), (1, 1, 0), (0, 0, 2), (1, 1, 1)] {
        let header = Header { job_number, slot, tsi, set: tsi as u8 % 2, ..Header::default() };
        assert_eq!(job.rig.send_udp(&packet(0, header, 1)).0, Completed);
    }
}

#[test]
fn a_rank_that_starts_again_with_the_same_bytes_is_served_after_a_second_of_asking() {
    let mut job = job(2);
    job.complete(0, 0);
    assert_eq!(job.send(0, 1, 1), Added);
    assert_eq!(job.insist(&only_packet(0, 0, 0), 0, 5000), None, "it has no result yet");
    assert_eq!(job.send(1, 1, 1), Completed);
    assert_eq!(job.insist(&only_packet(0, 0, 0), 5000, 5000), Some(1000));
    assert_eq!(job.safe_ranks(), [1]);
}

#[test]
fn copies_that_keep_coming_do_not_convince_while_their_rank_goes_on() {
    let mut job = job(2);
    job.complete(0, 0);
    for call in 1..20 {
        job.complete(call, call);
        assert_eq!(job.insist(&only_packet(0, 0, 0), 1000 * u64::from(call), 900), None);
    }
}

#[test]
fn slots_beyond_the_tofinos_are_judged_by_their_numbers_alone() {
    let mut job = job(128);
    let frame = |tsi: u32| {
        packet(0, Header { tsi, slot: 16383, set: tsi as u8 % 2, ..Header::default() }, 1)
    };
    let verdicts = [0, 1, 0].map(|tsi| job.rig.send_udp(&frame(tsi)).0);
    assert_eq!(verdicts, [Added, Added, LateDuplicate]);
}
