//! Set-ups of a host in which a port opens, and yet some workers' frames miss it.

use std::{fmt, fs, net::Ipv4Addr};

use crate::{Backend, LinkState, ethtool::Ethtool, interface::Interface, interfaces::Interfaces};

/// A set-up that loses frames, with its fix. `swml serve` logs these, and `swml doctor` lists them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hazard {
    /// The name of the check in `swml doctor`.
    pub check: &'static str,
    pub detail: String,
    /// Shell commands, in order. Where the fix is a flag, `detail` names it.
    pub fix: Vec<String>,
}

impl fmt::Display for Hazard {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.detail)?;
        match &self.fix[..] {
            [] => Ok(()),
            commands => write!(out, ": run `{}`", commands.join("; ")),
        }
    }
}

impl Interfaces {
    /// The hazards of a port on `port`. `ip` is the switch's address, by default the port's own.
    pub fn hazards(&self, port: &Interface, backend: Backend, ip: Option<Ipv4Addr>) -> Vec<Hazard> {
        // Sockets get a datagram whichever way it comes in.
        if backend == Backend::Udp {
            return Vec::new();
        }
        let ip = ip.or(port.ipv4.first().map(|subnet| subnet.addr()));
        let hazards = [
            self.membership(port),
            ip.and_then(|ip| self.siblings(port, ip)),
            (backend == Backend::AfXdp).then(|| self.hidden_tags(port)).flatten(),
            ip.and_then(|ip| self.address_elsewhere(port, ip).or_else(|| self.arp_flux(port, ip))),
        ];
        hazards.into_iter().flatten().collect()
    }

    /// What `swml serve` and `swml doctor` say of a port that has no address for `backend`.
    pub fn why_no_address(&self, port: &Interface, backend: Backend) -> String {
        let (name, is_raw) = (&port.name, backend != Backend::Udp);
        let lacks = format!("{name} has no {}address", if is_raw { "IPv4 " } else { "" });
        match self.stack(port).into_iter().find(|upper| upper.nets_for(backend).next().is_some()) {
            Some(Interface { name: upper, .. }) => {
                format!("{lacks}, but {upper} above it has: use --interface {upper}")
            }
            None if port.nets().next().is_some() => format!(
                "{lacks}, and the {backend} back end does not serve IPv6: use --backend udp, or \
                 give the switch an IPv4 address with --ip ADDRESS"
            ),
            None if is_raw => format!("{lacks}: give the switch one with --ip ADDRESS"),
            None => format!("{lacks} that workers can send to: add one with `ip address add`"),
        }
    }

    fn membership(&self, port: &Interface) -> Option<Hazard> {
        let master = self.master(port).filter(|master| self.below(master).len() > 1)?;
        let detail = format!(
            "{0} is a member of {1}, and frames that arrive on its other members do not reach the \
             switch: use --interface {1}",
            port.name, master.name
        );
        Some(Hazard { check: "stacking", detail, fix: Vec::new() })
    }

    /// A macvlan or an ipvlan passes frames to the others on its parent directly.
    fn siblings(&self, port: &Interface, ip: Ipv4Addr) -> Option<Hazard> {
        let mut above = self.stack(port).into_iter().skip(1);
        let holder = &above.find(|it| it.holds(ip) && (it.is("macvlan") || it.is("ipvlan")))?.name;
        let detail = format!(
            "{ip} is on {holder}, so frames from containers that share {} with it do not reach the \
             switch: for workers there, use --interface {holder}",
            port.name
        );
        Some(Hazard { check: "stacking", detail, fix: Vec::new() })
    }

    /// XDP cannot see a tag that is kept beside the frame, so replies would leave without one.
    fn hidden_tags(&self, port: &Interface) -> Option<Hazard> {
        let vlan = &self.stack(port).into_iter().skip(1).find(|upper| upper.is("vlan"))?.name;
        let devices = self.receiving_devices(port);
        let strips = |device: &&&Interface| {
            Ethtool::open(&device.name).is_ok_and(|ethtool| ethtool.offloads().strips_vlan)
        };
        let stripping: Vec<_> = devices.iter().filter(strips).collect();
        let mut detail = format!(
            "VLAN offload on {} hides tags from XDP, so workers on {vlan} get no replies. Use \
             --interface {vlan} or --backend af-packet, or turn the offload off",
            stripping.first()?.name
        );
        if stripping.iter().any(|device| device.is("veth")) {
            detail += " here and, with `ethtool -K PEER txvlan off`, at the veth's other end";
        }
        let fix = stripping
            .iter()
            .map(|device| format!("ethtool -K {} rxvlan off", device.quoted_name()));
        Some(Hazard { check: "vlan", detail, fix: fix.collect() })
    }

    /// Whether frames that arrive on `other` would miss a port on `port`.
    fn is_apart(&self, port: &Interface, other: &Interface) -> bool {
        let is_stacked = self.leads_to(port, other) || self.leads_to(other, port);
        !(other.is_loopback || other.is("dummy") || is_stacked)
    }

    fn address_elsewhere(&self, port: &Interface, ip: Ipv4Addr) -> Option<Hazard> {
        let mut holders = self.list.iter().filter(|interface| interface.holds(ip));
        let holder = &self.holder(ip).filter(|_| holders.all(|it| self.is_apart(port, it)))?.name;
        let detail = format!(
            "{ip} is the host's address on {holder}, and frames that arrive there do not reach the \
             switch on {}: use --interface {holder}, or give --ip an unused address",
            port.name
        );
        Some(Hazard { check: "address", detail, fix: Vec::new() })
    }

    /// By default Linux answers ARP for any of its addresses on any of its interfaces.
    fn arp_flux(&self, port: &Interface, ip: Ipv4Addr) -> Option<Hazard> {
        self.holder(ip)?;
        let may_answer = |other: &&Interface| {
            let setting = |key| ipv4_setting(&other.name, key);
            let is_silent =
                matches!(setting("arp_ignore"), 1 | 2 | 8) && setting("arp_announce") == 2;
            // Nothing tells which segment a NIC without an address is plugged into.
            let is_spare = other.kind.is_none()
                && other.ipv4.is_empty()
                && self.stack(other).len() == 1
                && setting("rp_filter") == 0;
            other.link == LinkState::Up
                && (is_spare || other.ipv4.iter().any(|subnet| subnet.contains(&ip)))
                && other.is_ethernet
                && self.is_apart(port, other)
                && !is_silent
                && setting("arp_filter") == 0
        };
        let Interface { name: other, ipv4, .. } = self.list.iter().find(may_answer)?;
        let relation = if ipv4.is_empty() { "may be on the segment" } else { "is in the subnet" };
        let detail = format!(
            "{other} {relation} of {ip} too and may answer ARP for it, so that workers send \
             to {other} and not to {}. Have each answer only for its own address",
            port.name
        );
        let fix = "sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2";
        Some(Hazard { check: "arp", detail, fix: vec![fix.into()] })
    }
}

/// For these settings, the kernel uses the larger of an interface's own value and that of `all`.
fn ipv4_setting(interface: &str, key: &str) -> u8 {
    let read = |scope| fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{scope}/{key}")).ok();
    let values =
        ["all", interface].into_iter().filter_map(|scope| read(scope)?.trim().parse().ok());
    values.max().unwrap_or(0)
}
