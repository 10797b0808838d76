//! The networks that this host is on, and which of them a job without a daemon takes.

use std::{
    cmp::Reverse,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;
use swml_io::{ethtool::Ethtool, interface::Interface, interfaces::Interfaces};

/// The speed of an interface's link, or 0 if it does not tell.
fn megabits_per_second(interface: &Interface) -> usize {
    let ethtool = Ethtool::open(&interface.name).ok();
    ethtool.and_then(|it| it.megabits_per_second()).unwrap_or(0) as usize
}

/// The interfaces on which other hosts may reach this one, the fastest first.
pub fn outward() -> Vec<Interface> {
    let mut list = Interfaces::read().map(|interfaces| interfaces.list).unwrap_or_default();
    list.retain(|it| it.enabled && !it.is_loopback && it.nets().next().is_some());
    list.sort_by_cached_key(|interface| Reverse(megabits_per_second(interface)));
    list
}

/// The addresses of those interfaces, the best first. IPv4 leaves more room for values.
pub fn outward_nets() -> Vec<IpNet> {
    let mut nets: Vec<_> = outward().iter().flat_map(Interface::nets).collect();
    nets.sort_by_key(|net| net.addr().is_ipv6());
    nets
}

/// An address follows a byte with the length of its prefix, to which its version adds this.
const IPV4_MARK: u8 = 1;
const IPV6_MARK: u8 = 64;

/// Writes the addresses as ranks tell them to each other, as far as they fit `room` bytes.
pub fn pack(nets: impl IntoIterator<Item = IpNet>, room: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    for net in nets {
        let packed = match net.addr() {
            IpAddr::V4(ip) => [&[IPV4_MARK + net.prefix_len()][..], &ip.octets()].concat(),
            IpAddr::V6(ip) => [&[IPV6_MARK + net.prefix_len()][..], &ip.octets()].concat(),
        };
        if bytes.len() + packed.len() <= room {
            bytes.extend(packed);
        }
    }
    bytes
}

/// Reads up to a zero, or anything else that is no address.
pub fn unpack(mut bytes: &[u8]) -> Vec<IpNet> {
    let next = || {
        let (&first, rest) = bytes.split_first()?;
        let (ip, prefix, len) = match first.checked_sub(IPV6_MARK) {
            Some(prefix) => (IpAddr::from(*rest.first_chunk::<16>()?), prefix, 16),
            None => (IpAddr::from(*rest.first_chunk::<4>()?), first.checked_sub(IPV4_MARK)?, 4),
        };
        bytes = &rest[len..];
        IpNet::new(ip, prefix).ok()
    };
    std::iter::from_fn(next).collect()
}

/// Returns the addresses of rank 0 at which to meet. `ranks` has each rank's, the best first.
///
/// It is a single one if all hosts share a subnet, since the sums take the same network.
pub fn meeting_addresses(ranks: &[Vec<IpNet>]) -> Vec<IpAddr> {
    let first = &ranks[0];
    let other_hosts = || ranks.iter().filter(|&own| own != first);
    // Each host's docker0 has the same address, which leads nowhere else.
    let is_unique = |net: &&IpNet| !other_hosts().flatten().any(|it| it.addr() == net.addr());
    let is_shared =
        |net: &&IpNet| other_hosts().all(|own| own.iter().any(|it| net.contains(&it.addr())));
    let unique = || first.iter().filter(is_unique);
    match unique().find(is_shared) {
        Some(shared) => vec![shared.addr()],
        None if unique().next().is_some() => unique().map(IpNet::addr).collect(),
        // Rank 0 was given its address, or has none but loopback's.
        None => vec![first.first().map_or(Ipv4Addr::LOCALHOST.into(), IpNet::addr)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meet(ranks: &[&str]) -> String {
        let parse = |own: &&str| own.split_whitespace().map(|net| net.parse().unwrap()).collect();
        let addresses = meeting_addresses(&ranks.iter().map(parse).collect::<Vec<_>>());
        addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ranks_meet_on_the_best_network_that_all_hosts_are_on() {
        let first = "198.19.0.1/24 198.18.2.1/24 198.18.1.1/24 198.18.0.1/24";
        let second = "198.19.0.1/24 198.18.0.2/24 198.18.1.2/24 198.18.2.2/24";
        let third = "198.18.0.3/24 198.18.1.3/24";
        assert_eq!(meet(&[first, first, second]), "198.18.2.1");
        assert_eq!(meet(&[first, first, second, third]), "198.18.1.1");
    }

    #[test]
    fn across_routers_all_addresses_are_tried_but_those_that_another_host_has() {
        let first = "198.19.0.1/24 198.18.0.1/24 198.18.1.1/24";
        assert_eq!(meet(&[first, "198.19.0.1/24 198.18.9.1/24"]), "198.18.0.1 198.18.1.1");
    }

    #[test]
    fn hosts_meet_by_ipv6_if_only_docker_has_ipv4() {
        let ranks = ["198.19.0.1/24 fd00::1/64", "198.19.0.1/24 fd00::2/64", "fd00::3/64"];
        assert_eq!(meet(&ranks), "fd00::1");
    }

    #[test]
    fn addresses_of_both_versions_are_packed_as_far_as_they_fit() {
        let nets = ["0.0.0.0/0", "fd00::1/128", "fd00::2/64", "198.18.0.1/32"];
        let nets = nets.map(|net| net.parse::<IpNet>().unwrap());
        assert_eq!(unpack(&[pack(nets, 44), vec![0; 20]].concat()), nets);
        assert_eq!(unpack(&pack(nets, 38)), [nets[0], nets[1], nets[3]]);
        assert_eq!(unpack(&pack(nets, 44)[..30]), nets[..2]);
    }

    #[test]
    fn a_chosen_address_stands_and_a_lone_host_has_loopback() {
        assert_eq!(meet(&["198.18.0.1/32", "198.18.0.1/24 198.18.1.1/24"]), "198.18.0.1");
        assert_eq!(meet(&["", ""]), "127.0.0.1");
    }
}
