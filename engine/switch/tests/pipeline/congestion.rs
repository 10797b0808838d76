//! Which packets that are marked CE get a CNP.

use swml_switch::Verdict;
use swml_wire::{
    Datagram,
    roce::{Bth, opcode},
};

use crate::{
    rig::Rig,
    roce::{PACKETS, packet, rig},
};

/// The verdict for a packet that comes marked CE at `micros`, and how many CNPs it gets.
fn send_marked(rig: &mut Rig, micros: u64, mut frame: Vec<u8>) -> (Verdict, usize) {
    frame[15] |= 0b11;
    rig.0.iter_mut().for_each(|core| core.set_time(1000 * micros));
    let (verdict, sent) = rig.send(&frame);
    let opcode = |frame| Bth::parse(Datagram::in_frame(frame).unwrap().payload).unwrap().0.opcode;
    (verdict, sent.iter().filter(|frame| opcode(frame) == opcode::CNP).count())
}

#[test]
fn a_queue_pair_that_stays_marked_gets_a_cnp_every_50_microseconds() {
    let mut rig = rig();
    let mut cnps = |rank, micros| send_marked(&mut rig, micros, packet(rank, PACKETS, 0, false)).1;
    assert_eq!([0, 1, 49, 50, 99, 100].map(|micros| cnps(0, micros)), [1, 0, 0, 1, 0, 1]);
    assert_eq!(cnps(1, 101), 1, "each queue pair has a limit of its own");
}

#[test]
fn the_rest_of_a_broken_message_gets_a_cnp_but_a_damaged_packet_does_not() {
    let mut rig = rig();
    let mut damaged = packet(0, PACKETS, 0, false);
    damaged[100] ^= 1;
    assert_eq!(send_marked(&mut rig, 0, damaged), (Verdict::BadIcrc, 0));
    assert_eq!(send_marked(&mut rig, 0, packet(2, PACKETS, 0, false)), (Verdict::UnknownWorker, 0));
    let middle = packet(0, PACKETS, 1, false);
    assert_eq!(send_marked(&mut rig, 0, middle), (Verdict::SequenceViolation, 1));
}
