//! Firewalls and small MTUs between the hosts.

use swml_tests::{Lan, Netns, Veth, require_root};

use super::{
    super::{assert_says, tampering::Rule},
    SWITCH, check_sums, join, serve, share_ips, try_join,
};

/// Lets in only the UDP that answers the host's own.
fn add_firewall(host: &Netns) {
    host.sh("nft 'table ip wall { chain entry { type filter hook input priority 0;
        iif eth0 ip protocol udp ct state new drop; }; }'");
}

#[test]
fn a_firewalled_share_is_left_out() {
    require_root!();
    let lan = Lan::new(3);
    add_firewall(&lan.workers[0]);
    let mut workers = join(&lan, &[0, 0, 1, 2], "", true);
    workers.iter().for_each(|worker| assert_eq!(share_ips(worker), ["198.18.0.2", "198.18.0.3"]));
    check_sums(&mut workers, &[1, 50_000]);
}

#[test]
fn with_every_share_firewalled_a_job_needs_a_daemon() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = serve(&lan.switch, "");
    lan.workers.iter().for_each(add_firewall);
    // The jobs take turns, since both would have their meeting point on one port.
    for outcome in try_join(&lan, &[0, 1, 1], "", true) {
        assert_says(&outcome.unwrap_err(), &["the data path is blocked", "UDP"]);
    }
    let mut workers = join(&lan, &[0, 1, 1], SWITCH, true);
    assert_eq!(share_ips(&workers[0]), [SWITCH]);
    check_sums(&mut workers, &[1, 50_000]);
}

#[test]
fn a_share_to_which_a_host_has_no_route_is_left_out() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = serve(&lan.switch, "");
    lan.workers[0].sh("ip route add unreachable 198.18.0.2");
    let mut workers = join(&lan, &[0, 0, 1, 2], SWITCH, true);
    assert_eq!(share_ips(&workers[0]), [SWITCH, "198.18.0.3"]);
    check_sums(&mut workers, &[1, 50_000]);
}

#[test]
fn the_payload_fits_the_smallest_mtu_between_hosts() {
    require_root!();
    let lan = Lan::with(2, Veth { queues: 1, mtu: 9000 });
    let _daemon = serve(&lan.switch, "");
    let _rule = Rule::add(&lan, "worker1", "ip daddr 198.18.0.1 ip length > 1400 drop");
    for controllers in [SWITCH, ""] {
        let mut workers = join(&lan, &[0, 1, 1], controllers, true);
        assert!(workers.iter().all(|it| (1200..1400).contains(&it.payload())), "{workers:?}");
        check_sums(&mut workers, &[1, 50_000, 50_000, 50_000]);
    }
}
