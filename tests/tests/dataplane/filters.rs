//! Which frames the raw back ends take, and what the kernel sees of them.

use std::net::UdpSocket;

use swml_io::{Backend, Filter, Port, PortOptions};
use swml_tests::{TIMEOUT, require_root, wait_until};
use swml_wire::{MacAddr, Route, UdpPorts};

use crate::{cable::*, samples};

fn on_raw_back_ends(test: impl Fn(Backend)) {
    require_root!();
    for backend in [Backend::AfXdp, Backend::AfPacket] {
        test(backend);
    }
}

fn open(backend: Backend, filter: Filter) -> Port {
    swml_io::open(&PortOptions { filter, ..options(backend, 1) }).unwrap()
}

#[test]
fn each_filter_takes_its_frames_with_their_tags_and_no_others() {
    on_raw_back_ends(|backend| {
        let cable = Cable::new(1500, 1);
        let mut port = open(backend, Filter::Everything);
        for (filter, cases) in samples::by_filter() {
            port.device.set_filter(&filter).unwrap();
            for (name, frame, is_taken) in cases {
                let marker = samples::marker();
                cable.send(&frame);
                cable.send(&marker);
                let expected = if is_taken { vec![frame, marker] } else { vec![marker] };
                assert!(
                    receive(&mut port, expected.len()) == expected,
                    "{backend:?} {filter:?}: {name}"
                );
            }
        }
    });
}

#[test]
fn the_kernel_gets_other_traffic_and_does_not_answer_ours() {
    on_raw_back_ends(|backend| {
        let cable = Cable::new(1500, 1);
        let mut port = open(backend, shared_address());
        let echo = UdpSocket::bind((SWITCH_IP, 7)).unwrap();
        echo.set_read_timeout(Some(TIMEOUT)).unwrap();
        cable.send(&request(0, 266));
        cable.send(&frame(&TO_SWITCH, UdpPorts { destination: 7, ..PORTS }, b"ping"));
        let (_, worker) = echo.recv_from(&mut [0; 4]).unwrap();
        echo.send_to(b"pong", worker).unwrap();
        assert!(cable.receive().ends_with(b"pong"), "the kernel sent something else first");
        assert_eq!(receive(&mut port, 1), [request(0, 266)]);
    });
}

#[test]
fn a_tagged_frame_of_the_full_mtu_goes_both_ways() {
    on_raw_back_ends(|backend| {
        let cable = Cable::new(1500, 1);
        let mut port = open(backend, shared_address());
        let tagged =
            |route| frame(&Route { vlan: Some(0x6005), ..route }, PORTS, &payload(0, 1472));
        assert_eq!(tagged(TO_SWITCH).len(), port.info.max_frame());
        cable.send(&tagged(TO_SWITCH));
        assert_eq!(receive(&mut port, 1), [tagged(TO_SWITCH)]);
        transmit(&mut port.lanes[0], &[tagged(TO_WORKER)]);
        assert_eq!(cable.receive(), tagged(TO_WORKER));
    });
}

#[test]
fn promiscuous_mode_is_on_only_while_a_foreign_mac_needs_it() {
    on_raw_back_ends(|backend| {
        let cable = Cable::new(1500, 1);
        let is_promiscuous =
            || !cable.host.sh("ip -details link show switch0").contains("promiscuity 0");
        let foreign =
            Filter::OwnAddress { ip: SWITCH_IP, mac: MacAddr::from_u64(0x0200_0000_0007) };
        let mut port = open(backend, foreign);
        assert!(is_promiscuous());
        port.device.set_filter(&shared_address()).unwrap();
        assert!(!is_promiscuous());
        port.device.set_filter(&Filter::Everything).unwrap();
        assert!(is_promiscuous());
        drop(port);
        wait_until("the port to leave nothing behind", || {
            !is_promiscuous() && !cable.host.sh("ip link show switch0").contains("xdp")
        });
    });
}
