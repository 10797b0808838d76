//! One body that leaves behind several heads.
//!
//! Only zero-copy makes bodies worth their while on AF_XDP, and veth lacks it. But a jumbo link
//! takes the same descriptors in copy mode.

use std::iter;

use swml_io::{Backend, Lane, Port, Transmitter, TxProgress};
use swml_tests::{require_root, skip, wait_until};
use swml_wire::{Datagram, UdpPorts};

use crate::cable::*;

pub const HEAD_LEN: usize = 42;

/// The frame that takes body `number`, of `len` bytes, to `recipient`.
pub fn whole(number: usize, len: usize, recipient: usize) -> Vec<u8> {
    let ports = UdpPorts { destination: 4000 + recipient as u16, ..PORTS.swapped() };
    frame(&TO_WORKER, ports, noise(number, len))
}

/// Queues the head of that frame, if there is room.
pub fn queue_head(
    transmitter: &mut dyn Transmitter,
    number: usize,
    len: usize,
    recipient: usize,
) -> Option<()> {
    let head = transmitter.reserve_head(HEAD_LEN)?;
    head[..HEAD_LEN].copy_from_slice(&whole(number, len, recipient)[..HEAD_LEN]);
    Some(())
}

/// Sends body `number` to the first `recipients`.
pub fn send(lane: &mut Lane, number: usize, len: usize, recipients: usize) {
    let transmitter = &mut *lane.transmitter;
    transmitter.reserve_body(len).unwrap().copy_from_slice(noise(number, len));
    (0..recipients).for_each(|it| queue_head(transmitter, number, len, it).unwrap());
    wait_until("the frames to leave", || !transmitter.flush());
}

/// Mixes bodies, heads, whole frames and flushes, until every buffer has been used many times.
pub fn arrive_whole_and_in_order(
    port: &mut Port,
    mut receive: impl FnMut(&mut Port, usize) -> Vec<Vec<u8>>,
) {
    const LENS: [usize; 8] = [18, 266, 1034, 4096, 4097, 8192, 8193, 8972];
    let (mut rng, mut body, mut total) = (fastrand::Rng::with_seed(1), None, 0);
    for round in 0..150 {
        let (transmitter, mut sent) = (&mut *port.lanes[0].transmitter, Vec::new());
        for number in (round * 300..).take(rng.usize(1..300)) {
            let len = rng.choice(LENS).unwrap();
            match (rng.usize(..50), body) {
                (0..15, _) | (_, None) => {
                    transmitter.reserve_body(len).unwrap().copy_from_slice(noise(number, len));
                    body = Some((number, len));
                }
                (15..20, _) => {
                    let frame = whole(number, len, 0);
                    transmitter.reserve(frame.len()).unwrap().copy_from_slice(&frame);
                    sent.push(frame);
                }
                (20, _) => drop(transmitter.flush()),
                (recipient, Some((number, len))) => {
                    queue_head(transmitter, number, len, recipient).unwrap();
                    sent.push(whole(number, len, recipient));
                }
            }
        }
        wait_until("the frames to leave", || !transmitter.flush());
        assert!(receive(port, sent.len()) == sent, "in round {round}");
        total += sent.len() as u64;
    }
    wait_for_progress(&mut *port.lanes[0].transmitter, total);
    assert_eq!(port.device.status().tx_errors, 0);
}

#[track_caller]
fn wait_for_progress(transmitter: &mut dyn Transmitter, sent: u64) {
    wait_until("every frame to count as sent", || {
        transmitter.flush();
        transmitter.progress() == Some(TxProgress { sent, held: 0 })
    });
}

/// Skips on a kernel that has no frames of several descriptors.
fn open_jumbo_af_xdp() -> Option<(Cable, Port)> {
    let cable = Cable::new(9000, 1);
    let port = open(Backend::AfXdp, 1);
    if port.info.mtu < 9000 {
        skip("Linux 6.6");
        return None;
    }
    Some((cable, port))
}

#[test]
fn they_arrive_whole_and_in_order_on_af_xdp() {
    require_root!();
    let Some((cable, mut port)) = open_jumbo_af_xdp() else { return };
    assert_eq!(port.lanes[0].transmitter.shortest_body(), None);
    arrive_whole_and_in_order(&mut port, |_, count| (0..count).map(|_| cable.receive()).collect());
}

#[test]
fn the_ring_holds_a_jumbo_body_behind_every_other_buffer_on_af_xdp() {
    require_root!();
    let Some((cable, mut port)) = open_jumbo_af_xdp() else { return };
    let transmitter = &mut *port.lanes[0].transmitter;
    for number in 1..=2 {
        transmitter.reserve_body(8972).unwrap().copy_from_slice(noise(number, 8972));
        let heads = (0..).map_while(|at| queue_head(transmitter, number, 8972, at)).count();
        assert_eq!(heads, 2047);
        wait_for_progress(transmitter, (number * heads) as u64);
        assert!((0..heads).all(|at| cable.receive() == whole(number, 8972, at)));
    }
}

#[test]
fn a_body_outlasts_the_heads_that_a_down_link_loses_on_af_xdp() {
    require_root!();
    let Some((cable, mut port)) = open_jumbo_af_xdp() else { return };
    cable.host.sh("ip link set switch0 down");
    send(&mut port.lanes[0], 0, 5000, 3);
    let transmitter = &mut *port.lanes[0].transmitter;
    assert_eq!(transmitter.progress(), Some(TxProgress { sent: 0, held: 0 }));
    assert_eq!(port.device.status().tx_errors, 3);

    cable.host.sh("ip link set switch0 up");
    cable.host.wait_until_up("switch0");
    queue_head(transmitter, 0, 5000, 7).unwrap();
    wait_for_progress(transmitter, 1);
    let first = iter::repeat_with(|| cable.receive()).find(|it| Datagram::in_frame(it).is_ok());
    assert!(first.unwrap() == whole(0, 5000, 7));
}
