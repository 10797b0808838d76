//! Reads the kernel's routing tables as `ip route get` does, and adds to them.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::Ipv4Net;

use crate::netlink::{Netlink, attribute, push_attribute, u32_at};

/// The length of a `struct rtmsg`.
const HEADER_LEN: usize = 12;
/// The offset of its `rtm_type`.
const TYPE: usize = 7;

#[derive(Clone, Copy, Debug)]
pub struct KernelRoute {
    /// The index of the interface that packets leave by.
    pub interface: u32,
    /// It is known only for IPv4.
    pub router: Option<Ipv4Addr>,
    /// Whether the destination is this host.
    pub is_local: bool,
}

impl KernelRoute {
    /// Looks up the route to `destination`. With an `interface`, only the routes through it count.
    /// If there is none, the kernel takes `destination` to be on its link.
    pub fn find(
        destination: IpAddr,
        source: Option<IpAddr>,
        interface: Option<u32>,
    ) -> io::Result<Self> {
        let (family, bits) =
            if destination.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let mut request = vec![family as u8, bits, source.map_or(0, |_| bits)];
        request.resize(HEADER_LEN, 0);
        push_attribute(&mut request, libc::RTA_DST, &octets(destination));
        if let Some(source) = source {
            push_attribute(&mut request, libc::RTA_SRC, &octets(source));
        }
        if let Some(index) = interface {
            push_attribute(&mut request, libc::RTA_OIF, &index.to_ne_bytes());
        }
        let replies = Netlink::open()?.request(libc::RTM_GETROUTE, 0, &request)?;
        let route = replies.first().and_then(|reply| Self::parse(reply));
        route.ok_or(io::ErrorKind::InvalidData.into())
    }

    fn parse(message: &[u8]) -> Option<Self> {
        let (header, attributes) = message.split_at_checked(HEADER_LEN)?;
        let router = attribute(attributes, libc::RTA_GATEWAY).map(<[u8; 4]>::try_from);
        Some(Self {
            interface: u32_at(attribute(attributes, libc::RTA_OIF)?, 0),
            router: router.and_then(Result::ok).map(Ipv4Addr::from),
            is_local: header[TYPE] == libc::RTN_LOCAL,
        })
    }
}

/// Has what is sent from the address of `source` to its subnet leave by `interface`, and returns
/// whether the rule for that is new. The route goes with the interface, and then the rule is idle.
pub fn add_source_route(source: Ipv4Net, interface: u32) -> io::Result<bool> {
    const TABLE: u32 = 50099;
    const FRA_PRIORITY: u16 = 6;
    const BEFORE_THE_MAIN_TABLE: u32 = 32700;
    let netlink = Netlink::open()?;
    // A rule's header and attributes are laid out as a route's, and its action is numbered alike.
    let add = |kind, flag, prefixes: [u8; 2], attributes: [(u16, [u8; 4]); 2]| {
        let scope = if kind == libc::RTM_NEWROUTE { libc::RT_SCOPE_LINK } else { 0 };
        let mut body =
            vec![libc::AF_INET as u8, prefixes[0], prefixes[1], 0, 0, 0, scope, libc::RTN_UNICAST];
        body.resize(HEADER_LEN, 0);
        push_attribute(&mut body, libc::RTA_TABLE, &TABLE.to_ne_bytes());
        attributes.iter().for_each(|(key, value)| push_attribute(&mut body, *key, value));
        netlink.request(kind, libc::NLM_F_CREATE | flag, &body)
    };
    let route =
        [(libc::RTA_DST, source.network().octets()), (libc::RTA_OIF, interface.to_ne_bytes())];
    add(libc::RTM_NEWROUTE, libc::NLM_F_REPLACE, [source.prefix_len(), 0], route)?;
    let rule = [
        (libc::RTA_SRC, source.addr().octets()),
        (FRA_PRIORITY, BEFORE_THE_MAIN_TABLE.to_ne_bytes()),
    ];
    match add(libc::RTM_NEWRULE, libc::NLM_F_EXCL, [0, 32], rule) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        added => added.map(|_| true),
    }
}
