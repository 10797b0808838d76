//! The `udp` back end on loopback, where GSO and GRO stay in force from end to end.

use std::net::{Ipv4Addr, UdpSocket};

use nix::sys::socket::{setsockopt, sockopt};
use swml_io::{Backend, Filter, PortOptions};
use swml_tests::{TIMEOUT, require_root, wait_until};
use swml_wire::{Datagram, Flow, Route, UdpPorts};

use crate::cable::*;

const LOCAL: Ipv4Addr = Ipv4Addr::LOCALHOST;

fn on_loopback(ip: Ipv4Addr) -> PortOptions {
    let filter = Filter::SharedAddress { ip, mac: SWITCH_MAC, cm_ports: vec![] };
    PortOptions { interface: "lo".into(), filter, ..options(Backend::Udp, 1) }
}

fn worker(port: u16) -> UdpSocket {
    let socket = UdpSocket::bind((LOCAL, port)).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    setsockopt(&socket, sockopt::RcvBufForce, &(8 << 20)).unwrap();
    setsockopt(&socket, sockopt::UdpGroSegment, &true).unwrap();
    socket
}

fn next_message(socket: &UdpSocket) -> Vec<u8> {
    let mut message = vec![0; 1 << 16];
    let len = socket.recv(&mut message).unwrap();
    message[..len].to_vec()
}

fn to_worker(ip: Ipv4Addr, destination: u16, payload: &[u8]) -> Vec<u8> {
    let source_ip = if ip.is_loopback() { LOCAL } else { SWITCH_IP };
    frame(
        &Route { source_ip, destination_ip: ip, ..TO_WORKER },
        UdpPorts { source: 0xbee0, destination },
        payload,
    )
}

#[test]
fn merged_datagrams_come_apart_even_when_they_are_shorter_than_their_headers() {
    require_root!();
    enter_private_netns();
    let mut port = swml_io::open(&on_loopback(LOCAL)).unwrap();
    let worker = worker(4000);
    for segment in [5, 41, 1034, 4106] {
        let message = payload(segment, segment * 14 + 4);
        setsockopt(&worker, sockopt::UdpGsoSegment, &(segment as i32)).unwrap();
        (0..12).for_each(|_| _ = worker.send_to(&message, (LOCAL, 0xbee3)).unwrap());
        let sent = message.chunks(segment).cycle();
        for (frame, sent) in receive(&mut port, 12 * 15).iter().zip(sent) {
            let datagram = Datagram::in_frame(frame).unwrap();
            assert_eq!(
                (datagram.ports, datagram.payload),
                (UdpPorts { destination: 0xbee3, ..PORTS }, sent)
            );
        }
    }
    worker.send_to(&[], (LOCAL, 0xbee3)).unwrap();
    assert_eq!(receive(&mut port, 1)[0].len(), 46);
}

#[test]
fn a_socket_that_is_never_empty_leaves_the_others_their_turns() {
    require_root!();
    enter_private_netns();
    let (mut port, worker) = (swml_io::open(&on_loopback(LOCAL)).unwrap(), worker(4000));
    let send = |port| _ = worker.send_to(&payload(0, 64), (LOCAL, port)).unwrap();
    (0..600).for_each(|_| send(0xbee0));
    receive(&mut port, 200);
    send(0xbee1);
    let is_other = |frame: &Vec<u8>| Datagram::in_frame(frame).unwrap().ports.destination == 0xbee1;
    assert!(receive(&mut port, 200).iter().any(is_other));
}

#[test]
fn interleaved_replies_leave_as_few_messages_as_fit() {
    require_root!();
    enter_private_netns();
    let mut port = swml_io::open(&on_loopback(LOCAL)).unwrap();
    let workers = [4000, 4001].map(worker);
    let frames: Vec<_> =
        (0..40).map(|at| to_worker(LOCAL, 4000 + at as u16 % 2, &payload(at, 4106))).collect();
    transmit(&mut port.lanes[0], &frames);
    for (first, worker) in workers.iter().enumerate() {
        let payloads: Vec<_> = (first..40).step_by(2).map(|at| payload(at, 4106)).collect();
        assert!(next_message(worker) == payloads[..15].concat());
        assert!(next_message(worker) == payloads[15..].concat());
    }
}

#[test]
fn shared_payloads_and_single_frames_keep_each_workers_order() {
    require_root!();
    enter_private_netns();
    let mut port = swml_io::open(&on_loopback(LOCAL)).unwrap();
    let transmitter = &mut port.lanes[0].transmitter;
    let workers = [4000, 4001, 4002].map(worker);
    let flows = [4000, 4001, 4002].map(|destination| {
        let ports = UdpPorts { source: 0xbee0, destination };
        Flow { source: LOCAL.into(), destination: LOCAL.into(), ports, dscp: 0 }
    });
    let mut random = fastrand::Rng::with_seed(1);
    let mut expected = [const { Vec::new() }; 3];
    for at in 0..200 {
        let (values, one) = (payload(at, 1034), random.usize(..3));
        let ranks = [0..3, 0..3, 0..3, 0..2, one..one + 1][random.usize(..5)].clone();
        if ranks.len() == 1 {
            let frame = to_worker(LOCAL, 4000 + one as u16, &values);
            transmitter.reserve(frame.len()).unwrap().copy_from_slice(&frame);
        } else {
            let room = transmitter.reserve_shared(&flows[ranks.clone()], values.len());
            room.unwrap().copy_from_slice(&values);
        }
        expected[ranks].iter_mut().for_each(|bytes| bytes.extend_from_slice(&values));
    }
    assert!(!transmitter.flush());
    for (worker, expected) in workers.iter().zip(expected) {
        let mut received = Vec::new();
        while received.len() < expected.len() {
            received.extend(next_message(worker));
        }
        assert!(received == expected);
    }
}

#[test]
fn replies_in_no_pattern_each_reach_their_worker_whole_and_in_order() {
    require_root!();
    enter_private_netns();
    let mut port = swml_io::open(&on_loopback(LOCAL)).unwrap();
    let workers = [4000, 4001, 4002].map(worker);
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..40 {
        let mut expected = [const { Vec::new() }; 3];
        let frame = |at| {
            let worker = if random.u8(..4) == 0 { random.usize(..3) } else { at % 3 };
            let usual = [5, 41, 1034, 4106][round % 4];
            let payload = payload(at, if random.u8(..16) == 0 { 266 } else { usual });
            expected[worker].extend_from_slice(&payload);
            to_worker(LOCAL, 4000 + worker as u16, &payload)
        };
        transmit(&mut port.lanes[0], &(0..400).map(frame).collect::<Vec<_>>());
        for (worker, expected) in workers.iter().zip(expected) {
            let mut got = Vec::new();
            while got.len() < expected.len() {
                got.extend(next_message(worker));
            }
            assert!(got == expected, "round {round}");
        }
    }
}

#[test]
fn a_path_with_a_smaller_mtu_gets_its_datagrams_one_by_one() {
    require_root!();
    let host = enter_private_netns();
    let mut port = swml_io::open(&on_loopback(LOCAL)).unwrap();
    host.sh("ip link set lo mtu 1500");
    let worker = worker(4000);
    let frames: Vec<_> = (0..3).map(|at| to_worker(LOCAL, 4000, &payload(at, 4106))).collect();
    transmit(&mut port.lanes[0], &frames);
    (0..3).for_each(|at| assert!(next_message(&worker) == payload(at, 4106)));
    assert_eq!(port.device.status().tx_errors, 0);
}

#[test]
fn a_worker_that_answers_no_arp_does_not_block_the_others() {
    require_root!();
    let cable = Cable::new(1500, 1);
    let mut port = swml_io::open(&options(Backend::Udp, 1)).unwrap();
    let lost = to_worker([198, 18, 0, 9].into(), 4000, &payload(0, 1034));
    let transmitter = &mut port.lanes[0].transmitter;
    for _ in 0..1000 {
        (0..64).for_each(|_| transmitter.reserve(lost.len()).unwrap().copy_from_slice(&lost));
        assert!(!transmitter.flush(), "the socket filled up");
    }
    transmit(&mut port.lanes[0], &[reply(1, 266)]);
    wait_until("the reply", || cable.receive().ends_with(&payload(1, 266)));
}

#[test]
fn a_full_socket_pushes_back_and_loses_nothing() {
    require_root!();
    let cable = Cable::new(1500, 1);
    // Replies wait for ARP until they fill the socket.
    cable.host.sh("ip neighbour flush dev switch0 nud permanent
            sysctl -qw net.ipv4.neigh.switch0.unres_qlen_bytes=1000000000 \
                net.ipv4.neigh.switch0.mcast_solicit=1000");
    let mut port = swml_io::open(&options(Backend::Udp, 1)).unwrap();
    let transmitter = &mut port.lanes[0].transmitter;
    let mut queued = 0;
    while !transmitter.flush() {
        for at in queued..queued + 500 {
            transmitter.reserve(1476).unwrap().copy_from_slice(&reply(at, 1434));
        }
        queued += 500;
        assert!(queued < 100_000, "the socket never filled");
    }
    assert!(transmitter.reserve(1476).is_none());

    cable.host.sh(&format!(
        "ip neighbour replace {WORKER_IP} lladdr {WORKER_MAC} nud reachable dev switch0"
    ));
    wait_until("the replies to leave", || !transmitter.flush());
    let replies = std::iter::repeat_with(|| cable.receive()).filter(|frame| frame.len() == 1476);
    assert!(replies.zip(0..).take(queued).all(|(frame, at)| frame.ends_with(&payload(at, 1434))));
}

#[test]
fn what_sockets_cannot_do_is_refused_with_the_fix() {
    require_root!();
    let _cable = Cable::new(1500, 1);
    assert!(
        refusal(swml_io::open(&on_loopback(WORKER_IP))).contains("not an address of this host")
    );
    let bridge = PortOptions { filter: Filter::Everything, ..on_loopback(LOCAL) };
    assert!(refusal(swml_io::open(&bridge)).contains("give one --interface"));
    let _taken = worker(0xbee9);
    assert!(
        refusal(swml_io::open(&on_loopback(LOCAL))).contains("UDP port 48873 is already in use")
    );
}
