//! The addresses of the ranks' sockets, as a switch sees them, and who gets a frame.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddrV4},
};

use fastrand::Rng;
use swml_wire::{Datagram, HeaderTemplate, MacAddr, Route, Transport, UdpPorts, switchml};

use super::{network::Owner, switch};
use crate::rank::SWITCH_MAC;

/// An owner has this many ports in a row.
const PORTS: u16 = 16;
const FIRST_PORT: u16 = 0x5000;

/// Ranks share hosts in pairs, as those in the Tofino's format do.
pub fn ip_of(rank: usize) -> Ipv4Addr {
    Ipv4Addr::new(198, 18, 0, rank as u8 / 2 + 1)
}

/// The simulated network has no IPv6.
pub fn ipv4(ip: IpAddr) -> Ipv4Addr {
    let IpAddr::V4(ip) = ip else { panic!("{ip} is not simulated") };
    ip
}

pub fn mac_of(ip: Ipv4Addr) -> MacAddr {
    MacAddr::from_u64(0x0200_0000_0000 | u64::from(ip.octets()[3]))
}

#[derive(Default)]
pub struct Hosts {
    owners: BTreeMap<u64, Owner>,
}

fn key(ip: Ipv4Addr, port: u16) -> u64 {
    u64::from(ip.to_bits()) << 16 | u64::from(port)
}

impl Hosts {
    pub fn bind_port(&mut self, owner: Owner, ip: Ipv4Addr, port: u16) {
        self.owners.insert(key(ip, port), owner);
    }

    /// Takes the lowest free ports, so that a later process gets an earlier one's stray frames.
    pub fn bind(&mut self, owner: Owner, ip: Ipv4Addr) -> SocketAddrV4 {
        let mut firsts = (FIRST_PORT..).step_by(PORTS.into());
        let first = firsts.find(|&port| !self.owners.contains_key(&key(ip, port))).unwrap();
        (first..first + PORTS).for_each(|port| self.bind_port(owner, ip, port));
        SocketAddrV4::new(ip, first)
    }

    /// Makes a mapping on one of a NAT's few addresses. Another rank may just have had it.
    pub fn map(&mut self, owner: Owner, rng: &mut Rng) -> SocketAddrV4 {
        self.bind(owner, Ipv4Addr::new(203, 0, 113, rng.u8(201..=202)))
    }

    pub fn unbind(&mut self, first: SocketAddrV4) {
        for port in first.port()..first.port() + PORTS {
            self.owners.remove(&key(*first.ip(), port));
        }
    }

    /// No checksum is looked at, since a switch that writes whole frames sets none for UDP.
    pub fn addressee(&self, frame: &[u8]) -> Option<Owner> {
        let Datagram { destination, ports, .. } = Datagram::in_frame(frame).ok()?;
        let owner = self.owners.get(&key(destination, ports.destination))?;
        (frame[..6] == mac_of(destination).0).then_some(*owner)
    }
}

/// Where a port is among those of its owner.
pub fn place_of(port: u16) -> u16 {
    port % PORTS
}

pub fn frame(from: SocketAddrV4, switch: usize, datagram: &[u8]) -> Vec<u8> {
    let route = Route {
        source_mac: mac_of(*from.ip()),
        destination_mac: SWITCH_MAC,
        vlan: None,
        source_ip: *from.ip(),
        destination_ip: switch::ip_of(switch),
        dscp: 0,
    };
    let ports = UdpPorts { source: from.port(), destination: *switchml::PORTS.start() };
    HeaderTemplate::new(&route, Transport::Udp).wrap(ports, datagram)
}
