//! ARP and ping.

use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type, IpNumber, SlicedPacket};
use swml_tests::{Station, frames};

use crate::rig::{Backend, QUIET, Rig};

test_on!(raw: arp_is_answered_for_the_switch_alone, an_echo_has_a_valid_checksum);
test_on!(veth: linux_can_ping_the_switch);

fn arp_is_answered_for_the_switch_alone(backend: Backend) {
    let rig = Rig::new(backend, "");
    for vlan in [None, Some(0x2009)] {
        let worker = Station { vlan, ..rig.worker(0) };
        rig.send(&frames::arp_request(worker, rig.worker(1).ip));
        rig.send(&frames::arp_reply(worker, rig.switch));
        rig.send(&frames::arp_request(worker, rig.switch.ip));
        // Padding may follow.
        assert!(rig.peer().receive().starts_with(&frames::arp_reply(rig.switch, worker)));
    }
    assert_eq!(rig.peer().receive_within(QUIET), None);
}

fn an_echo_has_a_valid_checksum(backend: Backend) {
    let rig = Rig::new(backend, "");
    let echo = IcmpEchoHeader { id: 0x1234, seq: 7 };
    for len in [0, 1, 56, 1471, 1472] {
        let data: Vec<u8> = (0..len).map(|at| (at * 7) as u8).collect();
        let message =
            |kind| [&Icmpv4Header::with_checksum(kind, &data).to_bytes(), &data[..]].concat();
        let request = message(Icmpv4Type::EchoRequest(echo));
        let request = frames::ipv4(rig.worker(0), rig.switch, IpNumber::ICMP, &request);
        rig.send(&frames::with_tos(&request, 26, 0));
        let reply = rig.peer().receive();
        assert_eq!(reply[15], 26 << 2, "it keeps its DSCP");
        let reply = SlicedPacket::from_ethernet(&reply).unwrap();
        assert_eq!(reply.ip_payload().unwrap().payload, message(Icmpv4Type::EchoReply(echo)));
    }
}

fn linux_can_ping_the_switch(backend: Backend) {
    let rig = Rig::new(backend, "");
    rig.far().assign("eth0", rig.worker(0));
    let report = rig.far().sh(&format!("ping -c 2 -i 0.05 -w 60 {}", rig.switch.ip));
    assert!(!report.contains("DUP") && !report.contains("wrong"), "{report}");
}
