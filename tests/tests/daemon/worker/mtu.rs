//! Both ends have jumbo frames, and something between them has not.

use swml_tests::{Lan, Netns, Veth, require_root};

use super::{TRANSPORTS, assert_says, check_sums, join, tampering::Rule, try_join};

const JUMBO: Veth = Veth { queues: 1, mtu: 9000 };

/// `payloads` are those that UDP and RoCE must find.
fn check_payloads(lan: &Lan, hosts: &[Netns], payloads: [usize; 2]) {
    for (transport, payload) in TRANSPORTS.into_iter().zip(payloads) {
        let mut workers =
            join(hosts, lan.controller_address(), |options| options.transport = transport);
        assert!(workers.iter().all(|worker| worker.payload() == payload), "{workers:?}");
        check_sums(&mut workers, &[20_001]);
    }
}

#[test]
fn the_payload_fits_a_router_that_says_so() {
    require_root!();
    let lan = Lan::with(2, JUMBO);
    let (router, far) = (&lan.workers[1], Netns::private());
    JUMBO.connect((&far, "eth0"), (router, "eth1"));
    router.sh("ip address add 198.18.1.254/24 dev eth1; echo 1 >/proc/sys/net/ipv4/ip_forward
        ip link set eth0 mtu 1500");
    far.sh("ip address add 198.18.1.1/24 dev eth0; ip route add default via 198.18.1.254");
    lan.switch.sh("ip route add 198.18.1.0/24 via 198.18.0.2");
    let _daemon = lan.serve("--allow 198.18.0.0/15 --idle-sleep 0");
    check_payloads(&lan, &[lan.workers[0].clone(), far], [1432, 1024]);
}

#[test]
fn the_payload_fits_a_black_hole_in_either_direction() {
    require_root!();
    let lan = Lan::with(2, JUMBO);
    let _daemon = lan.serve("--idle-sleep 0");
    check_payloads(&lan, &lan.workers, [8928, 4096]);
    let replies = Rule::add(&lan, "switch", "ip daddr 198.18.0.2 ip length > 3000 drop");
    check_payloads(&lan, &lan.workers, [2928, 2048]);
    let _requests = Rule::add(&lan, "worker1", "ip length > 1400 drop");
    check_payloads(&lan, &lan.workers, [1328, 1024]);
    drop(replies);
    check_payloads(&lan, &lan.workers, [1328, 1024]);
}

#[test]
fn a_chosen_payload_that_the_path_drops_names_the_mtu() {
    require_root!();
    let lan = Lan::with(1, JUMBO);
    let _daemon = lan.serve("--idle-sleep 0");
    let _rule = Rule::add(&lan, "switch", "ip length > 1500 drop");
    for transport in TRANSPORTS {
        let joined = try_join(&lan.workers[0], lan.controller_address(), (0, 1), |options| {
            (options.transport, options.payload) = (transport, Some(2048));
        });
        assert_says(&joined.unwrap_err(), &["2048 B needs an MTU of", "the path to the switch"]);
    }
}
