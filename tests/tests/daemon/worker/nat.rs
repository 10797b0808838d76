//! Workers and the daemon in containers, on bridges like Docker's default one.

use std::{net::SocketAddr, thread, time::Duration};

use swml_tests::{Daemon, Lan, Netns, Station, Veth, require_root};

use super::{check_sums, join};

/// Every container has the address 198.19.0.2, and its host gives its packets random ports.
fn container_on(host: &Netns) -> Netns {
    let container = Netns::private();
    Veth::default().connect((&container, "eth0"), (host, "docker0"));
    container.sh("ip address add 198.19.0.2/24 dev eth0; ip route add default via 198.19.0.1");
    host.sh("ip address add 198.19.0.1/24 dev docker0; echo 1 >/proc/sys/net/ipv4/ip_forward
        nft 'table ip nat { chain out {
            type nat hook postrouting priority 100; oifname eth0 masquerade random; }; }'");
    container
}

#[test]
fn workers_behind_nat_get_their_sums() {
    require_root!();
    let lan = Lan::new(3);
    let [first, second] = [0, 1].map(|host| container_on(&lan.workers[host]));
    let hosts = [first.clone(), first, second, lan.workers[2].clone()];
    for backend in ["af-xdp", "af-packet", "udp"] {
        let _daemon = lan.serve(&format!("--backend {backend} --idle-sleep 0"));
        let mut workers = join(&hosts, lan.controller_address(), |options| options.ports = Some(2));
        check_sums(&mut workers, &[100_003]);
    }
}

#[test]
fn a_rank_whose_translation_changes_goes_on() {
    require_root!();
    let lan = Lan::new(2);
    let hosts = [container_on(&lan.workers[0]), lan.workers[1].clone()];
    let _daemon = lan.serve("--idle-sleep 0");
    lan.workers[0].sh("cd /proc/sys/net/netfilter
        echo 1 >nf_conntrack_udp_timeout; echo 1 >nf_conntrack_udp_timeout_stream");
    let mut workers = join(&hosts, lan.controller_address(), |_| {});
    check_sums(&mut workers, &[100_003]);
    thread::sleep(Duration::from_millis(1500));
    check_sums(&mut workers, &[100_003]);
}

#[test]
fn a_daemon_behind_nat_needs_only_two_published_ports() {
    require_root!();
    let lan = Lan::new(2);
    let container = container_on(&lan.switch);
    lan.switch.sh("nft 'table ip nat { chain in { type nat hook prerouting priority -100;
        iifname eth0 tcp dport 7000 dnat to 198.19.0.2:50099;
        iifname eth0 udp dport 48864 dnat to 198.19.0.2; }; }'");
    // Rank 1 has the very address that the daemon takes for its own.
    let hosts = [lan.workers[0].clone(), container_on(&lan.workers[1])];
    for backend in ["udp", "af-xdp"] {
        let arguments = format!("--interface eth0 --backend {backend} --allow 198.18.0.0/15");
        let _daemon = Daemon::start(&container, &arguments);
        let published = SocketAddr::from((Station::SWITCH.ip, 7000));
        check_sums(&mut join(&hosts, published, |_| {}), &[100_003]);
    }
}
