use std::net::{IpAddr, Ipv4Addr};

use crate::{Ethernet, Malformed, be16, field, ipv6};

pub(crate) const TOS: usize = 1;
pub(crate) const TOTAL_LENGTH: usize = 2;
pub(crate) const ID: usize = 4;
pub(crate) const FRAGMENT: usize = 6;
pub(crate) const TTL: usize = 8;
pub(crate) const PROTOCOL: usize = 9;
pub(crate) const CHECKSUM: usize = 10;
pub(crate) const SOURCE: usize = 12;
pub(crate) const DESTINATION: usize = 16;
pub(crate) const SOURCE_PORT: usize = 20;
pub(crate) const DESTINATION_PORT: usize = 22;
pub(crate) const UDP_LENGTH: usize = 24;
pub(crate) const UDP_CHECKSUM: usize = 26;

pub(crate) const UDP_HEADER_LEN: usize = 8;
pub(crate) const VERSION_4_NO_OPTIONS: u8 = 0x45;
/// The TOS byte is the DSCP, and then this many bits of ECN.
pub(crate) const ECN_BITS: u32 = 2;
pub(crate) const ECN_CAPABLE: u8 = 0b10;
const CONGESTION_EXPERIENCED: u8 = 0b11;
const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;

/// An IPv4 packet of which only the addresses are trusted so far.
#[derive(Clone, Copy, Debug)]
pub struct Ipv4<'a> {
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
    pub protocol: u8,
    bytes: &'a [u8],
}

impl<'a> Ipv4<'a> {
    pub const HEADER_LEN: usize = 20;
    pub const ICMP: u8 = 1;
    pub const UDP: u8 = 17;

    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let header = bytes.first_chunk::<20>().ok_or(Malformed::Truncated)?;
        Ok(Self {
            source: field(header, SOURCE).into(),
            destination: field(header, DESTINATION).into(),
            protocol: header[PROTOCOL],
            bytes,
        })
    }

    /// The UDP datagram inside. Like the Tofino, this verifies neither checksum.
    #[inline(always)]
    pub fn datagram(&self) -> Result<Datagram<'a>, Malformed> {
        if self.protocol != Self::UDP {
            return Err(Malformed::OtherProtocol);
        }
        let headers = self.bytes.first_chunk::<28>().ok_or(Malformed::Truncated)?;
        if headers[0] != VERSION_4_NO_OPTIONS {
            return Err(Malformed::IpOptions);
        }
        if be16(headers, FRAGMENT) & MORE_FRAGMENTS_AND_OFFSET != 0 {
            return Err(Malformed::Fragment);
        }
        let length = usize::from(be16(headers, TOTAL_LENGTH));
        if !(Datagram::HEADERS_LEN..=self.bytes.len()).contains(&length) {
            return Err(Malformed::Truncated);
        }
        Datagram::in_checked_packet(&self.bytes[..length]).ok_or(Malformed::Truncated)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct UdpPorts {
    pub source: u16,
    pub destination: u16,
}

impl UdpPorts {
    #[inline]
    pub fn swapped(self) -> Self {
        Self { source: self.destination, destination: self.source }
    }
}

/// A whole UDP datagram in an IP packet without options, by default one of IPv4.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a, Ip = Ipv4Addr> {
    pub source: Ip,
    pub destination: Ip,
    pub ports: UdpPorts,
    /// The bytes from the IP header to the end of the payload, without Ethernet padding.
    pub packet: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Datagram<'a> {
    /// The IPv4 and UDP headers.
    pub const HEADERS_LEN: usize = 28;

    /// The datagram that fills a packet whose headers are known to be sound.
    #[inline(always)]
    pub fn in_checked_packet(packet: &'a [u8]) -> Option<Self> {
        let (headers, payload) = packet.split_first_chunk::<28>()?;
        Some(Self {
            source: field(headers, SOURCE).into(),
            destination: field(headers, DESTINATION).into(),
            ports: UdpPorts {
                source: be16(headers, SOURCE_PORT),
                destination: be16(headers, DESTINATION_PORT),
            },
            packet,
            payload,
        })
    }

    /// The datagram in an Ethernet frame.
    #[inline]
    pub fn in_frame(frame: &'a [u8]) -> Result<Self, Malformed> {
        match Ethernet::parse(frame)? {
            Ethernet { ether_type: Ethernet::IPV4, payload, .. } => {
                Ipv4::parse(payload)?.datagram()
            }
            _ => Err(Malformed::OtherProtocol),
        }
    }
}

impl<'a, Ip: Into<IpAddr>> Datagram<'a, Ip> {
    /// The traffic class, by which Ethernet switches pick a queue.
    #[inline(always)]
    pub fn dscp(&self) -> u8 {
        class_of(self.packet) >> ECN_BITS
    }

    /// Whether a switch on the way has marked it CE.
    #[inline(always)]
    pub fn met_congestion(&self) -> bool {
        class_of(self.packet) & CONGESTION_EXPERIENCED == CONGESTION_EXPERIENCED
    }

    /// The same, for code that takes either version of IP.
    #[inline(always)]
    pub fn widen(self) -> Datagram<'a, IpAddr> {
        let Self { source, destination, ports, packet, payload } = self;
        Datagram { source: source.into(), destination: destination.into(), ports, packet, payload }
    }
}

/// The TOS byte of IPv4, or the traffic class of IPv6.
#[inline(always)]
pub(crate) fn class_of(packet: &[u8]) -> u8 {
    let shift = if packet[0] >> 4 == ipv6::VERSION { ipv6::CLASS_SHIFT } else { 0 };
    (be16(packet, 0) >> shift) as u8
}
