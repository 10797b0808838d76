//! Frames on each side of every comparison that a filter makes.
//!
//! The XDP program's unit test uses them, and so does `tests/tests/dataplane/filters.rs`.

use std::net::{Ipv4Addr, Ipv6Addr};

use swml_wire::{HeaderTemplate, MacAddr, Route, Transport, UdpPorts, roce};

use super::Filter;

const IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 254);
const OTHER_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 253);
const MAC: MacAddr = MacAddr::from_u64(0x0200_0000_00fe);
const CM_PORT: u16 = 50099;

/// A description, a frame, and whether the filter takes it.
pub type Case = (&'static str, Vec<u8>, bool);

fn udp(destination_ip: Ipv4Addr, destination: u16, payload: &[u8]) -> Vec<u8> {
    let route = Route {
        source_mac: MacAddr::from_u64(0x0200_0000_0001),
        destination_mac: MAC,
        vlan: None,
        source_ip: Ipv4Addr::new(198, 18, 0, 1),
        destination_ip,
        dscp: 0,
    };
    HeaderTemplate::new(&route, Transport::Udp)
        .wrap(UdpPorts { source: 4000, destination }, payload)
}

fn with(mut bytes: Vec<u8>, at: usize, value: &[u8]) -> Vec<u8> {
    bytes[at..][..value.len()].copy_from_slice(value);
    bytes
}

fn rdma(opcode: u8, qpn: u32) -> Vec<u8> {
    udp(IP, roce::PORT, &with(with(vec![0; 280], 0, &[opcode]), 4, &qpn.to_be_bytes()))
}

fn cm(attribute: u16, remote_id: u16, service_port: u16) -> Vec<u8> {
    let mad = with(with(rdma(0x64, 1), 62, &[1, 7, 2, 3]), 78, &attribute.to_be_bytes());
    with(with(mad, 90, &remote_id.to_be_bytes()), 100, &service_port.to_be_bytes())
}

fn arp(target: Ipv4Addr) -> Vec<u8> {
    with(with(with(vec![0; 42], 0, &[0xff; 6]), 12, &[8, 6]), 38, &target.octets())
}

/// Each case without a VLAN tag, and with one.
fn with_tags(cases: impl IntoIterator<Item = Case>) -> Vec<Case> {
    let both = cases.into_iter().flat_map(|(name, frame, is_taken)| {
        let tagged = [&frame[..12], &[0x81, 0, 0x60, 5], &frame[12..]].concat();
        [frame, tagged].map(|frame| (name, frame, is_taken))
    });
    both.collect()
}

/// A frame that every filter takes.
pub fn marker() -> Vec<u8> {
    udp(IP, 0xbee7, b"marker")
}

pub fn by_filter() -> [(Filter, Vec<Case>); 4] {
    let data = || udp(IP, 0xbee0, &[0; 138]);
    let prefix = roce::CM_ID_PREFIX;
    // Whether it is taken with a shared address, and with one of the switch's own.
    let table = [
        ("the first port", data(), true, true),
        ("the last port", udp(IP, 0xbeef, &[0; 138]), true, true),
        ("the port below", udp(IP, 0xbedf, &[0; 138]), false, true),
        ("the port above", udp(IP, 0xbef0, &[0; 138]), false, true),
        ("another IP", udp(OTHER_IP, 0xbee0, &[0; 138]), false, false),
        ("another MAC", with(data(), 5, &[9]), true, true),
        ("TCP", with(data(), 23, &[6]), false, true),
        ("IP options", with(data(), 14, &[0x46]), false, true),
        ("a first fragment", with(data(), 20, &[0x20, 0]), true, true),
        ("a later fragment", with(data(), 20, &[0, 1]), false, true),
        ("IPv6", with(data(), 12, &[0x86, 0xdd]), false, false),
        ("cut in the port", data()[..37].to_vec(), false, true),
        ("cut in the address", data()[..33].to_vec(), false, false),
        ("ARP for the switch", arp(IP), false, true),
        ("ARP for another", arp(OTHER_IP), false, false),
        ("UC to the switch", rdma(0x2b, 0x81_0002), true, true),
        ("UC to the host", rdma(0x2b, 0x11), false, true),
        ("UC with reserved bits", rdma(0x2b, 0xff00_0011), false, true),
        ("a CNP to the switch", rdma(0x81, 0x4081_0002), true, true),
        ("a CNP to the host", rdma(0x81, 0x4000_0011), false, true),
        ("RC", rdma(0x0a, 0x81_0002), false, true),
        ("REQ for a job", cm(0x10, 0, CM_PORT), true, true),
        ("REQ for the host", cm(0x10, prefix, 7471), false, true),
        ("SIDR_REQ for a job", cm(0x17, 0xffff, CM_PORT), true, true),
        ("SIDR_REQ for the host", cm(0x17, 0xffff, 7471), false, true),
        ("RTU for the switch", cm(0x14, prefix, 0), true, true),
        ("RTU for the host", cm(0x14, prefix + 1, CM_PORT), false, true),
        ("another MAD class", with(cm(0x10, 0, CM_PORT), 63, &[3]), false, true),
        ("UD to another QP", with(cm(0x10, 0, CM_PORT), 49, &[2]), false, true),
        ("a cut REQ", cm(0x10, 0, CM_PORT)[..101].to_vec(), false, true),
    ];
    let cases = |is_taken: fn(bool, bool) -> bool| {
        with_tags(
            table
                .iter()
                .map(|(name, frame, shared, own)| (*name, frame.clone(), is_taken(*shared, *own))),
        )
    };
    let ipv6 = |to: &str| {
        with(with(data(), 12, &[0x86, 0xdd]), 38, &to.parse::<Ipv6Addr>().unwrap().octets())
    };
    let beside_the_host = [
        ("IPv4 for the host", udp(OTHER_IP, 22, &[0; 138]), false),
        ("IPv4 for another", data(), true),
        ("ARP for the host", arp(OTHER_IP), false),
        ("ARP for another", arp(IP), true),
        ("IPv6 for the host", ipv6("2001:db8::a:b:c"), false),
        ("a solicitation for the host", ipv6("ff02::1:ff0b:c"), false),
        ("IPv6 for another", ipv6("2001:db8::a:b:d"), true),
        ("another protocol", with(data(), 12, &[0x88, 0xb5]), true),
    ];
    // More addresses than a filter has room for.
    let others = (0..300).map(|n| Ipv4Addr::from_bits(0xc613_0000 + n).into());
    let host = [OTHER_IP.into(), "2001:db8::a:b:c".parse().unwrap()].into_iter().chain(others);
    // Enough jobs that a jump cannot be a short one.
    let cm_ports = (CM_PORT - 200..=CM_PORT).collect();
    [
        (Filter::SharedAddress { ip: IP, mac: MAC, cm_ports }, cases(|shared, _| shared)),
        (Filter::OwnAddress { ip: IP, mac: MAC }, cases(|_, own| own)),
        (Filter::Everything, cases(|_, _| true)),
        (Filter::AllExcept(host.collect()), with_tags(beside_the_host)),
    ]
}
