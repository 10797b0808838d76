//! The networks that this host is on, and which of them a job without a daemon takes.

use std::{cmp::Reverse, net::Ipv4Addr};

use ipnet::Ipv4Net;
use swml_io::{ethtool::Ethtool, interface::Interface, interfaces::Interfaces};

/// The speed of an interface's link, or 0 if it does not tell.
fn megabits_per_second(interface: &Interface) -> usize {
    let ethtool = Ethtool::open(&interface.name).ok();
    ethtool.and_then(|it| it.megabits_per_second()).unwrap_or(0) as usize
}

/// The interfaces on which other hosts may reach this one, the fastest first.
pub fn outward() -> Vec<Interface> {
    let mut list = Interfaces::read().map(|interfaces| interfaces.list).unwrap_or_default();
    list.retain(|it| it.enabled && !it.is_loopback && !it.ipv4.is_empty());
    list.sort_by_cached_key(|interface| Reverse(megabits_per_second(interface)));
    list
}

/// An address and the length of its prefix, as ranks tell them to each other.
pub type PackedNet = [u8; 5];

/// The address comes first.
pub fn pack(net: Ipv4Net) -> PackedNet {
    let [a, b, c, d] = net.addr().octets();
    [a, b, c, d, net.prefix_len()]
}

/// Returns nothing if the prefix is too long.
pub fn unpack(&[ip @ .., prefix]: &PackedNet) -> Option<Ipv4Net> {
    Ipv4Net::new(ip.into(), prefix).ok()
}

/// Returns the addresses of rank 0 at which to meet. `ranks` has each rank's, the best first.
///
/// It is a single one if all hosts share a subnet, since the sums take the same network.
pub fn meeting_addresses(ranks: &[Vec<Ipv4Net>]) -> Vec<Ipv4Addr> {
    let first = &ranks[0];
    let other_hosts = || ranks.iter().filter(|&own| own != first);
    // Each host's docker0 has the same address, which leads nowhere else.
    let is_unique = |net: &&Ipv4Net| !other_hosts().flatten().any(|it| it.addr() == net.addr());
    let is_shared =
        |net: &&Ipv4Net| other_hosts().all(|own| own.iter().any(|it| net.contains(&it.addr())));
    let unique = || first.iter().filter(is_unique);
    match unique().find(is_shared) {
        Some(shared) => vec![shared.addr()],
        None if unique().next().is_some() => unique().map(Ipv4Net::addr).collect(),
        // Rank 0 was given its address, or has none but loopback's.
        None => vec![first.first().map_or(Ipv4Addr::LOCALHOST, Ipv4Net::addr)],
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
    fn a_chosen_address_stands_and_a_lone_host_has_loopback() {
        assert_eq!(meet(&["198.18.0.1/32", "198.18.0.1/24 198.18.1.1/24"]), "198.18.0.1");
        assert_eq!(meet(&["", ""]), "127.0.0.1");
    }
}
