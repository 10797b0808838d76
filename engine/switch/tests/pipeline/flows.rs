//! The flow cache must never change what becomes of a frame.

use swml_switch::{Change, JobSpec, MemberSpec, Steering, Verdict};
use swml_wire::{PayloadSize, Transport, UdpPorts, switchml::Header};

use crate::{
    rig::{Rig, SIZE, bytes, ip, template},
    roce,
};

fn udp_frame(slot: u16) -> Vec<u8> {
    let header = Header { slot, ..Header::default() }.to_bytes();
    let payload = [&header[..], &bytes(&[3; SIZE.elements()])].concat();
    template(0, Transport::Udp).wrap(UdpPorts { source: 4000, destination: 0xbee0 }, &payload)
}

fn udp_rig() -> Rig {
    Rig::udp(1, &JobSpec::udp(1, Some(SIZE), false))
}

fn forget_flows(rig: &mut Rig) {
    for pipeline in &mut rig.0 {
        pipeline.apply(&mut Change::Job(1, None).prepare(Steering::ONE_CORE).unwrap());
    }
}

/// After `earlier`, `frame` with any one bit changed, or cut short, fares as if no flow were known.
fn assert_cache_changes_nothing(new_rig: fn() -> Rig, earlier: &[Vec<u8>], frame: &[u8]) {
    let flipped = (0..8 * 64).map(|bit| {
        let mut frame = frame.to_vec();
        frame[bit / 8] ^= 1 << (bit % 8);
        frame
    });
    for changed in flipped.chain((0..=frame.len()).map(|len| frame[..len].to_vec())) {
        let [warm, cold] = [false, true].map(|forgets| {
            let mut rig = new_rig();
            earlier.iter().for_each(|frame| assert!(!rig.send(frame).0.is_drop()));
            // The intact frame shows whether the changed one has left a wrong entry in the cache.
            [&changed[..], frame].map(|frame| {
                if forgets {
                    forget_flows(&mut rig);
                }
                rig.send(frame)
            })
        });
        assert_eq!(warm, cold, "{changed:02x?}");
    }
}

#[test]
fn a_known_flow_lets_no_changed_frame_through() {
    let tagged = |frame: Vec<u8>| [&frame[..12], &[0x81, 0, 0, 5], &frame[12..]].concat();
    assert_cache_changes_nothing(udp_rig, &[udp_frame(0)], &udp_frame(1));
    assert_cache_changes_nothing(udp_rig, &[tagged(udp_frame(0))], &tagged(udp_frame(1)));
    let first_of = |rank| roce::packet(rank, roce::PACKETS, 0, false);
    assert_cache_changes_nothing(roce::rig, &[first_of(0), first_of(1)], &first_of(1));
}

#[test]
fn a_flow_ends_with_its_job() {
    let mut rig = udp_rig();
    assert_eq!(rig.send(&udp_frame(0)).0, Verdict::Completed);
    let larger = JobSpec::udp(1, PayloadSize::from_bytes(256), false);
    for change in Change::whole_job(&larger, &[MemberSpec::udp(ip(0))]) {
        rig.0[0].apply(&mut change.prepare(Steering::ONE_CORE).unwrap());
    }
    assert_eq!(rig.send(&udp_frame(0)).0, Verdict::WrongSize);
}
