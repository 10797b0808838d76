//! The job in which the CPUs are the limit: two hosts on a link that has no rate.

use swml_tests::{Netns, Station, Veth};

/// This is 64 MiB of `f32`.
pub const ELEMENTS: usize = 16 << 20;

/// The link has jumbo frames and the offloads of a NIC.
pub fn two_hosts() -> [Netns; 2] {
    let hosts = [Netns::private(), Netns::private()];
    Veth { mtu: 9000, ..Veth::default() }.connect((&hosts[0], "eth0"), (&hosts[1], "eth0"));
    for (index, host) in hosts.iter().enumerate() {
        host.assign("eth0", Station::worker(index));
        host.sh("ethtool -K eth0 tx on");
    }
    hosts
}
