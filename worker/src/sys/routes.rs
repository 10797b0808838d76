//! This host's end of the path to the switch.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    path::Path,
    sync::Arc,
};

use nix::sys::socket::{getsockopt, sockopt};
use swml_io::{interface::Interface, interfaces::Interfaces, route::KernelRoute};
use swml_wire::switchml;

use swml_worker_core::{Error, failed_to, membership::Route};

/// Drivers that may hand a merged datagram to another guest, or to their host, as it is.
const PARAVIRTUAL_DRIVERS: [&str; 4] = ["virtio_net", "vif", "hv_netvsc", "vmxnet3"];
/// Kinds of interface that send everything through those below them. A bridge or a macvlan may
/// also deliver to this host.
const PASS_THROUGH_KINDS: [&str; 3] = ["bond", "team", "vlan"];

/// The interface and the address with which this rank reaches the switch.
#[derive(Clone)]
pub struct Attachment {
    interfaces: Arc<Interfaces>,
    pub interface: Interface,
    /// Whether the options name `interface`.
    is_named: bool,
    pub ip: Ipv4Addr,
    /// Whether the kernel has `ip`, and so answers ARP for it.
    pub is_kernel_address: bool,
}

impl Attachment {
    /// Takes the interface and the address that are given, and the rest from the route to `peer`.
    pub fn find(named: Option<&str>, ip: Option<Ipv4Addr>, peer: IpAddr) -> Result<Self, Error> {
        let interfaces = Interfaces::read().map_err(failed_to("list the interfaces"))?;
        let owner_of = |ip| interfaces.list.iter().find(|interface| has_address(interface, ip));
        let interface = match (named, ip.and_then(owner_of)) {
            (Some(name), _) => interfaces.find(name).map_err(|_| {
                Error::Invalid(format!("there is no interface {name:?}: `ip link` lists them"))
            })?,
            (None, Some(owner)) => owner,
            (None, None) => owner_of(source_towards(peer)?).ok_or_else(no_ipv4)?,
        };
        let Interface { name, ipv4, .. } = interface;
        let routed = source_towards(peer).ok().filter(|&ip| has_address(interface, ip));
        let ip = ip.or(routed).or(ipv4.first().map(|net| net.addr()));
        let ip =
            ip.ok_or_else(|| Error::Invalid(format!("{name:?} has no IPv4 address: give it one")))?;
        Ok(Self {
            interface: interface.clone(),
            is_named: named.is_some(),
            ip,
            is_kernel_address: owner_of(ip).is_some(),
            interfaces: Arc::new(interfaces),
        })
    }

    pub fn route(&self, to: Ipv4Addr) -> Route {
        Route { to, from: self.ip, mac: self.interface.mac.to_u64(), mtu: self.interface.mtu }
    }

    /// The address by which the kernel's routing rules know this rank, if they do.
    pub fn source(&self) -> Option<Ipv4Addr> {
        self.is_kernel_address.then_some(self.ip)
    }

    /// The interface by which the kernel sends this rank's datagrams, unless another was named.
    ///
    /// Binding the sockets to the named one would not do: they would miss the replies that ARP
    /// draws to another NIC, and so would a host with strict reverse-path filtering.
    pub fn egress(&self, switch: Ipv4Addr) -> Result<&Interface, Error> {
        let route = KernelRoute::find(switch, self.source(), None).map_err(no_route(switch))?;
        let named = &self.interface;
        let egress = self.interfaces.by_index(route.interface).unwrap_or(named);
        if !self.is_named || route.is_local || egress.index == named.index {
            return Ok(egress);
        }
        let is_neighbour = named.ipv4.iter().any(|subnet| subnet.contains(&switch));
        Err(Error::Invalid(format!(
            "the routing table sends this rank's packets for the switch at {switch} through {0}, \
             not {1}: name {0} as the interface, or run `ip route replace {switch}{2} dev {3}`",
            egress.name,
            named.name,
            if is_neighbour { "" } else { " via ROUTER" },
            named.quoted_name(),
        )))
    }

    /// Whether what `egress` sends reaches a wire, and so is cut into frames on the way.
    pub fn reaches_wire(&self, egress: &Interface) -> bool {
        sends_only_through(&self.interfaces, egress, &is_physical)
    }
}

fn sends_only_through(
    interfaces: &Interfaces,
    interface: &Interface,
    is_nic: &dyn Fn(&Interface) -> bool,
) -> bool {
    if !PASS_THROUGH_KINDS.iter().any(|kind| interface.is(kind)) {
        return is_nic(interface);
    }
    let below = interfaces.below(interface);
    !below.is_empty() && below.iter().all(|lower| sends_only_through(interfaces, lower, is_nic))
}

fn is_physical(interface: &Interface) -> bool {
    let device = Path::new("/sys/class/net").join(&interface.name);
    // In a network namespace, /sys may describe another interface of the same name.
    let mac = fs::read_to_string(device.join("address")).ok().and_then(|mac| mac.parse().ok());
    mac == Some(interface.mac)
        && fs::read_link(device.join("device/driver"))
            .is_ok_and(|driver| !PARAVIRTUAL_DRIVERS.iter().any(|name| driver.ends_with(name)))
}

/// A socket that sends nothing, and only asks the routing table about `peer`.
pub fn route_to(peer: Ipv4Addr, source: Option<Ipv4Addr>) -> Result<UdpSocket, Error> {
    UdpSocket::bind((source.unwrap_or(Ipv4Addr::UNSPECIFIED), 0))
        .and_then(|socket| socket.connect((peer, *switchml::PORTS.start())).map(|()| socket))
        .map_err(no_route(peer))
}

/// The MTU that the kernel knows for the route of a connected socket.
pub fn mtu_of(socket: &UdpSocket) -> Result<usize, Error> {
    Ok(getsockopt(socket, sockopt::IpMtu).map_err(failed_to("read the MTU"))? as usize)
}

/// Returns a function for `map_err` that reports a failed route lookup.
pub fn no_route(switch: Ipv4Addr) -> impl FnOnce(std::io::Error) -> Error {
    move |cause| failed_to(&format!("find a route to the switch at {switch}"))(cause)
}

fn has_address(interface: &Interface, ip: Ipv4Addr) -> bool {
    interface.ipv4.iter().any(|net| net.addr() == ip || interface.is_loopback && net.contains(&ip))
}

fn source_towards(peer: IpAddr) -> Result<Ipv4Addr, Error> {
    let IpAddr::V4(peer) = peer.to_canonical() else { return Err(no_ipv4()) };
    match route_to(peer, None)?.local_addr().map(|local| local.ip()) {
        Ok(IpAddr::V4(ip)) => Ok(ip),
        _ => Err(no_ipv4()),
    }
}

fn no_ipv4() -> Error {
    Error::Invalid("cannot tell which IPv4 address leads to the switch: name the interface".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bonds_and_vlans_reach_a_wire_if_all_below_them_do() {
        let template = Interface::find("lo").unwrap();
        // The kind, the master, the parent, and the answer. An interface's index is its row.
        let rows = [
            (None, Some(2), None, true),
            (None, Some(2), None, true),
            (Some("bond"), None, None, true),
            (Some("vlan"), None, Some(2), true),
            (Some("macvlan"), None, Some(2), false),
            (None, Some(7), None, true),
            (Some("veth"), Some(7), None, false),
            (Some("bond"), None, None, false),
            (Some("vlan"), None, None, false),
        ];
        let interfaces = (0..).zip(rows).map(|(index, (kind, master, parent, _))| {
            let mut interface = template.clone();
            (interface.index, interface.kind) = (index, kind.map(String::from));
            (interface.master, interface.parent) = (master, parent);
            interface
        });
        let interfaces = Interfaces { list: interfaces.collect() };
        for (interface, (.., expected)) in interfaces.list.iter().zip(rows) {
            let answer = sends_only_through(&interfaces, interface, &|nic| nic.kind.is_none());
            assert_eq!(answer, expected, "row {}", interface.index);
        }
    }
}
