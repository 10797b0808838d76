//! Near misses of a real packet, each with other values, sent while a slot waits for that packet.

use swml_tests::{
    Station,
    frames::{self, SWITCHML_PORT, Write},
};

use crate::{
    rig::{Backend, Rig},
    traffic::{Message, RoceJob, Round, Shape, UdpJob},
};

test_on!(all: bad_datagrams_change_no_sum);
test_on!(raw: bad_frames_change_no_sum, bad_roce_packets_change_no_sum);

const ROUND: Round = Round { slot: 0, set: 0, job_number: 0, tsi: 0 };
/// The same slot and set with different values.
const DECOY: Round = Round { tsi: 1, ..ROUND };

fn changed(bytes: &[u8], at: usize, value: u8) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    assert_ne!(std::mem::replace(&mut bytes[at], value), value);
    bytes
}

fn bad_datagrams_change_no_sum(backend: Backend) {
    let rig = Rig::new(backend, "");
    let job = UdpJob::start(&rig, 2, 256);
    let decoy = job.request_payload(1, DECOY);
    let send = |from, port, payload: &[u8]| {
        rig.send(&frames::udp(from, rig.switch, (4000, port), payload));
    };
    job.complete_despite(&rig, ROUND, || {
        let worker = rig.worker(1);
        for len in [0, 1, 9, 10, 138, 262, 265] {
            send(worker, SWITCHML_PORT, &decoy[..len]);
        }
        for code in [0, 2, 3, 5, 6, 7] {
            send(worker, SWITCHML_PORT, &changed(&decoy, 0, 0x10 | code));
        }
        for bytes in [128, 512, 1024] {
            rig.send(&UdpJob { bytes, ..job.clone() }.request(1, DECOY));
        }
        send(worker, SWITCHML_PORT - 1, &decoy);
        send(worker, SWITCHML_PORT + 16, &decoy);
        send(rig.worker(2), SWITCHML_PORT, &decoy);
    });
    rig.expect_silence();
}

fn bad_frames_change_no_sum(backend: Backend) {
    let rig = Rig::new(backend, "");
    let job = UdpJob::start(&rig, 2, 256);
    let decoy = job.request(1, DECOY);
    let mut random = fastrand::Rng::with_seed(1);
    job.complete_despite(&rig, ROUND, || {
        (14..decoy.len()).for_each(|len| rig.send(&decoy[..len]));
        let other_mac = (5, 0x77);
        let (not_ip, options, fragment, later_fragment) =
            ((12, 0x86), (14, 0x46), (20, 0x20), (21, 1));
        let (too_long, too_short, tcp, other_ip) = ((16, 9), (16, 0), (23, 6), (33, 200));
        for (at, value) in [other_mac, not_ip, options, fragment, later_fragment] {
            rig.send(&changed(&decoy, at, value));
        }
        for (at, value) in [too_long, too_short, tcp, other_ip] {
            rig.send(&changed(&decoy, at, value));
        }
        // Each of these starts like a good frame, and turns to noise before the source address.
        for _ in 0..500 {
            let mut frame = decoy[..random.usize(12..=26)].to_vec();
            frame.resize_with(random.usize(60..1500), || random.u8(..));
            rig.send(&frame);
        }
    });
    rig.expect_silence();
}

fn bad_roce_packets_change_no_sum(backend: Backend) {
    let rig = Rig::new(backend, "");
    let mut job = RoceJob::start(&rig, 2, Shape { packets: 1, ..Shape::default() });
    let message = Message { queue: 0, turn: 0 };
    rig.send_all(&job.request(0, message));

    let decoy = job.writes(1, Message { turn: 2, ..message }).remove(0);
    let (address, _, length) = decoy.reth.unwrap();
    let like = || decoy.clone();
    let mut junk = vec![
        Write { values: vec![1; 32], ..like() },
        Write { values: vec![1; 128], ..like() },
        Write { values: vec![], ..like() },
        Write { opcode: Write::MIDDLE, reth: None, immediate: None, ..like() },
        Write { opcode: Write::LAST_IMMEDIATE, reth: None, ..like() },
    ];
    // These QPNs are not the switch's, rank 0's, of no rank, of no queue, and of a queue that does
    // not own the slot.
    let qpns = [0x11, 0x80_0000, 0x82_0000, 0x81_0002, 0x81_0001];
    junk.extend(qpns.map(|qpn| Write { qpn, ..like() }));
    let slots = [1, 2, 16384, 65536, 1 << 30];
    junk.extend(slots.map(|slot| Write { reth: Some((address, slot << 1, length)), ..like() }));
    let opcodes =
        (0..=255).filter(|opcode| !(Write::FIRST..=Write::ONLY_IMMEDIATE).contains(opcode));
    junk.extend(opcodes.map(|opcode| Write { opcode, ..like() }));
    junk.iter().for_each(|write| rig.send(&job.frame(1, write)));

    let bytes = decoy.to_bytes();
    let send = |from: Station, bytes: &[u8]| rig.send(&frames::roce(from, rig.switch, 1, bytes));
    (12..40).for_each(|len| send(rig.worker(1), &bytes[..len]));
    send(rig.worker(2), &bytes);
    send(rig.worker(1), &changed(&bytes, 3, 1));

    rig.exchange(&job.request(1, message), &job.replies(message));
    job.complete(&rig, Message { queue: 1, turn: 0 });
    rig.expect_silence();
}
