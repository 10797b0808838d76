//! ARP and ping for the switch's own address.

use etherparse::{
    ArpEthIpv4Packet, ArpOperation, ArpPacket, Icmpv4Header, Icmpv4Slice, Icmpv4Type, IpNumber,
    Ipv4Header, Ipv4Slice,
};
use swml_wire::Ethernet;

use crate::{Address, Output, PortId, Verdict};

const SHORTEST_FRAME: usize = 60;

pub(crate) fn answer_arp(
    address: &Address,
    port: PortId,
    link: &Ethernet<'_>,
    out: &mut impl Output,
) -> Option<Verdict> {
    if address.is_shared || link.ether_type != Ethernet::ARP || link.source == address.mac {
        return None;
    }
    let request = ArpPacket::from_slice(link.payload).ok()?.try_eth_ipv4().ok()?;
    if request.operation != ArpOperation::REQUEST || request.target_ipv4 != address.ipv4()?.octets()
    {
        return None;
    }
    let reply = ArpEthIpv4Packet {
        operation: ArpOperation::REPLY,
        sender_mac: address.mac.0,
        sender_ipv4: request.target_ipv4,
        target_mac: request.sender_mac,
        target_ipv4: request.sender_ipv4,
    };
    send_back(address, port, link, &[&reply.to_bytes()], out);
    Some(Verdict::ArpAnswered)
}

/// `link` holds an IPv4 packet for the switch.
pub(crate) fn answer_ping(
    address: &Address,
    port: PortId,
    link: &Ethernet<'_>,
    out: &mut impl Output,
) -> Option<Verdict> {
    let ip = Ipv4Slice::from_slice(link.payload).ok()?;
    if address.is_shared || ip.payload_ip_number() != IpNumber::ICMP || ip.is_payload_fragmented() {
        return None;
    }
    let request = Icmpv4Slice::from_slice(ip.payload().payload).ok()?;
    let Icmpv4Type::EchoRequest(echo) = request.icmp_type() else { return None };

    let icmp = Icmpv4Header::with_checksum(Icmpv4Type::EchoReply(echo), request.payload());
    let (len, sender) = (request.slice().len() as u16, ip.header().source());
    let mut header =
        Ipv4Header::new(len, 64, IpNumber::ICMP, address.ipv4()?.octets(), sender).ok()?;
    header.dscp = ip.header().dcp();
    header.header_checksum = header.calc_header_checksum();
    send_back(address, port, link, &[&header.to_bytes(), &icmp.to_bytes(), request.payload()], out);
    Some(Verdict::PingAnswered)
}

fn send_back(
    address: &Address,
    port: PortId,
    request: &Ethernet<'_>,
    parts: &[&[u8]],
    out: &mut impl Output,
) {
    let link = Ethernet { destination: request.source, source: address.mac, ..*request };
    let len = link.header_len() + parts.iter().map(|part| part.len()).sum::<usize>();
    out.transmit(port, len.max(SHORTEST_FRAME), |frame| {
        let mut rest = link.write_header(frame);
        for part in parts {
            let (room, after) = rest.split_at_mut(part.len());
            room.copy_from_slice(part);
            rest = after;
        }
        rest.fill(0);
    });
}
