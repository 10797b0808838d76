//! The pipeline against a plain model of the slot rules, under loss and retransmission.

use std::collections::BTreeSet;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use swml_switch::JobSpec;
use swml_wire::switchml::Header;

use crate::rig::{Rig, SIZE, UdpPacket, bytes};

const SLOTS: [u16; 4] = [0, 1, 2, 16383];

#[derive(Clone, Default)]
struct Set {
    seen: BTreeSet<u8>,
    missing: u8,
    values: Vec<i32>,
    exponents: [i8; 2],
}

/// "Slots" in `docs/tofino/protocol.md`, step by step. Returns who is sent the set.
fn model(slot: &mut [Set; 2], workers: u8, rank: u8, header: &Header, values: &[i32]) -> Vec<u8> {
    let b = usize::from(header.set);
    let before = slot[b].seen.clone();
    slot[b].seen.insert(rank);
    slot[1 - b].seen.remove(&rank);
    let set = &mut slot[b];
    if before.contains(&rank) {
        return if set.missing == 0 { vec![rank] } else { vec![] };
    }
    if before.is_empty() {
        (set.values, set.exponents, set.missing) = (values.into(), header.exponents, workers);
    } else {
        set.values.iter_mut().zip(values).for_each(|(sum, value)| *sum = sum.wrapping_add(*value));
        set.exponents = [0, 1].map(|e| set.exponents[e].max(header.exponents[e]));
    }
    set.missing -= 1;
    if set.missing == 0 { (0..workers).collect() } else { vec![] }
}

/// What a rank sends in a round of a slot, the same each time.
fn contribution(seed: u64, rank: u8, slot: u16, round: u32) -> (Header, Vec<i32>) {
    let mut random = fastrand::Rng::with_seed(
        seed ^ u64::from(rank) << 48 ^ u64::from(slot) << 32 ^ u64::from(round),
    );
    let header = Header {
        size_code: SIZE.code(),
        job_number: (round / 3) as u8,
        tsi: round % 3,
        slot,
        set: round as u8 % 2,
        exponents: [random.i8(..), random.i8(..)],
    };
    (header, (0..SIZE.elements()).map(|_| random.i32(..)).collect())
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn replies_are_those_of_the_model(
        seed: u64,
        workers in prop_oneof![9 => 1..=6_u8, 1 => 63..=128_u8],
        cores in 1..=3_usize,
        reply_loss in 0.0..0.5,
        reorder_safe: bool,
        filters_late: bool,
    ) {
        let mut spec = JobSpec::udp(workers, Some(SIZE), reorder_safe);
        spec.filters_late = filters_late && !reorder_safe;
        let mut rig = Rig::udp(cores, &spec);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut slots = SLOTS.map(|_| <[Set; 2]>::default());
        let mut rounds = SLOTS.map(|_| vec![0; workers.into()]);
        let port = |rank: u8, at: usize| 4000 + 8 * u16::from(rank) + at as u16;

        // A rank that is not picked has lost its request, and one that is picked again repeats it.
        while rounds.iter().flatten().any(|&round| round < 3) {
            let (at, rank) = (random.usize(..SLOTS.len()), random.u8(..workers));
            let (header, values) = contribution(seed, rank, SLOTS[at], rounds[at][usize::from(rank)]);
            let recipients = model(&mut slots[at], workers, rank, &header, &values);
            let set = &slots[at][usize::from(header.set)];
            let reply = |&rank: &u8| UdpPacket {
                rank,
                port: port(rank, at),
                header: Header { exponents: set.exponents, ..header },
                values: bytes(&set.values),
            };
            let request = UdpPacket { rank, port: port(rank, at), header, values: bytes(&values) };
            prop_assert_eq!(rig.send_udp(&request).1, recipients.iter().map(reply).collect::<Vec<_>>());
            for rank in recipients {
                rounds[at][usize::from(rank)] += u32::from(random.f64() >= reply_loss);
            }
        }
    }
}
