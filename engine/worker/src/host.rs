//! This host's end of the path to the switch.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    path::Path,
};

use swml_io::interface::Interface;
use swml_wire::{MacAddr, switchml};

use crate::{Error, Options, error::failed_to};

/// Drivers that may hand a merged datagram to another guest, or to their host, as it is.
const PARAVIRTUAL_DRIVERS: [&str; 4] = ["virtio_net", "vif", "hv_netvsc", "vmxnet3"];

#[derive(Clone, Debug)]
pub struct Attachment {
    pub interface: String,
    pub mac: MacAddr,
    pub ip: Ipv4Addr,
    /// Whether the kernel has `ip`, and so answers ARP for it.
    pub is_kernel_address: bool,
}

impl Attachment {
    /// Takes what the options say, and the rest from the route to `peer`.
    pub fn find(options: &Options, peer: IpAddr) -> Result<Self, Error> {
        let all = Interface::all().map_err(failed_to("list the interfaces"))?;
        let owner_of = |ip| all.iter().find(|interface| has_address(interface, ip));
        let interface = match (&options.interface, options.ip.and_then(owner_of)) {
            (Some(name), _) => all.iter().find(|one| one.name == *name).ok_or_else(|| {
                Error::Invalid(format!("there is no interface {name:?}: `ip link` lists them"))
            })?,
            (None, Some(owner)) => owner,
            (None, None) => owner_of(source_towards(peer)?).ok_or_else(no_ipv4)?,
        };
        let Interface { name, mac, ipv4, .. } = interface;
        let routed = source_towards(peer).ok().filter(|&ip| has_address(interface, ip));
        let ip = options.ip.or(routed).or(ipv4.first().map(|net| net.addr()));
        let ip =
            ip.ok_or_else(|| Error::Invalid(format!("{name:?} has no IPv4 address: give it one")))?;
        Ok(Self {
            interface: name.clone(),
            mac: *mac,
            ip,
            is_kernel_address: owner_of(ip).is_some(),
        })
    }

    /// Whether what is sent here reaches a wire, and so is cut into frames on the way.
    pub fn is_physical(&self) -> bool {
        let device = Path::new("/sys/class/net").join(&self.interface);
        // In a network namespace, /sys may describe another interface of the same name.
        let mac = fs::read_to_string(device.join("address")).ok().and_then(|mac| mac.parse().ok());
        mac == Some(self.mac)
            && fs::read_link(device.join("device/driver"))
                .is_ok_and(|driver| !PARAVIRTUAL_DRIVERS.iter().any(|name| driver.ends_with(name)))
    }
}

/// A socket that sends nothing, and only asks the routing table about `peer`.
pub fn route_to(peer: Ipv4Addr) -> Result<UdpSocket, Error> {
    UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))
        .and_then(|socket| socket.connect((peer, *switchml::PORTS.start())).map(|()| socket))
        .map_err(failed_to(&format!("find a route to the switch at {peer}")))
}

fn has_address(interface: &Interface, ip: Ipv4Addr) -> bool {
    interface.ipv4.iter().any(|net| net.addr() == ip || interface.is_loopback && net.contains(&ip))
}

fn source_towards(peer: IpAddr) -> Result<Ipv4Addr, Error> {
    let IpAddr::V4(peer) = peer.to_canonical() else { return Err(no_ipv4()) };
    match route_to(peer)?.local_addr().map(|local| local.ip()) {
        Ok(IpAddr::V4(ip)) => Ok(ip),
        _ => Err(no_ipv4()),
    }
}

fn no_ipv4() -> Error {
    Error::Invalid("cannot tell which IPv4 address leads to the switch: name the interface".into())
}
