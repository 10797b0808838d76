use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::{
    Datagram, Ethernet, Ipv4, MacAddr, Transport, UdpPorts, be16, field,
    ipv4::{self, UDP_HEADER_LEN},
    ipv6, put,
};

/// The addresses and the class of one direction of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route<Ip = Ipv4Addr> {
    pub source_mac: MacAddr,
    pub destination_mac: MacAddr,
    pub vlan: Option<u16>,
    pub source_ip: Ip,
    pub destination_ip: Ip,
    /// The traffic class, below 64.
    pub dscp: u8,
}

/// What a socket must know to send a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub ports: UdpPorts,
    pub dscp: u8,
}

const DONT_FRAGMENT: [u8; 2] = [0x40, 0];
const TTL: u8 = 64;
/// All headers of a tagged frame, with IPv4 and with IPv6.
const IPV4_LEN: usize = Ethernet::HEADER_LEN + Ethernet::TAG_LEN + Datagram::HEADERS_LEN;
const IPV6_LEN: usize = IPV4_LEN + ipv6::HEADER_LEN - Ipv4::HEADER_LEN;

/// Ethernet, IP and UDP headers, prepared once for every packet on a [`Route`].
///
/// Only sockets carry IPv6, and the kernel computes the UDP checksum that those frames lack.
#[derive(Clone, Copy, Debug)]
pub struct HeaderTemplate {
    template: [u8; IPV6_LEN],
    link_len: u8,
    /// Where the UDP header starts.
    udp_at: u8,
    /// The IPv4 checksum's sum over everything but the length.
    partial_sum: u32,
    /// The length of the frames that the template is filled in for, or 0.
    fitted_len: usize,
}

impl HeaderTemplate {
    /// The frames have IPv4 if both addresses are of that.
    pub fn new(route: &Route<impl Into<IpAddr> + Copy>, transport: Transport) -> Self {
        let mut template = [0; IPV6_LEN];
        let link = |ether_type| Ethernet {
            destination: route.destination_mac,
            source: route.source_mac,
            vlan: route.vlan,
            ether_type,
            payload: &[],
        };
        let class = route.dscp << ipv4::ECN_BITS;
        let (ip_len, partial_sum) = match (route.source_ip.into(), route.destination_ip.into()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                let ip = link(Ethernet::IPV4).write_header(&mut template);
                write_ipv4(ip, [source, destination], class, transport);
                (Ipv4::HEADER_LEN, sum_of(ip))
            }
            (source, destination) => {
                let ip = link(Ethernet::IPV6).write_header(&mut template);
                write_ipv6(ip, [source, destination], class);
                (ipv6::HEADER_LEN, 0)
            }
        };
        let link_len = link(0).header_len() as u8;
        Self { template, link_len, udp_at: link_len + ip_len as u8, partial_sum, fitted_len: 0 }
    }

    /// Sets don't-fragment in a template that has not been used yet. IPv6 has no such flag.
    pub fn without_fragments(mut self) -> Self {
        if self.is_ipv4() {
            let ip = &mut self.template[self.link_len.into()..];
            put(ip, ipv4::FRAGMENT, DONT_FRAGMENT);
            self.partial_sum = sum_of(ip);
        }
        self
    }

    #[inline(always)]
    fn is_ipv4(&self) -> bool {
        self.udp_at - self.link_len == Ipv4::HEADER_LEN as u8
    }

    /// The source and the destination.
    #[inline(always)]
    pub fn addresses(&self) -> [IpAddr; 2] {
        let ip = &self.template[self.link_len()..];
        match self.is_ipv4() {
            true => [ipv4::SOURCE, ipv4::DESTINATION].map(|at| field::<4>(ip, at).into()),
            false => [ipv6::SOURCE, ipv6::DESTINATION].map(|at| field::<16>(ip, at).into()),
        }
    }

    #[inline(always)]
    pub fn flow(&self, ports: UdpPorts) -> Flow {
        let [source, destination] = self.addresses();
        let dscp = ipv4::class_of(&self.template[self.link_len()..]) >> ipv4::ECN_BITS;
        Flow { source, destination, ports, dscp }
    }

    /// Where the IP header starts.
    #[inline(always)]
    pub fn link_len(&self) -> usize {
        self.link_len.into()
    }

    /// The length of a frame with `payload_len` bytes after the UDP header.
    #[inline(always)]
    pub fn frame_len(&self, payload_len: usize) -> usize {
        usize::from(self.udp_at) + UDP_HEADER_LEN + payload_len
    }

    /// Writes the headers for a frame that fills `frame`, and returns the room for its payload,
    /// which must be at least four bytes.
    #[inline(always)]
    pub fn write<'a>(&mut self, ports: UdpPorts, frame: &'a mut [u8]) -> &'a mut [u8] {
        self.write_head(ports, frame.len(), frame)
    }

    /// As [`HeaderTemplate::write`], at the start of `head`, for a frame of `len` bytes.
    #[inline(always)]
    pub fn write_head<'a>(
        &mut self,
        ports: UdpPorts,
        len: usize,
        head: &'a mut [u8],
    ) -> &'a mut [u8] {
        if len != self.fitted_len {
            self.fit(len, head);
        }
        // The copy has a fixed size. Without a tag, its last four bytes land in the payload.
        head[..IPV4_LEN].copy_from_slice(&self.template[..IPV4_LEN]);
        let (udp, payload) = head[self.udp_at.into()..].split_at_mut(UDP_HEADER_LEN);
        put(udp, 0, ports.source.to_be_bytes());
        put(udp, 2, ports.destination.to_be_bytes());
        payload
    }

    /// Most frames are as long as the one before, so lengths and checksum are kept in the template.
    ///
    /// One for IPv6 never counts as fitted, and writes its longer headers here. So IPv4 has no
    /// branch to pay for it.
    #[cold]
    fn fit(&mut self, len: usize, head: &mut [u8]) {
        let (is_ipv4, udp_at) = (self.is_ipv4(), usize::from(self.udp_at));
        let udp_length = ((len - udp_at) as u16).to_be_bytes();
        put(&mut self.template, udp_at + ipv4::UDP_LENGTH - Ipv4::HEADER_LEN, udp_length);
        let length = (len - self.link_len()) as u16;
        let ip = &mut self.template[self.link_len.into()..];
        if is_ipv4 {
            let sum = self.partial_sum + u32::from(length);
            let sum = (sum & 0xffff) + (sum >> 16);
            put(ip, ipv4::TOTAL_LENGTH, length.to_be_bytes());
            put(ip, ipv4::CHECKSUM, (!((sum + (sum >> 16)) as u16)).to_be_bytes());
            self.fitted_len = len;
        } else {
            put(ip, ipv6::PAYLOAD_LENGTH, udp_length);
            put(head, 0, self.template);
        }
    }

    /// A new frame around `payload`, for code that is in no hurry.
    pub fn wrap(mut self, ports: UdpPorts, payload: &[u8]) -> Vec<u8> {
        let mut frame = vec![0; self.frame_len(payload.len())];
        self.write(ports, &mut frame).copy_from_slice(payload);
        frame
    }
}

fn write_ipv4(ip: &mut [u8], [source, destination]: [Ipv4Addr; 2], tos: u8, transport: Transport) {
    ip[0] = ipv4::VERSION_4_NO_OPTIONS;
    ip[ipv4::TOS] = tos;
    ip[ipv4::TTL] = TTL;
    ip[ipv4::PROTOCOL] = Ipv4::UDP;
    put(ip, ipv4::SOURCE, source.octets());
    put(ip, ipv4::DESTINATION, destination.octets());
    // The Tofino's RoCE replies are ECN capable, have id 1, and forbid fragmenting.
    if transport == Transport::Roce {
        ip[ipv4::TOS] |= ipv4::ECN_CAPABLE;
        put(ip, ipv4::ID, [0, 1]);
        put(ip, ipv4::FRAGMENT, DONT_FRAGMENT);
    }
}

fn write_ipv6(ip: &mut [u8], addresses: [IpAddr; 2], class: u8) {
    let [source, destination]: [Ipv6Addr; 2] = addresses.map(|address| match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    });
    let start = u16::from(ipv6::VERSION) << 12 | u16::from(class) << ipv6::CLASS_SHIFT;
    put(ip, 0, start.to_be_bytes());
    ip[ipv6::NEXT_HEADER] = Ipv4::UDP;
    ip[ipv6::HOP_LIMIT] = TTL;
    put(ip, ipv6::SOURCE, source.octets());
    put(ip, ipv6::DESTINATION, destination.octets());
}

fn sum_of(ip_header: &[u8]) -> u32 {
    (0..Ipv4::HEADER_LEN).step_by(2).map(|at| u32::from(be16(ip_header, at))).sum()
}

#[cfg(test)]
mod tests {
    use etherparse::{NetSlice, SlicedPacket, TransportSlice};

    use super::*;

    #[test]
    fn etherparse_reads_our_ipv6_too() {
        let ports = UdpPorts { source: 0xbee0, destination: 4000 };
        let [source, destination] = ["fd00::fe", "fd00:1::1"].map(|ip| ip.parse().unwrap());
        let (source_mac, destination_mac) = (MacAddr::from_u64(2), MacAddr::from_u64(4));
        for (vlan, dscp) in [(None, 63), (Some(5), 26)] {
            let (source_ip, destination_ip): (IpAddr, IpAddr) = (source, destination);
            let route =
                Route { source_mac, destination_mac, vlan, source_ip, destination_ip, dscp };
            let mut template = HeaderTemplate::new(&route, Transport::Udp).without_fragments();
            assert_eq!(template.flow(ports), Flow { source, destination, ports, dscp });
            for len in [4, 1400, 1400, 9000] {
                let mut frame = vec![0xff; template.frame_len(len)];
                template.write(ports, &mut frame).fill(7);
                let theirs = SlicedPacket::from_ethernet(&frame).unwrap();
                let Some(NetSlice::Ipv6(ip)) = theirs.net else { panic!("not IPv6") };
                let Some(TransportSlice::Udp(udp)) = theirs.transport else { panic!("not UDP") };
                assert_eq!(ip.header().source_addr(), source);
                assert_eq!(ip.header().traffic_class(), dscp << 2);
                assert_eq!((udp.destination_port(), udp.payload()), (4000, &vec![7; len][..]));

                let ours = Datagram::in_any_frame(&frame).unwrap();
                assert_eq!((ours.destination, ours.ports, ours.dscp()), (destination, ports, dscp));
                assert_eq!(ours.payload, udp.payload());
                assert!(Datagram::in_any_frame(&frame[..frame.len() - 1]).is_err());
            }
        }
    }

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
