use std::net::Ipv4Addr;

use crate::{Datagram, Ethernet, Ipv4, MacAddr, Transport, UdpPorts, be16, field, ipv4, put};

/// The addresses and the class of one direction of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub source_mac: MacAddr,
    pub destination_mac: MacAddr,
    pub vlan: Option<u16>,
    pub source_ip: Ipv4Addr,
    pub destination_ip: Ipv4Addr,
    /// The traffic class, below 64.
    pub dscp: u8,
}

/// What a socket must know to send a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub destination: Ipv4Addr,
    pub ports: UdpPorts,
    pub dscp: u8,
}

const DONT_FRAGMENT: [u8; 2] = [0x40, 0];
const TEMPLATE_LEN: usize = Ethernet::HEADER_LEN + Ethernet::TAG_LEN + Datagram::HEADERS_LEN;

/// Ethernet, IPv4 and UDP headers, prepared once for every packet on a [`Route`].
#[derive(Clone, Copy, Debug)]
pub struct HeaderTemplate {
    template: [u8; TEMPLATE_LEN],
    link_len: u8,
    /// The IPv4 checksum's sum over everything but the length.
    partial_sum: u32,
    /// The length of the frames that the template is filled in for, or 0.
    fitted_len: usize,
}

impl HeaderTemplate {
    pub fn new(route: &Route, transport: Transport) -> Self {
        let mut template = [0; TEMPLATE_LEN];
        let link = Ethernet {
            destination: route.destination_mac,
            source: route.source_mac,
            vlan: route.vlan,
            ether_type: Ethernet::IPV4,
            payload: &[],
        };
        let ip = link.write_header(&mut template);
        ip[0] = ipv4::VERSION_4_NO_OPTIONS;
        ip[ipv4::TOS] = route.dscp << ipv4::ECN_BITS;
        ip[ipv4::TTL] = 64;
        ip[ipv4::PROTOCOL] = Ipv4::UDP;
        put(ip, ipv4::SOURCE, route.source_ip.octets());
        put(ip, ipv4::DESTINATION, route.destination_ip.octets());
        // The Tofino's RoCE replies are ECN capable, have id 1, and forbid fragmenting.
        if transport == Transport::Roce {
            ip[ipv4::TOS] |= ipv4::ECN_CAPABLE;
            put(ip, ipv4::ID, [0, 1]);
            put(ip, ipv4::FRAGMENT, DONT_FRAGMENT);
        }
        let partial_sum = sum_of(ip);
        Self { template, link_len: link.header_len() as u8, partial_sum, fitted_len: 0 }
    }

    /// Sets don't-fragment in a template that has not been used yet.
    pub fn without_fragments(mut self) -> Self {
        let ip = &mut self.template[self.link_len.into()..];
        put(ip, ipv4::FRAGMENT, DONT_FRAGMENT);
        self.partial_sum = sum_of(ip);
        self
    }

    #[inline(always)]
    pub fn flow(&self, ports: UdpPorts) -> Flow {
        let ip = &self.template[self.link_len()..];
        let destination = field(ip, ipv4::DESTINATION).into();
        Flow { destination, ports, dscp: ip[ipv4::TOS] >> ipv4::ECN_BITS }
    }

    /// Where the IPv4 header starts.
    #[inline(always)]
    pub fn link_len(&self) -> usize {
        self.link_len.into()
    }

    /// The length of a frame with `payload_len` bytes after the UDP header.
    #[inline(always)]
    pub fn frame_len(&self, payload_len: usize) -> usize {
        self.link_len() + Datagram::HEADERS_LEN + payload_len
    }

    /// Writes the headers for a frame that fills `frame`, and returns the room for its payload,
    /// which must be at least four bytes.
    #[inline(always)]
    pub fn write<'a>(&mut self, ports: UdpPorts, frame: &'a mut [u8]) -> &'a mut [u8] {
        if frame.len() != self.fitted_len {
            self.fit(frame.len());
        }
        // The copy has a fixed size. Without a tag, its last four bytes land in the payload.
        put(frame, 0, self.template);
        let (headers, payload) = frame[self.link_len()..].split_at_mut(Datagram::HEADERS_LEN);
        put(headers, ipv4::SOURCE_PORT, ports.source.to_be_bytes());
        put(headers, ipv4::DESTINATION_PORT, ports.destination.to_be_bytes());
        payload
    }

    /// Most frames are as long as the one before, so lengths and checksum are kept in the template.
    #[cold]
    fn fit(&mut self, frame_len: usize) {
        let length = (frame_len - self.link_len()) as u16;
        let headers = &mut self.template[self.link_len.into()..];
        let sum = self.partial_sum + u32::from(length);
        let sum = (sum & 0xffff) + (sum >> 16);
        put(headers, ipv4::TOTAL_LENGTH, length.to_be_bytes());
        put(headers, ipv4::CHECKSUM, (!((sum + (sum >> 16)) as u16)).to_be_bytes());
        put(headers, ipv4::UDP_LENGTH, (length - Ipv4::HEADER_LEN as u16).to_be_bytes());
        self.fitted_len = frame_len;
    }

    /// A new frame around `payload`, for code that is in no hurry.
    pub fn wrap(mut self, ports: UdpPorts, payload: &[u8]) -> Vec<u8> {
        let mut frame = vec![0; self.frame_len(payload.len())];
        self.write(ports, &mut frame).copy_from_slice(payload);
        frame
    }
}

fn sum_of(ip_header: &[u8]) -> u32 {
    (0..Ipv4::HEADER_LEN).step_by(2).map(|at| u32::from(be16(ip_header, at))).sum()
}

#[cfg(test)]
mod tests {
    use etherparse::{NetSlice, SlicedPacket, TransportSlice};

    use super::*;

    #[test]
    fn etherparse_reads_what_we_write_at_every_length() {
        let ports = UdpPorts { source: 0xbee0, destination: 4000 };
        for (vlan, dscp, transport) in
            [(None, 63, Transport::Udp), (Some(0x6005), 26, Transport::Roce)]
        {
            let route = Route {
                source_mac: MacAddr::from_u64(2),
                destination_mac: MacAddr::from_u64(4),
                vlan,
                source_ip: Ipv4Addr::new(198, 19, 255, 254),
                destination_ip: Ipv4Addr::new(198, 19, 40, 1),
                dscp,
            };
            for len in 4..9000 {
                let payload = vec![7; len];
                let frame = HeaderTemplate::new(&route, transport).wrap(ports, &payload);
                let theirs = SlicedPacket::from_ethernet(&frame).unwrap();
                let Some(NetSlice::Ipv4(ip)) = theirs.net else { panic!("not IPv4") };
                let Some(TransportSlice::Udp(udp)) = theirs.transport else { panic!("not UDP") };
                let header = ip.header().to_header();
                assert_eq!(header.header_checksum, header.calc_header_checksum());
                assert_eq!((udp.destination_port(), udp.payload()), (4000, &payload[..]));

                let ours = Datagram::in_frame(&frame).unwrap();
                assert_eq!((ours.source, ours.ports), (route.source_ip, ports));
                assert_eq!((ours.dscp(), header.dscp.value()), (dscp, dscp));
                assert_eq!(ours.payload, payload);
                assert_eq!(Ethernet::parse(&frame).unwrap().vlan, vlan);
                assert!(Datagram::in_frame(&frame[..frame.len() - 1]).is_err());
            }
        }
    }
}
