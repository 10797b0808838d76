//! The host's interfaces, and the TAP port that joins the host to the switch.

use std::net::TcpListener;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use swml_io::{
    Filter, LinkState, Port,
    interface::{Interface, host_addresses},
    tap,
};
use swml_tests::{require_root, wait_until};
use swml_wire::MacAddr;

use crate::cable::*;

fn open(name: &str) -> Result<Port, swml_io::OpenError> {
    tap::open(name, SWITCH_MAC, SWITCH_IP, 20, 4200, 2)
}

#[test]
fn an_interface_is_described_as_ip_set_it_up() {
    require_root!();
    let cable = Cable::new(4200, 1);
    cable.host.sh("ip address add 198.19.0.7/30 dev switch0; ip link set worker0 down");
    let found = Interface::find("switch0").unwrap();
    assert_eq!(
        (found.mac, found.mtu, found.enabled, found.link),
        (SWITCH_MAC, 4200, true, LinkState::Down)
    );
    assert_eq!(format!("{:?}", found.ipv4), "[198.18.0.254/24, 198.19.0.7/30]");
    assert!(cable.host.sh("ip link show switch0").starts_with(&format!("{}:", found.index)));
    let listed = cable.host.sh("ip -oneline address | awk '{print $4}' | sort");
    let mut ours: Vec<_> = host_addresses().unwrap().iter().map(|net| format!("{net}\n")).collect();
    ours.sort();
    assert_eq!(ours.concat(), listed);
}

#[test]
fn the_host_port_has_the_switch_address_for_as_long_as_it_is_open() {
    require_root!();
    let host = enter_private_netns();
    let mut port = open("host0").unwrap();
    assert_eq!((port.info.mac, port.info.mtu), (SWITCH_MAC, 4200));
    assert!(host.sh("ip route").contains(
        "198.18.0.0/20 dev host0 proto kernel scope link src 198.18.0.254 metric 1048576"
    ));
    assert!(refusal(open("host0")).contains("exists already"));
    assert!(refusal(open("host%d")).contains("cannot name an interface"));

    let mac = MacAddr::from_u64(0x0200_0000_0009);
    port.device.set_filter(&Filter::OwnAddress { ip: [198, 19, 0, 9].into(), mac }).unwrap();
    let changed = Interface::find("host0").unwrap();
    assert_eq!((changed.mac, format!("{:?}", changed.ipv4)), (mac, "[198.19.0.9/20]".into()));
    drop(port);
    wait_until("the interface to go", || Interface::find("host0").is_err());
}

#[test]
fn the_kernel_answers_tcp_with_a_good_or_unfinished_checksum_but_not_a_wrong_one() {
    require_root!();
    let host = enter_private_netns();
    let mut port = open("host0").unwrap();
    host.sh(&format!("ip neighbour add {WORKER_IP} lladdr {WORKER_MAC} dev host0"));
    let _controller = TcpListener::bind((SWITCH_IP, CM_PORT)).unwrap();
    // The sum of both addresses, the protocol and the length.
    let unfinished = 0x8d3e_u16;
    let syn = |source, checksum: Option<u16>| {
        let ip = PacketBuilder::ethernet2(WORKER_MAC.0, SWITCH_MAC.0).ipv4(
            WORKER_IP.octets(),
            SWITCH_IP.octets(),
            64,
        );
        let mut frame = Vec::new();
        ip.tcp(source, CM_PORT, 1, 1000).syn().write(&mut frame, &[]).unwrap();
        if let Some(checksum) = checksum {
            frame[50..52].copy_from_slice(&checksum.to_be_bytes());
        }
        frame
    };
    transmit(
        &mut port.lanes[1],
        &[syn(1, Some(unfinished + 1)), syn(2, Some(unfinished)), syn(3, None)],
    );
    let answered = |(lane, frame): &(usize, Vec<u8>)| match SlicedPacket::from_ethernet(frame)
        .unwrap()
        .transport
    {
        Some(TransportSlice::Tcp(tcp)) if tcp.syn() && tcp.ack() => (*lane, tcp.destination_port()),
        other => panic!("{other:?}"),
    };
    let answers: Vec<_> = receive_by_lane(&mut port.lanes, 2).iter().map(answered).collect();
    assert_eq!(answers, [(0, 2), (0, 3)]);
}
