//! How frames are grouped into bursts must never change what becomes of them.

use swml_switch::{
    Change, JobSpec, Layout, MemberSpec, Output, Pipeline, PortId, Settings, Steering, Verdict,
};
use swml_wire::{
    Burst, Datagram, Transport, UdpPorts,
    native::{self, Block, Op, Operation, ValueType},
    switchml,
};

use crate::{
    native::{JOB, key},
    outbox::Outbox,
    rig::{SIZE, SWITCH_IP, SWITCH_MAC, ip, template},
};

const RANKS: u8 = 3;
const SLOTS: u16 = 160;
const PAYLOAD: usize = 4 * SIZE.elements();

#[derive(Default)]
struct Frames {
    replies: Outbox,
    handed_off: Vec<Vec<u8>>,
}

impl Output for Frames {
    fn transmit(&mut self, port: PortId, len: usize, write: impl FnOnce(&mut [u8])) {
        self.replies.transmit(port, len, write);
    }

    fn hand_off(&mut self, _: usize, _: PortId, burst: &Burst<'_>, count: usize) {
        match *burst {
            Burst::Frames(frames) => {
                self.handed_off.extend(frames[..count].iter().map(|frame| frame.to_vec()))
            }
            Burst::Merged { ref bytes, headers_len, payload_len } => {
                let (headers, payloads) = bytes.split_at(headers_len);
                let payloads = payloads.chunks(payload_len).take(count);
                self.handed_off.extend(payloads.map(|payload| [headers, payload].concat()));
            }
        }
    }

    fn to_connection_manager(&mut self, _: PortId, _: &[u8]) -> bool {
        unreachable!()
    }
}

fn pipeline(steering: Steering) -> Pipeline {
    let members: Vec<_> = (0..RANKS).map(|rank| MemberSpec::udp(ip(rank))).collect();
    let settings = Settings { steering, ..Settings::new(SWITCH_MAC, SWITCH_IP) };
    let stock = JobSpec::udp(RANKS, Some(SIZE), false);
    let mut pipeline = Pipeline::with_job(settings, &stock, &members).unwrap();
    let named = JobSpec::native(RANKS, key(JOB), Layout { payload: PAYLOAD, slots: SLOTS.into() });
    let ranks = (0..).zip(members).map(|(rank, member)| Change::Member(JOB, rank, Some(member)));
    for change in std::iter::once(Change::Job(JOB, Some(named))).chain(ranks) {
        pipeline.apply(&mut change.prepare(steering).unwrap());
    }
    pipeline
}

/// A rank's frame, with values that depend on the slot and the round.
fn frame(is_native: bool, rank: u8, slot: u16, round: u32) -> Vec<u8> {
    let mut values = [0; PAYLOAD];
    fastrand::Rng::with_seed(u64::from(slot) << 32 | u64::from(round)).fill(&mut values);
    let index = round * u32::from(SLOTS) + u32::from(slot);
    let datagram = if is_native {
        let operation = Operation::allreduce(ValueType::I32, Op::Sum, 1 << 30);
        let (block, round) = (Block { call: 0, index, operation }, round.into());
        native::Header { rank, key: key(JOB), slot, round, block, ..<_>::default() }.wrap(&values)
    } else {
        let header = switchml::Header { slot, tsi: index, set: round as u8 % 2, ..<_>::default() };
        [&header.to_bytes()[..], &values].concat()
    };
    template(rank, Transport::Udp).wrap(UdpPorts { source: 4000, destination: 0xbee0 }, &datagram)
}

/// Frames of one flow, mostly for rising slots of one round. Some repeat, and some are damaged.
fn train(random: &mut fastrand::Rng, round: u32) -> Vec<Vec<u8>> {
    let (is_native, rank, first) = (random.bool(), random.u8(..RANKS), random.u16(..SLOTS));
    let frames = (first..first + random.u16(1..100)).map(|slot| {
        let slot = slot % SLOTS - u16::from(slot % SLOTS > 0 && random.u8(..40) == 0);
        let round = round.saturating_sub((random.u8(..40) == 0).into());
        let mut frame = frame(is_native, rank, slot, round);
        if is_native && random.u8(..40) == 0 {
            *frame.last_mut().unwrap() ^= 1;
        }
        frame
    });
    frames.collect()
}

fn assert_bursts_change_nothing(steering: Steering, are_merged: bool) {
    let random = &mut fastrand::Rng::with_seed(7);
    let (mut whole, mut singly) = (pipeline(steering), pipeline(steering));
    for step in 0..1500 {
        let trains = if are_merged { 1 } else { 2 };
        let frames: Vec<_> = (0..trains).flat_map(|_| train(random, step / 300)).collect();
        let (mut got, mut expected) = (Frames::default(), Frames::default());
        for frame in &frames {
            singly.process(0, frame, &mut expected);
        }
        if are_merged {
            let payload_len = Datagram::in_frame(&frames[0]).unwrap().payload.len();
            let headers_len = frames[0].len() - payload_len;
            let mut bytes = frames[0][..headers_len].to_vec();
            bytes.extend(frames.iter().flat_map(|frame| &frame[headers_len..]));
            let burst = Burst::Merged { bytes: &mut bytes, headers_len, payload_len };
            whole.process_burst(0, burst, &mut got);
        } else {
            let frames: Vec<_> = frames.iter().map(Vec::as_slice).collect();
            whole.process_burst(0, Burst::Frames(&frames), &mut got);
        }
        assert_eq!(whole.verdicts, singly.verdicts, "in step {step}");
        assert!(got.replies.sent == expected.replies.sent, "other replies in step {step}");
        assert!(got.handed_off == expected.handed_off, "other hand-offs in step {step}");
    }
    for verdict in [Verdict::Added, Verdict::Completed, Verdict::Repeated, Verdict::Resent] {
        assert!(whole.verdicts[verdict] > 500, "{:?}", whole.verdicts);
    }
}

const FIRST_OF_TWO: Steering = Steering { core: 0, cores: 2, stripe: 16 };

#[test]
fn a_burst_of_frames_fares_as_they_do_singly() {
    assert_bursts_change_nothing(Steering::ONE_CORE, false);
    assert_bursts_change_nothing(FIRST_OF_TWO, false);
}

#[test]
fn merged_frames_fare_as_they_do_singly() {
    assert_bursts_change_nothing(Steering::ONE_CORE, true);
    assert_bursts_change_nothing(FIRST_OF_TWO, true);
}
