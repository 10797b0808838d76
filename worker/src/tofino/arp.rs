//! ARP for a rank that sends whole frames, and so gets no help from the kernel.

use std::net::Ipv4Addr;

use etherparse::{ArpEthIpv4Packet, ArpOperation, ArpPacket, PacketBuilder};
use swml_wire::{Ethernet, MacAddr};

use crate::sys::routes::Attachment;

pub fn request(own: &Attachment<Ipv4Addr>, wanted: Ipv4Addr) -> Vec<u8> {
    build(own, ArpOperation::REQUEST, MacAddr::default(), wanted, MacAddr::BROADCAST)
}

/// The MAC that `frame` gives, if it is a reply from `wanted`.
pub fn mac_in_reply(frame: &[u8], wanted: Ipv4Addr) -> Option<MacAddr> {
    let (_, arp) = parse(frame, ArpOperation::REPLY)?;
    (arp.sender_ipv4_addr() == wanted).then_some(MacAddr(arp.sender_mac))
}

/// The reply to `frame`, if it asks for an address that this rank alone has.
pub fn answer(own: &Attachment<Ipv4Addr>, frame: &[u8]) -> Option<Vec<u8>> {
    let (asker, arp) = parse(frame, ArpOperation::REQUEST)?;
    (!own.is_kernel_address && arp.target_ipv4_addr() == own.ip).then(|| {
        build(own, ArpOperation::REPLY, MacAddr(arp.sender_mac), arp.sender_ipv4_addr(), asker)
    })
}

/// Returns the source MAC and the ARP packet of `frame`, if it has that operation.
fn parse(frame: &[u8], operation: ArpOperation) -> Option<(MacAddr, ArpEthIpv4Packet)> {
    let ethernet =
        Ethernet::parse(frame).ok().filter(|ethernet| ethernet.ether_type == Ethernet::ARP)?;
    let arp = ArpPacket::from_slice(ethernet.payload).ok()?.try_eth_ipv4().ok()?;
    (arp.operation == operation).then_some((ethernet.source, arp))
}

fn build(
    own: &Attachment<Ipv4Addr>,
    operation: ArpOperation,
    target_mac: MacAddr,
    target_ip: Ipv4Addr,
    destination: MacAddr,
) -> Vec<u8> {
    let arp = ArpEthIpv4Packet {
        operation,
        sender_mac: own.interface.mac.0,
        sender_ipv4: own.ip.octets(),
        target_mac: target_mac.0,
        target_ipv4: target_ip.octets(),
    };
    let mut frame = Vec::new();
    let builder = PacketBuilder::ethernet2(own.interface.mac.0, destination.0).arp(arp.into());
    builder.write(&mut frame).expect("a vector has room");
    frame
}
