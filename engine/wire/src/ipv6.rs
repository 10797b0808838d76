//! UDP over IPv6, which only the native protocol uses, and only on sockets.

use std::net::{IpAddr, Ipv6Addr};

use crate::{Datagram, Ethernet, Ipv4, Malformed, UdpPorts, be16, field, ipv4::UDP_HEADER_LEN};

pub(crate) const VERSION: u8 = 6;
pub(crate) const HEADER_LEN: usize = 40;
pub(crate) const PAYLOAD_LENGTH: usize = 4;
pub(crate) const NEXT_HEADER: usize = 6;
pub(crate) const HOP_LIMIT: usize = 7;
pub(crate) const SOURCE: usize = 8;
pub(crate) const DESTINATION: usize = 24;
/// The first 16 bits are the version, the traffic class, and this many bits of the flow label.
pub(crate) const CLASS_SHIFT: u32 = 4;

/// How many more bytes of headers a packet has on the way to `ip` than over IPv4.
pub const fn extra_header_len(ip: IpAddr) -> usize {
    if ip.is_ipv6() { HEADER_LEN - Ipv4::HEADER_LEN } else { 0 }
}

impl<'a> Datagram<'a, Ipv6Addr> {
    /// The datagram in an IPv6 packet without extension headers. Its checksum is not verified.
    pub fn in_ipv6(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let headers: &[u8; HEADER_LEN + UDP_HEADER_LEN] =
            bytes.first_chunk().ok_or(Malformed::Truncated)?;
        if (headers[0] >> 4, headers[NEXT_HEADER]) != (VERSION, Ipv4::UDP) {
            return Err(Malformed::OtherProtocol);
        }
        let len = HEADER_LEN + usize::from(be16(headers, PAYLOAD_LENGTH));
        let payload = bytes.get(headers.len()..len).ok_or(Malformed::Truncated)?;
        Ok(Self {
            source: field::<16>(headers, SOURCE).into(),
            destination: field::<16>(headers, DESTINATION).into(),
            ports: UdpPorts {
                source: be16(headers, HEADER_LEN),
                destination: be16(headers, HEADER_LEN + 2),
            },
            packet: &bytes[..len],
            payload,
        })
    }
}

impl<'a> Datagram<'a, IpAddr> {
    /// The datagram in an IP packet of either version.
    #[inline]
    pub fn in_any_packet(bytes: &'a [u8]) -> Result<Self, Malformed> {
        match bytes.first().map(|byte| byte >> 4) {
            Some(VERSION) => Datagram::in_ipv6(bytes).map(Datagram::widen),
            _ => Ipv4::parse(bytes)?.datagram().map(Datagram::widen),
        }
    }

    /// The datagram in an Ethernet frame with either version of IP.
    #[inline]
    pub fn in_any_frame(frame: &'a [u8]) -> Result<Self, Malformed> {
        let link = Ethernet::parse(frame)?;
        match link.ether_type {
            Ethernet::IPV4 | Ethernet::IPV6 => Self::in_any_packet(link.payload),
            _ => Err(Malformed::OtherProtocol),
        }
    }
}
