//! This host's end of the path to the switch.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    path::Path,
    sync::Arc,
};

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
pub struct Attachment<Ip = IpAddr> {
    interfaces: Arc<Interfaces>,
    pub interface: Interface,
    /// Whether the options name `interface`.
    is_named: bool,
    pub ip: Ip,
    /// Whether the kernel has `ip`, and so answers ARP for it.
    pub is_kernel_address: bool,
}

impl Attachment {
    /// Takes the interface and the address that are given, and the rest from the route to `peer`.
    pub fn find(named: Option<&str>, ip: Option<IpAddr>, peer: IpAddr) -> Result<Self, Error> {
        let peer = peer.to_canonical();
        if matches!(peer, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
            return Err(Error::Invalid(format!(
                "{peer} is link-local, and no share can have such an address: use one that has \
                 a route, as from fd00::/8"
            )));
        }
        ip.map_or(Ok(()), |ip| check_versions(ip, peer))?;
        Self::find_with(named, ip, peer, |ip| Some(ip).filter(|ip| ip.is_ipv4() == peer.is_ipv4()))
    }
}

impl Attachment<Ipv4Addr> {
    /// The same for the Tofino's format and RoCE. A Tofino's controller may be a `peer` with IPv6.
    pub fn find_ipv4(named: Option<&str>, ip: Option<IpAddr>, peer: IpAddr) -> Result<Self, Error> {
        ip.map(require_ipv4).transpose()?;
        Self::find_with(named, ip, peer.to_canonical(), |ip| require_ipv4(ip).ok())
    }
}

impl<Ip: Into<IpAddr> + Copy> Attachment<Ip> {
    /// `admit` takes the addresses of one version of IP.
    fn find_with(
        named: Option<&str>,
        ip: Option<IpAddr>,
        peer: IpAddr,
        admit: impl Fn(IpAddr) -> Option<Ip>,
    ) -> Result<Self, Error> {
        let interfaces = Interfaces::read().map_err(failed_to("list the interfaces"))?;
        let owner_of = |ip| interfaces.list.iter().find(|interface| has_address(interface, ip));
        let interface = match (named, ip.and_then(owner_of)) {
            (Some(name), _) => interfaces.find(name).map_err(|_| {
                Error::Invalid(format!("there is no interface {name:?}: `ip link` lists them"))
            })?,
            (None, Some(owner)) => owner,
            (None, None) => owner_of(source_towards(peer)?).ok_or_else(|| {
                Error::Invalid(format!("cannot tell which interface leads to {peer}: name it"))
            })?,
        };
        let routed = source_towards(peer).ok().filter(|&ip| has_address(interface, ip));
        let own = interface.nets().map(|net| net.addr());
        let ip = ip.into_iter().chain(routed).chain(own).find_map(&admit).ok_or_else(|| {
            let version = if admit(Ipv4Addr::LOCALHOST.into()).is_some() { 4 } else { 6 };
            Error::Invalid(format!("{:?} has no IPv{version} address: give it one", interface.name))
        })?;
        Ok(Self {
            interface: interface.clone(),
            is_named: named.is_some(),
            ip,
            is_kernel_address: owner_of(ip.into()).is_some(),
            interfaces: Arc::new(interfaces),
        })
    }

    pub fn route(&self, to: IpAddr) -> Route {
        Route {
            to,
            from: self.ip.into(),
            mac: self.interface.mac.to_u64(),
            mtu: self.interface.mtu,
        }
    }

    /// The address by which the kernel's routing rules know this rank, if they do.
    pub fn source(&self) -> Option<IpAddr> {
        self.is_kernel_address.then_some(self.ip.into())
    }

    /// The interface by which the kernel sends this rank's datagrams, unless another was named.
    ///
    /// Binding the sockets to the named one would not do: they would miss the replies that ARP
    /// draws to another NIC, and so would a host with strict reverse-path filtering.
    pub fn egress(&self, switch: IpAddr) -> Result<&Interface, Error> {
        check_versions(self.ip.into(), switch)?;
        let named = &self.interface;
        let route = match KernelRoute::find(switch, self.source(), None) {
            // A sandbox such as gVisor does not tell, but a socket still finds a route missing.
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                return route_to(switch, self.source()).map(|_| named);
            }
            route => route.map_err(no_route(switch))?,
        };
        let egress = self.interfaces.by_index(route.interface).unwrap_or(named);
        if !self.is_named || route.is_local || egress.index == named.index {
            return Ok(egress);
        }
        let is_neighbour = named.nets().any(|subnet| subnet.contains(&switch));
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
pub fn route_to(peer: IpAddr, source: Option<IpAddr>) -> Result<UdpSocket, Error> {
    let any =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    UdpSocket::bind((source.unwrap_or(any), 0))
        .and_then(|socket| socket.connect((peer, *switchml::PORTS.start())).map(|()| socket))
        .map_err(no_route(peer))
}

/// Returns a function for `map_err` that reports a failed route lookup.
pub fn no_route(switch: IpAddr) -> impl FnOnce(io::Error) -> Error {
    move |cause| failed_to(&format!("find a route to the switch at {switch}"))(cause)
}

pub fn require_ipv4(ip: IpAddr) -> Result<Ipv4Addr, Error> {
    match ip {
        IpAddr::V4(ip) => Ok(ip),
        IpAddr::V6(ip) => Err(Error::Invalid(format!(
            "RoCE and the Tofino's format need IPv4, not {ip}: give the daemon and the ranks \
             IPv4 addresses, or use the native protocol over UDP"
        ))),
    }
}

fn check_versions(own: IpAddr, peer: IpAddr) -> Result<(), Error> {
    if own.is_ipv4() == peer.is_ipv4() {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "this rank sends from {own}, and so cannot reach {peer}: give both addresses of one \
         version of IP"
    )))
}

fn has_address(interface: &Interface, ip: IpAddr) -> bool {
    interface.nets().any(|net| net.addr() == ip || interface.is_loopback && net.contains(&ip))
}

fn source_towards(peer: IpAddr) -> Result<IpAddr, Error> {
    route_to(peer, None)?.local_addr().map(|local| local.ip()).map_err(no_route(peer))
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
