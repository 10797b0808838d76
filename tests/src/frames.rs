//! Frames built and read with `etherparse`, from the layouts in `docs/tofino/protocol.md`.
//!
//! The builders fill in what the switch does, so they make expected replies as well as requests.

use std::{fs::File, net::Ipv4Addr, path::Path};

use etherparse::{
    ArpHardwareId, ArpOperation, ArpPacket, EtherType, IpNumber, Ipv4Header, LinkSlice, NetSlice,
    SlicedPacket, TransportSlice, UdpHeader,
};
use pcap_file::pcap::PcapReader;
use swml_proto::{RdmaSessionRequest, UdpSessionRequest};

pub const SWITCHML_PORT: u16 = 0xbee0;
pub const ROCE_PORT: u16 = 4791;

/// One end of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Station {
    pub mac: [u8; 6],
    pub ip: Ipv4Addr,
    /// The whole VLAN tag, with its priority. A frame is tagged if either of its ends is.
    pub vlan: Option<u16>,
}

impl Station {
    /// 02:00:00:00:00:fe and 198.18.0.254.
    pub const SWITCH: Self = Self::numbered(254);

    /// 02:00:00:00:00:01 and 198.18.0.1 for rank 0, and so on.
    pub const fn worker(rank: usize) -> Self {
        Self::numbered(rank as u8 + 1)
    }

    pub const fn numbered(host: u8) -> Self {
        Self { mac: [2, 0, 0, 0, 0, host], ip: Ipv4Addr::new(198, 18, 0, host), vlan: None }
    }

    /// Makes a station from the numbers that gRPC carries.
    pub fn from_numbers(mac: u64, ipv4: u32) -> Self {
        let [_, _, mac @ ..] = mac.to_be_bytes();
        Self { mac, ip: ipv4.into(), vlan: None }
    }

    pub fn mac_number(&self) -> u64 {
        self.mac.iter().fold(0, |number, &octet| number << 8 | u64::from(octet))
    }

    pub fn mac_text(&self) -> String {
        self.mac.map(|octet| format!("{octet:02x}")).join(":")
    }

    /// A stock UDP worker's registration, for payloads of `bytes`.
    pub fn udp_session(&self, rank: usize, workers: usize, bytes: usize) -> UdpSessionRequest {
        UdpSessionRequest {
            session_id: 7,
            rank: rank as u32,
            num_workers: workers as u32,
            mac: self.mac_number(),
            ipv4: self.ip.into(),
            packet_size: size_code(bytes).into(),
            ..Default::default()
        }
    }

    /// A stock RDMA worker's registration, with one queue pair and one packet in a message.
    pub fn rdma_session(&self, rank: usize, workers: usize, bytes: usize) -> RdmaSessionRequest {
        RdmaSessionRequest {
            session_id: 7,
            rank: rank as u32,
            num_workers: workers as u32,
            mac: self.mac_number(),
            ipv4: self.ip.into(),
            rkey: 0x1000 + rank as u32,
            packet_size: size_code(bytes).into(),
            message_size: bytes as u32,
            qpns: vec![0x100],
            psns: vec![0],
            ..Default::default()
        }
    }
}

pub fn size_code(bytes: usize) -> u8 {
    (bytes / 128).ilog2() as u8
}

/// The UDP payload of a SwitchML request or reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub job_number: u8,
    pub tsi: u32,
    pub slot: u16,
    pub set: u8,
    pub exponents: [i8; 2],
    pub values: Vec<i32>,
}

impl Block {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0x10 | size_code(4 * self.values.len()), self.job_number];
        bytes.extend(self.tsi.to_le_bytes());
        bytes.extend((u16::from(self.set) << 15 | self.slot).to_be_bytes());
        bytes.extend(self.exponents.map(i8::cast_unsigned));
        bytes.extend(self.values.iter().flat_map(|value| value.to_be_bytes()));
        bytes
    }
}

/// The UDP payload of a UC RDMA WRITE packet, without its ICRC.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Write {
    pub opcode: u8,
    pub qpn: u32,
    pub psn: u32,
    /// The RETH's address, rkey and length.
    pub reth: Option<(u64, u32, u32)>,
    pub immediate: Option<[u8; 4]>,
    pub values: Vec<i32>,
}

impl Write {
    pub const FIRST: u8 = 0x26;
    pub const MIDDLE: u8 = 0x27;
    pub const LAST: u8 = 0x28;
    pub const LAST_IMMEDIATE: u8 = 0x29;
    pub const ONLY: u8 = 0x2a;
    pub const ONLY_IMMEDIATE: u8 = 0x2b;

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![self.opcode, 0x40, 0xff, 0xff];
        bytes.extend(self.qpn.to_be_bytes());
        bytes.extend((self.psn & 0xff_ffff).to_be_bytes());
        if let Some((address, rkey, length)) = self.reth {
            bytes.extend(address.to_be_bytes());
            bytes.extend(rkey.to_be_bytes());
            bytes.extend(length.to_be_bytes());
        }
        bytes.extend(self.immediate.into_iter().flatten());
        bytes.extend(self.values.iter().flat_map(|value| value.to_be_bytes()));
        bytes
    }
}

pub fn ethernet(from: Station, to: Station, ether_type: u16, payload: &[u8]) -> Vec<u8> {
    let tag = from.vlan.or(to.vlan).map_or(vec![], |tag| [[0x81, 0], tag.to_be_bytes()].concat());
    [&to.mac[..], &from.mac, &tag, &ether_type.to_be_bytes(), payload].concat()
}

fn ipv4_header(from: Station, to: Station, protocol: IpNumber, len: usize) -> Ipv4Header {
    let header = Ipv4Header::new(len as u16, 64, protocol, from.ip.octets(), to.ip.octets());
    Ipv4Header { dont_fragment: false, ..header.unwrap() }
}

fn ipv4_packet(mut header: Ipv4Header, payload: &[u8]) -> Vec<u8> {
    header.header_checksum = header.calc_header_checksum();
    [&header.to_bytes(), payload].concat()
}

fn datagram((source, destination): (u16, u16), payload: &[u8]) -> Vec<u8> {
    let header = UdpHeader::without_ipv4_checksum(source, destination, payload.len()).unwrap();
    [&header.to_bytes(), payload].concat()
}

pub fn ipv4(from: Station, to: Station, protocol: IpNumber, payload: &[u8]) -> Vec<u8> {
    let packet = ipv4_packet(ipv4_header(from, to, protocol, payload.len()), payload);
    ethernet(from, to, EtherType::IPV4.0, &packet)
}

/// `ports` are the source and the destination.
pub fn udp(from: Station, to: Station, ports: (u16, u16), payload: &[u8]) -> Vec<u8> {
    ipv4(from, to, IpNumber::UDP, &datagram(ports, payload))
}

/// A RoCEv2 frame: `payload`, from the BTH on, and its ICRC.
pub fn roce(from: Station, to: Station, source_port: u16, payload: &[u8]) -> Vec<u8> {
    let datagram = datagram((source_port, ROCE_PORT), &[payload, &[0; 4]].concat());
    let mut header = ipv4_header(from, to, IpNumber::UDP, datagram.len());
    (header.ecn, header.identification, header.dont_fragment) = (2.try_into().unwrap(), 1, true);
    let mut packet = ipv4_packet(header, &datagram);
    packet.truncate(packet.len() - 4);
    packet.extend(icrc(&packet));
    ethernet(from, to, EtherType::IPV4.0, &packet)
}

/// A congestion notification for the queue pair `qpn`, as a ConnectX makes it.
pub fn cnp(from: Station, to: Station, source_port: u16, qpn: u32) -> Vec<u8> {
    let payload = [&[0x81, 0, 0xff, 0xff, 0x40][..], &qpn.to_be_bytes()[1..], &[0; 20]].concat();
    with_tos(&roce(from, to, source_port, &payload), 48, 2)
}

/// An IPv4 frame with another DSCP and ECN code. An ICRC covers neither.
pub fn with_tos(frame: &[u8], dscp: u8, ecn: u8) -> Vec<u8> {
    let (link, packet) = frame.split_at(if frame[12..14] == [0x81, 0] { 18 } else { 14 });
    let (mut header, payload) = Ipv4Header::from_slice(packet).unwrap();
    (header.dscp, header.ecn) = (dscp.try_into().unwrap(), ecn.try_into().unwrap());
    [link, &ipv4_packet(header, payload)].concat()
}

/// The ICRC of an IPv4 packet that does not have one yet.
pub fn icrc(packet: &[u8]) -> [u8; 4] {
    let mut masked = [&[0xff; 8], packet].concat();
    for at in [1, 8, 10, 11, 26, 27, 32] {
        masked[8 + at] = 0xff;
    }
    crc32fast::hash(&masked).to_le_bytes()
}

/// A broadcast that asks for the MAC of `wanted`.
pub fn arp_request(from: Station, wanted: Ipv4Addr) -> Vec<u8> {
    let target = Station { mac: [0; 6], ip: wanted, vlan: None };
    let everyone = Station { mac: [0xff; 6], ..target };
    ethernet(from, everyone, EtherType::ARP.0, &arp(ArpOperation::REQUEST, from, target))
}

pub fn arp_reply(from: Station, to: Station) -> Vec<u8> {
    ethernet(from, to, EtherType::ARP.0, &arp(ArpOperation::REPLY, from, to))
}

fn arp(operation: ArpOperation, from: Station, to: Station) -> Vec<u8> {
    let (hardware, protocol) = (ArpHardwareId::ETHERNET, EtherType::IPV4);
    let (from_ip, to_ip) = (from.ip.octets(), to.ip.octets());
    let packet =
        ArpPacket::new(hardware, protocol, operation, &from.mac, &from_ip, &to.mac, &to_ip);
    packet.unwrap().to_bytes().to_vec()
}

/// A UDP frame, taken apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub from: Station,
    pub to: Station,
    /// The source port and the destination port.
    pub ports: (u16, u16),
    pub payload: Vec<u8>,
}

impl Datagram {
    /// `None` unless `frame` is well-formed UDP over IPv4. Checksums are not looked at.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let sliced = SlicedPacket::from_ethernet(frame).ok()?;
        let (LinkSlice::Ethernet2(link), NetSlice::Ipv4(ip), TransportSlice::Udp(udp)) =
            (sliced.link?, sliced.net?, sliced.transport?)
        else {
            return None;
        };
        let tagged = link.ether_type() == EtherType::VLAN_TAGGED_FRAME;
        let vlan = tagged.then(|| u16::from_be_bytes([frame[14], frame[15]]));
        Some(Self {
            from: Station { mac: link.source(), ip: ip.header().source_addr(), vlan },
            to: Station { mac: link.destination(), ip: ip.header().destination_addr(), vlan },
            ports: (udp.source_port(), udp.destination_port()),
            payload: udp.payload().to_vec(),
        })
    }

    /// As [`Datagram::parse`], for a frame that must have the switch's headers exactly: lengths,
    /// flags, checksum and, for RoCE, the ICRC.
    #[track_caller]
    pub fn from_switch(frame: &[u8]) -> Self {
        let parsed = Self::parse(frame).unwrap_or_else(|| panic!("not UDP: {frame:02x?}"));
        let Self { from, to, ports, ref payload } = parsed;
        let rebuilt = match ports {
            (source, ROCE_PORT) => roce(from, to, source, &payload[..payload.len() - 4]),
            _ => udp(from, to, ports, payload),
        };
        assert_eq!(frame, rebuilt, "a header or the ICRC is not what the switch should send");
        parsed
    }
}

pub fn read_pcap(path: impl AsRef<Path>) -> Vec<Vec<u8>> {
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    std::iter::from_fn(|| Some(reader.next_packet()?.unwrap().data.to_vec())).collect()
}
