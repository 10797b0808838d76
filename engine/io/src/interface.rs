//! The kernel's network interfaces and addresses, in the calling thread's namespace.

use std::{io, net::IpAddr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use swml_wire::MacAddr;

use crate::{
    Backend, LinkState, MAX_MTU, OpenError, PortInfo,
    error::During,
    netlink::{self, Netlink, attribute, u32_at},
};

const LINK_HEADER_LEN: usize = 16;
const ADDRESS_HEADER_LEN: usize = 8;
/// The kinds of interface that take their frames from a parent.
const CHILD_KINDS: [&str; 5] = ["vlan", "macvlan", "macvtap", "ipvlan", "macsec"];

/// An interface as it was when it was looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub altnames: Vec<String>,
    pub index: u32,
    pub mac: MacAddr,
    pub mtu: usize,
    /// The primary address comes first.
    pub ipv4: Vec<Ipv4Net>,
    /// Temporary addresses come last.
    pub ipv6: Vec<Ipv6Net>,
    /// Whether it has been brought up. It may still have no carrier.
    pub enabled: bool,
    pub link: LinkState,
    pub is_loopback: bool,
    /// Whether its frames have Ethernet headers, as those of loopback do too.
    pub is_ethernet: bool,
    /// The type of a virtual interface, such as `veth`.
    pub kind: Option<String>,
    /// The index of the bond, bridge or VRF that it is a member of.
    pub master: Option<u32>,
    /// The index of the interface that a VLAN or the like is on.
    pub parent: Option<u32>,
    /// How many receive queues it has room for.
    pub max_rx_queues: usize,
    pub(crate) losses: Losses,
}

/// An interface's counters of lost frames, since it was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Losses {
    pub errors: u64,
    pub dropped: u64,
    pub missed: u64,
    pub tx_errors: u64,
    pub tx_dropped: u64,
}

impl Interface {
    pub fn find(name: &str) -> Result<Self, OpenError> {
        Self::named(&Self::all().during("list the interfaces")?, name).cloned()
    }

    pub(crate) fn named<'a>(all: &'a [Self], name: &str) -> Result<&'a Self, OpenError> {
        let is_named = |it: &&Self| it.name == name || it.altnames.iter().any(|n| n == name);
        all.iter().find(is_named).ok_or_else(|| {
            let known = all.iter().map(|interface| interface.name.clone()).collect();
            OpenError::NoInterface { name: name.into(), known }
        })
    }

    pub fn all() -> io::Result<Vec<Self>> {
        let netlink = Netlink::open()?;
        let addresses = addresses(&netlink)?;
        let links =
            netlink.request(libc::RTM_GETLINK, libc::NLM_F_DUMP, &netlink::link_header(0, 0))?;
        let mut all: Vec<Self> = links.iter().filter_map(|link| Self::parse(link)).collect();
        for (index, address) in addresses {
            let owner = all.iter_mut().find(|interface| interface.index == index);
            match (owner, address) {
                (Some(owner), IpNet::V4(address)) => owner.ipv4.push(address),
                (Some(owner), IpNet::V6(address)) => owner.ipv6.push(address),
                (None, _) => {}
            }
        }
        Ok(all)
    }

    /// Whether it is a virtual interface of this kind.
    pub fn is(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }

    pub fn holds(&self, ip: impl Into<IpAddr>) -> bool {
        let ip = ip.into();
        self.ips().any(|own| own == ip)
    }

    /// The addresses that a share can have, those of IPv4 first. A link-local one of IPv6 is left
    /// out, since it means nothing without an interface, and each host has its own names for those.
    pub fn nets(&self) -> impl Iterator<Item = IpNet> {
        let ipv6 = self.ipv6.iter().filter(|net| !net.addr().is_unicast_link_local());
        self.ipv4.iter().map(|&net| net.into()).chain(ipv6.map(|&net| net.into()))
    }

    /// Those of them that `backend` can serve.
    pub fn nets_for(&self, backend: Backend) -> impl Iterator<Item = IpNet> {
        self.nets().filter(move |net| net.addr().is_ipv4() || backend == Backend::Udp)
    }

    pub(crate) fn ips(&self) -> impl Iterator<Item = IpAddr> {
        let ipv4 = self.ipv4.iter().map(|subnet| subnet.addr().into());
        ipv4.chain(self.ipv6.iter().map(|subnet| subnet.addr().into()))
    }

    /// The name as one word of a shell command.
    pub fn quoted_name(&self) -> String {
        shlex::try_quote(&self.name).expect("a name has no zero byte").into()
    }

    /// Whether its driver leaves interrupts off for a while after each poll.
    pub fn defers_interrupts(&self) -> bool {
        let read = |name| std::fs::read_to_string(format!("/sys/class/net/{}/{name}", self.name));
        let is_set = |name| read(name).is_ok_and(|value| value.trim() != "0");
        is_set("napi_defer_hard_irqs") && is_set("gro_flush_timeout")
    }

    /// Finds an interface that a port can open on.
    pub(crate) fn find_enabled(name: &str) -> Result<Self, OpenError> {
        let interface = Self::find(name)?;
        if interface.enabled {
            Ok(interface)
        } else {
            Err(OpenError::InterfaceDown(interface.name))
        }
    }

    /// Finds an interface that a raw back end can open on.
    pub(crate) fn find_ethernet(name: &str) -> Result<Self, OpenError> {
        let interface = Self::find_enabled(name)?;
        if interface.is_ethernet {
            Ok(interface)
        } else {
            Err(OpenError::NotEthernet(interface.name))
        }
    }

    /// The present state of an interface, without its addresses.
    pub(crate) fn by_index(netlink: &Netlink, index: u32) -> io::Result<Self> {
        let replies = netlink.request(libc::RTM_GETLINK, 0, &netlink::link_header(index, 0))?;
        replies.first().and_then(|link| Self::parse(link)).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// What a port on this interface reports, unless its back end knows better.
    pub(crate) fn port_info(&self, mode: &str, queues: usize, ring_size: usize) -> PortInfo {
        let name = self.name.clone();
        let no_carrier = format!("{name} has no carrier: check its cable, or bring its peer up");
        PortInfo {
            name,
            kernel_index: Some(self.index),
            mode: mode.into(),
            mac: self.mac,
            mtu: self.mtu.min(MAX_MTU),
            queues,
            ring_size,
            shares_frames: false,
            slower_because: None,
            features: Vec::new(),
            warnings: (self.link == LinkState::Down).then_some(no_carrier).into_iter().collect(),
        }
    }

    fn parse(message: &[u8]) -> Option<Self> {
        let (header, attributes) = message.split_at_checked(LINK_HEADER_LEN)?;
        let get = |kind| attribute(attributes, kind);
        let has = |flag: i32| u32_at(header, 8) & flag as u32 != 0;
        let hardware = u16::from_ne_bytes([header[2], header[3]]);
        let (statistics, _) = get(libc::IFLA_STATS64).unwrap_or(&[]).as_chunks();
        let statistic = |field: usize| statistics.get(field).map_or(0, |&n| u64::from_ne_bytes(n));
        let kind = get(libc::IFLA_LINKINFO).and_then(|info| attribute(info, libc::IFLA_INFO_KIND));
        let mac = get(libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok());
        let kind = kind.map(netlink::text);
        let number = |kind| get(kind).map(|value| u32_at(value, 0));
        // The index of a parent in another namespace means nothing here.
        let has_parent = kind.as_deref().is_some_and(|kind| CHILD_KINDS.contains(&kind))
            && get(libc::IFLA_LINK_NETNSID).is_none();
        let altnames = netlink::attributes(get(libc::IFLA_PROP_LIST).unwrap_or(&[]));
        Some(Self {
            name: netlink::text(get(libc::IFLA_IFNAME)?),
            altnames: altnames.map(|(_, name)| netlink::text(name)).collect(),
            index: u32_at(header, 4),
            mac: MacAddr(mac.unwrap_or_default()),
            mtu: number(libc::IFLA_MTU)? as usize,
            ipv4: Vec::new(),
            ipv6: Vec::new(),
            enabled: has(libc::IFF_UP),
            link: if has(libc::IFF_LOWER_UP) { LinkState::Up } else { LinkState::Down },
            is_loopback: has(libc::IFF_LOOPBACK),
            is_ethernet: matches!(hardware, libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK),
            kind,
            master: number(libc::IFLA_MASTER),
            parent: number(libc::IFLA_LINK).filter(|_| has_parent),
            max_rx_queues: number(libc::IFLA_NUM_RX_QUEUES).unwrap_or(1) as usize,
            // These are the positions in `struct rtnl_link_stats64`.
            losses: Losses {
                errors: statistic(4),
                dropped: statistic(6),
                missed: statistic(15),
                tx_errors: statistic(5),
                tx_dropped: statistic(7),
            },
        })
    }
}

pub fn set_mtu(index: u32, mtu: usize) -> io::Result<()> {
    change(index, 0, libc::IFLA_MTU, &(mtu as u32).to_ne_bytes())
}

/// Turns an interface's `flags` on, and sets one of its attributes.
pub(crate) fn change(index: u32, flags: i32, attribute: u16, value: &[u8]) -> io::Result<()> {
    let mut body = netlink::link_header(index, flags as u32);
    netlink::push_attribute(&mut body, attribute, value);
    Netlink::open()?.request(libc::RTM_SETLINK, 0, &body).map(drop)
}

/// Every IPv4 and IPv6 address of this host, with the prefix of its subnet.
pub fn host_addresses() -> io::Result<Vec<IpNet>> {
    Ok(addresses(&Netlink::open()?)?.into_iter().map(|(_, address)| address).collect())
}

/// Every address, with the index of its interface.
fn addresses(netlink: &Netlink) -> io::Result<Vec<(u32, IpNet)>> {
    let parse = |message: &Vec<u8>| {
        let (header, attributes) = message.split_at_checked(ADDRESS_HEADER_LEN)?;
        // On a point-to-point link, IFA_ADDRESS is the peer's.
        let octets =
            attribute(attributes, libc::IFA_LOCAL).or(attribute(attributes, libc::IFA_ADDRESS))?;
        let ip = match i32::from(header[0]) {
            libc::AF_INET => IpAddr::from(<[u8; 4]>::try_from(octets).ok()?),
            libc::AF_INET6 => IpAddr::from(<[u8; 16]>::try_from(octets).ok()?),
            _ => return None,
        };
        Some((u32_at(header, 4), IpNet::new(ip, header[1]).ok()?))
    };
    let mut replies =
        netlink.request(libc::RTM_GETADDR, libc::NLM_F_DUMP, &[0; ADDRESS_HEADER_LEN])?;
    // For IPv4 the same flag marks a secondary address.
    replies.sort_by_key(|it| it.get(2).map(|&flags| u32::from(flags) & libc::IFA_F_TEMPORARY));
    Ok(replies.iter().filter_map(parse).collect())
}
