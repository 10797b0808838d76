//! What the kernel's routing tables say, as `ip route get` shows it.

use std::{io, net::Ipv4Addr};

use crate::netlink::{Netlink, attribute, push_attribute, u32_at};

/// Of a `struct rtmsg`, and the place of its `rtm_type`.
const HEADER_LEN: usize = 12;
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
    /// With an `interface`, only the routes through it count. If there is none, the kernel takes
    /// `destination` to be on its link.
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
