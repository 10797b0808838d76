//! Reads the kernel's routing tables as `ip route get` does, and adds to them.

use std::{io, net::Ipv4Addr};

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
    pub router: Option<Ipv4Addr>,
    /// Whether the destination is this host.
    pub is_local: bool,
}

impl KernelRoute {
    /// Looks up the route to `destination`. With an `interface`, only the routes through it count.
    /// If there is none, the kernel takes `destination` to be on its link.
    pub fn find(
        destination: Ipv4Addr,
        source: Option<Ipv4Addr>,
        interface: Option<u32>,
    ) -> io::Result<Self> {
        let mut request = vec![libc::AF_INET as u8, 32, source.map_or(0, |_| 32)];
        request.resize(HEADER_LEN, 0);
        push_attribute(&mut request, libc::RTA_DST, &destination.octets());
        if let Some(source) = source {
            push_attribute(&mut request, libc::RTA_SRC, &source.octets());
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
        let router = attribute(attributes, libc::RTA_GATEWAY).and_then(<[u8]>::first_chunk::<4>);
        Some(Self {
            interface: u32_at(attribute(attributes, libc::RTA_OIF)?, 0),
            router: router.copied().map(Ipv4Addr::from),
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
