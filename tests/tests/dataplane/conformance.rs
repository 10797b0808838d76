//! What every back end on a kernel interface must do.

use std::collections::{HashMap, HashSet};

use swml_io::{Backend, Filter, LinkState, PortOptions};
use swml_tests::{require_root, wait_until};
use swml_wire::{Datagram, MacAddr, Route, UdpPorts, switchml};

use crate::cable::*;

macro_rules! on_each_back_end {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            use super::*;

            #[test]
            fn af_xdp() {
                require_root!();
                $case(Backend::AfXdp);
            }

            #[test]
            fn af_packet() {
                require_root!();
                $case(Backend::AfPacket);
            }

            #[test]
            fn udp() {
                require_root!();
                $case(Backend::Udp);
            }
        }
    )*};
}

on_each_back_end!(
    frames_arrive_whole_and_in_order_as_the_ring_wraps,
    frames_leave_whole_and_in_order_as_the_ring_wraps,
    a_jumbo_link_carries_every_length_up_to_the_stated_mtu,
    flows_spread_over_lanes_and_keep_their_order,
    a_full_ring_counts_exactly_what_it_loses,
    a_frame_over_the_mtu_is_a_receive_error,
    a_frame_that_cannot_leave_does_not_hold_up_the_next,
    the_link_is_followed_down_up_and_away,
    the_address_can_change,
    a_port_opens_again_at_once,
    a_missing_or_down_interface_is_named_with_its_fix,
);

/// The parts of a frame that survive a UDP socket, for which the kernel writes the IPv4 header.
fn datagram_of(frame: &[u8]) -> (&[u8], UdpPorts, &[u8]) {
    let datagram = Datagram::in_frame(frame).unwrap();
    (&frame[..14], datagram.ports, datagram.payload)
}

pub fn frames_arrive_whole_and_in_order_as_the_ring_wraps(backend: Backend) {
    let cable = Cable::new(1500, 1);
    let mut port = open(backend, 1);
    assert_eq!((port.info.mac, port.info.mtu, port.info.ring_size), (SWITCH_MAC, 1500, 1024));
    for (lap, destination) in switchml::PORTS.enumerate() {
        let ports = UdpPorts { destination, ..PORTS };
        let numbered = |at| frame(&TO_SWITCH, ports, &payload(lap * 250 + at, 18 + at * 5));
        let sent: Vec<_> = (0..250).map(numbered).collect();
        sent.iter().for_each(|frame| cable.send(frame));
        assert!(receive(&mut port, sent.len()) == sent);
    }
    let status = port.device.status();
    assert_eq!((status.rx_overruns, status.rx_errors), (0, 0));
}

pub fn frames_leave_whole_and_in_order_as_the_ring_wraps(backend: Backend) {
    let cable = Cable::new(1500, 1);
    let mut port = open(backend, 1);
    let ports = |flow: usize| UdpPorts {
        source: 0xbee0 + flow as u16 / 2,
        destination: 4000 + flow as u16,
    };
    let numbered = |at| frame(&TO_WORKER, ports(at % 3), &payload(at, [1034, 266][at / 500 % 2]));
    let sent: Vec<_> = (0..5000).map(numbered).collect();
    transmit(&mut port.lanes[0], &sent);
    let got: Vec<_> = sent.iter().map(|_| cable.receive()).collect();
    for flow in 0..3 {
        let [sent, got] = [&sent, &got].map(|frames| {
            frames
                .iter()
                .map(|frame| datagram_of(frame))
                .filter(|e| e.1 == ports(flow))
                .collect::<Vec<_>>()
        });
        assert!(sent == got);
    }
    assert_eq!(port.lanes[0].receiver.receive(1, &mut |_| {}), 0, "it heard itself");
    assert_eq!(port.device.status().tx_errors, 0);
}

fn a_jumbo_link_carries_every_length_up_to_the_stated_mtu(backend: Backend) {
    let cable = Cable::new(9000, 1);
    let mut port = open(backend, 1);
    assert!(port.info.mtu == 9000 || port.info.warnings[0].contains("Linux 6.6"));
    let longest = port.info.mtu - Datagram::HEADERS_LEN;
    let lens = [18, 1751, 2058, 3798, 3799, 4054, 4055, 4106, 8150, 8151, longest];
    for (at, len) in lens.into_iter().filter(|&len| len <= longest).cycle().take(2500).enumerate() {
        cable.send(&request(at, len));
        assert!(receive(&mut port, 1) == [request(at, len)], "{len} B in");
        transmit(&mut port.lanes[0], &[reply(at, len)]);
        assert!(datagram_of(&cable.receive()) == datagram_of(&reply(at, len)), "{len} B out");
    }
}

pub fn flows_spread_over_lanes_and_keep_their_order(backend: Backend) {
    let cable = Cable::new(1500, 4);
    let mut port = open(backend, 2);
    let of_flow = |flow: u16, at| {
        frame(&TO_SWITCH, UdpPorts { source: 4000 + flow, ..PORTS }, &payload(at, 64))
    };
    (0..4).for_each(|at| (0..60).for_each(|flow| cable.send(&of_flow(flow, at))));

    let mut by_flow = HashMap::<_, Vec<_>>::new();
    for (lane, frame) in receive_by_lane(&mut port.lanes, 240) {
        by_flow.entry((datagram_of(&frame).1.source - 4000, lane)).or_default().push(frame);
    }
    for (&(flow, _), frames) in &by_flow {
        assert!(*frames == (0..4).map(|at| of_flow(flow, at)).collect::<Vec<_>>());
    }
    assert_eq!(by_flow.keys().map(|&(_, lane)| lane).collect::<HashSet<_>>().len(), 2);
    for (at, lane) in port.lanes.iter_mut().enumerate() {
        transmit(lane, &[reply(at, 64)]);
        assert_eq!(datagram_of(&cable.receive()).2, payload(at, 64));
    }
}

fn a_full_ring_counts_exactly_what_it_loses(backend: Backend) {
    let cable = Cable::new(1500, 1);
    let mut port = swml_io::open(&PortOptions { ring_size: 64, ..options(backend, 1) }).unwrap();
    (0..600).for_each(|at| cable.send(&request(at, 1034)));
    let mut kept = 0;
    wait_until("each frame to be delivered or counted", || {
        kept += port.lanes[0].receiver.receive(64, &mut |_| {});
        kept + port.device.status().rx_overruns as usize == 600
    });
    assert!((port.info.ring_size..600).contains(&kept), "{kept}");
    assert_eq!(port.device.status().rx_errors, 0);
}

fn a_frame_over_the_mtu_is_a_receive_error(backend: Backend) {
    let cable = Cable::new(1500, 1);
    cable.host.sh("ip link set switch0 mtu 1000");
    let mut port = open(backend, 1);
    cable.worker.try_send(&request(0, 1034)).ok();
    wait_until("the link's drop to be counted", || port.device.status().rx_errors == 1);

    // Now the link passes frames that the port has no room for.
    cable.host.sh("ip link set worker0 mtu 3000; ip link set switch0 mtu 3000");
    for len in [1034, 2058, 266] {
        cable.send(&request(1, len));
    }
    assert_eq!(receive(&mut port, 1), [request(1, 266)]);
    wait_until("the port's drops to be counted", || port.device.status().rx_errors == 3);
}

fn a_frame_that_cannot_leave_does_not_hold_up_the_next(backend: Backend) {
    let cable = Cable::new(1500, 1);
    cable.host.sh("ip link set worker0 mtu 1000");
    let mut port = open(backend, 1);
    let unroutable = Route { destination_ip: [198, 19, 0, 1].into(), ..TO_WORKER };
    let unsendable = frame(&unroutable, PORTS.swapped(), &payload(0, 1034));
    transmit(&mut port.lanes[0], &[unsendable.clone(), unsendable, reply(1, 266)]);
    assert_eq!(datagram_of(&cable.receive()).2, payload(1, 266));
    assert_eq!(port.device.status().tx_errors, 2);
}

fn the_link_is_followed_down_up_and_away(backend: Backend) {
    let cable = Cable::new(1500, 1);
    let mut port = open(backend, 1);
    let status = port.device.status();
    assert_eq!((status.link, status.megabits_per_second), (LinkState::Up, Some(10_000)));

    cable.host.sh("ip link set switch0 down");
    assert_eq!(port.device.status().link, LinkState::Down);
    transmit(&mut port.lanes[0], &[reply(0, 266)]);
    assert_eq!(port.device.status().tx_errors, 1);

    cable.host.sh(&format!(
        "ip link set switch0 up; ip neighbour replace {WORKER_IP} lladdr {WORKER_MAC} dev switch0"
    ));
    cable.host.wait_until_up("switch0");
    assert_eq!(port.device.status().link, LinkState::Up);
    cable.send(&request(1, 266));
    assert_eq!(receive(&mut port, 1), [request(1, 266)]);
    transmit(&mut port.lanes[0], &[reply(2, 266)]);
    let first =
        std::iter::repeat_with(|| cable.receive()).find(|frame| Datagram::in_frame(frame).is_ok());
    assert_eq!(datagram_of(&first.unwrap()).2, payload(2, 266), "a stale reply left");

    cable.host.sh("ip link delete switch0");
    assert_eq!(port.device.status().link, LinkState::Gone);
    transmit(&mut port.lanes[0], &[reply(3, 266)]);
    assert_eq!(port.lanes[0].receiver.receive(1, &mut |_| {}), 0);
}

fn the_address_can_change(backend: Backend) {
    let cable = Cable::new(1500, 1);
    let mut port = open(backend, 1);
    let (ip, mac) = ([198, 18, 0, 253].into(), MacAddr::from_u64(0x0200_0000_00fd));
    cable
        .host
        .sh(&format!("ip address add {ip}/24 dev switch0; ip link set switch0 address {mac}"));
    port.device.set_filter(&Filter::SharedAddress { ip, mac, cm_ports: vec![] }).unwrap();
    if port.device.outdated_by().is_some() {
        port.lanes.clear();
        port.lanes = port.device.restart().unwrap().unwrap().1;
    }

    let to = |destination_ip| Route { destination_ip, destination_mac: mac, ..TO_SWITCH };
    let [old, new] = [SWITCH_IP, ip].map(|ip| frame(&to(ip), PORTS, &payload(0, 266)));
    cable.send(&old);
    cable.send(&new);
    assert_eq!(receive(&mut port, 1), [new]);
}

fn a_port_opens_again_at_once(backend: Backend) {
    let cable = Cable::new(1500, 2);
    for round in 0..3 {
        let mut port = open(backend, 2);
        assert!(refusal(swml_io::open(&options(backend, 2))).contains("in use"));
        cable.send(&request(round, 266));
        assert_eq!(receive(&mut port, 1), [request(round, 266)]);
    }
}

fn a_missing_or_down_interface_is_named_with_its_fix(backend: Backend) {
    let host = enter_private_netns();
    let message = refusal(swml_io::open(&options(backend, 1)));
    assert!(
        message.contains("no interface named \"switch0\"") && message.contains("one of lo"),
        "{message}"
    );
    host.sh("ip link add switch0 type veth");
    assert!(refusal(swml_io::open(&options(backend, 1))).contains("`ip link set switch0 up`"));
}
