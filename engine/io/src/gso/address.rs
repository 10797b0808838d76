//! A socket's address as the kernel takes and gives it, in less room than a `sockaddr_storage`.

use std::net::{IpAddr, SocketAddr};

use libc::{AF_INET, AF_INET6, sa_family_t};

/// A `sockaddr_in` or a `sockaddr_in6`. The first has its address where the second has its flow.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
pub(super) struct RawAddress {
    family: sa_family_t,
    port: [u8; 2],
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
}

impl From<SocketAddr> for RawAddress {
    #[inline]
    fn from(address: SocketAddr) -> Self {
        let common = Self { port: address.port().to_be_bytes(), ..Self::default() };
        match address.ip() {
            IpAddr::V4(ip) => Self { family: AF_INET as _, ipv4: ip.octets(), ..common },
            IpAddr::V6(ip) => Self { family: AF_INET6 as _, ipv6: ip.octets(), ..common },
        }
    }
}

impl From<RawAddress> for SocketAddr {
    /// A socket for both versions reports an IPv4 peer in IPv6's form, which this undoes.
    #[inline]
    fn from(raw: RawAddress) -> Self {
        let ip = match raw.family.into() {
            AF_INET => raw.ipv4.into(),
            _ => IpAddr::from(raw.ipv6).to_canonical(),
        };
        Self::new(ip, u16::from_be_bytes(raw.port))
    }
}
