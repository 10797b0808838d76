//! How a host's interfaces are stacked on each other, and which addresses they hold.
//!
//! A bond or a bridge is *above* its members, and a VLAN above its parent. A frame that arrives on
//! an interface goes on to those above it, unless a port has taken it.

use std::{
    io::{self, Read},
    net::{IpAddr, Ipv4Addr},
};

use socket2::Socket;
use swml_wire::MacAddr;

use crate::{OpenError, interface::Interface, netlink, route::KernelRoute};

/// The interfaces of the calling thread's network namespace, as they were when it was read.
pub struct Interfaces {
    pub list: Vec<Interface>,
}

impl Interfaces {
    pub fn read() -> io::Result<Self> {
        Interface::all().map(|list| Self { list })
    }

    /// Finds an interface by name. It takes alternative names too, as `ip` and `ethtool` do.
    pub fn find(&self, name: &str) -> Result<&Interface, OpenError> {
        Interface::named(&self.list, name)
    }

    pub fn by_index(&self, index: u32) -> Option<&Interface> {
        self.list.iter().find(|interface| interface.index == index)
    }

    /// An interface that has the address `ip`.
    pub fn holder(&self, ip: impl Into<IpAddr> + Copy) -> Option<&Interface> {
        self.list.iter().find(|interface| interface.holds(ip))
    }

    /// The bond or bridge that `interface` is a member of.
    pub fn master(&self, interface: &Interface) -> Option<&Interface> {
        // A VRF only chooses a routing table.
        self.by_index(interface.master?).filter(|master| !master.is("vrf"))
    }

    /// `interface` itself, and then everything above it.
    pub fn stack<'a>(&'a self, interface: &'a Interface) -> Vec<&'a Interface> {
        let children = self.list.iter().filter(|it| it.parent == Some(interface.index));
        let above = self.master(interface).into_iter().chain(children);
        std::iter::once(interface).chain(above.flat_map(|upper| self.stack(upper))).collect()
    }

    /// Whether frames that arrive on `lower` can go on to `upper`, or the two are the same.
    pub fn leads_to(&self, lower: &Interface, upper: &Interface) -> bool {
        self.stack(lower).iter().any(|interface| interface.index == upper.index)
    }

    /// The interfaces directly below `interface`.
    pub fn below(&self, interface: &Interface) -> Vec<&Interface> {
        let is_below = |lower: &&Interface| {
            lower.master == Some(interface.index) || interface.parent == Some(lower.index)
        };
        self.list.iter().filter(is_below).collect()
    }

    /// The NICs at the bottom of a bond, bridge or VLAN. For a NIC, that is the NIC itself.
    pub fn receiving_devices<'a>(&'a self, interface: &'a Interface) -> Vec<&'a Interface> {
        match &self.below(interface)[..] {
            [] => vec![interface],
            below => below.iter().flat_map(|lower| self.receiving_devices(lower)).collect(),
        }
    }

    /// Why native XDP on `interface` would attach and yet deliver nothing, if it would.
    pub fn needs_generic_xdp(&self, interface: &Interface) -> Option<String> {
        // Hyper-V's synthetic NIC has no kind, and is the master of its virtual function.
        let has_virtual_function = interface.kind.is_none() && !self.below(interface).is_empty();
        (interface.is("bond") || interface.is("team") || has_virtual_function).then(|| {
            format!(
                "{} passes native XDP on to its members, whose frames its own sockets cannot take",
                interface.name
            )
        })
    }

    /// The MAC with which the kernel answers an ARP request for `ip` that arrives on `interface`.
    pub fn answering_mac(&self, interface: &Interface, ip: IpAddr) -> MacAddr {
        let holder = self.stack(interface).into_iter().find(|upper| upper.holds(ip));
        let masters = std::iter::successors(Some(interface), |lower| self.master(lower));
        holder.or(masters.last()).unwrap_or(interface).mac
    }

    /// The addresses at which the host may be reached through `interface`: all that it has, those of
    /// this interface first, or none if nothing that is stacked on it has been given one.
    pub fn addresses_behind(&self, interface: &Interface) -> Vec<IpAddr> {
        let own: Vec<_> = self.stack(interface).into_iter().flat_map(Interface::ips).collect();
        if own.iter().all(|ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())) {
            return Vec::new();
        }
        let all = self.list.iter().flat_map(Interface::ips);
        let others: Vec<_> = all.filter(|ip| !ip.is_loopback() && !own.contains(ip)).collect();
        [own, others].concat()
    }

    /// The interface on whose link the host has `ip` as a neighbour, with no router between.
    pub fn link_to(&self, ip: Ipv4Addr) -> Option<&Interface> {
        let route = KernelRoute::find(ip.into(), None, None).ok()?;
        self.by_index(route.interface).filter(|_| route.router.is_none())
    }
}

/// Tells when the host's interfaces or addresses have changed, so that [`Interfaces`] is read only then.
pub struct InterfaceChanges(Option<Socket>);

impl InterfaceChanges {
    pub fn subscribe() -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        match netlink::subscribe(groups as u32) {
            // gVisor has no notices, and a sandbox's interfaces stay as they are.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(Self(None)),
            socket => socket.map(Some).map(Self),
        }
    }

    /// Whether anything has changed since the last call. It does not wait.
    pub fn take(&mut self) -> bool {
        let Some(socket) = &mut self.0 else { return false };
        let mut has_changed = false;
        // The other error says that notices overflowed the socket, which is a change too.
        while !socket.read(&mut [0]).is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock) {
            has_changed = true;
        }
        has_changed
    }
}
