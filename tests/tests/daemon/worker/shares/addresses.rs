//! A share on a host with several addresses answers from the one that was called.

use swml_tests::{Lan, require_root};

use super::{check_sums, join_with, serve, share_ips};

#[test]
fn a_daemon_serves_every_address_of_its_interface_and_follows_new_ones() {
    require_root!();
    let lan = Lan::new(3);
    // Each rank has a route to one of the daemon's addresses only.
    lan.workers[1].sh("ip address flush dev eth0; ip address add 198.18.1.2/24 dev eth0");
    lan.workers[2].sh("ip address flush dev eth0");
    lan.workers[2].assign_ipv6("fd00::3");
    lan.switch.sh("ip address add 198.18.1.254/24 dev eth0");
    let daemon = serve(&lan.switch, "");
    let controllers = ["198.18.0.254", "198.18.1.254", "fd00::fe"];
    let join = |ranks| {
        join_with(&lan.workers[..ranks], false, |it| it.controller = controllers[it.rank].into())
    };
    let mut earlier = join(2);
    check_sums(&mut earlier, &[1, 50_000]);

    lan.switch.assign_ipv6("fd00::fe");
    daemon.wait_for_log("also answers at fd00::fe");
    daemon.wait_for_log("again, since its addresses have changed");
    check_sums(&mut earlier, &[1, 50_000]);
    drop(earlier);
    check_sums(&mut join(3), &[1, 50_000]);
}

#[test]
fn an_address_that_another_daemon_has_is_left_to_it() {
    require_root!();
    let lan = Lan::new(2);
    lan.switch.sh("ip address add 198.18.0.253/24 dev eth0");
    let _first = serve(&lan.switch, "--ip 198.18.0.253 --listen 0.0.0.0:50100");
    let second = serve(&lan.switch, "");
    second.wait_for_log("198.18.0.253 is left out");
    let mut workers = join_with(&lan.workers, false, |it| it.controller = "198.18.0.253".into());
    check_sums(&mut workers, &[50_000]);
}

#[test]
fn an_embedded_share_answers_from_the_address_that_was_called() {
    require_root!();
    let lan = Lan::dual_stack(3);
    // The kernel would send from neither of these by itself.
    lan.workers[0].sh("ip address add 198.18.0.101/24 dev eth0
        ip address add fd00::101/64 dev eth0 nodad preferred_lft 0");
    let rendezvous = ["127.0.0.1", "198.18.0.101", "[fd00::101]"];
    let mut workers =
        join_with(&lan.workers, true, |it| it.rendezvous = Some(rendezvous[it.rank].into()));
    assert_eq!(share_ips(&workers[1]), ["198.18.0.101", "198.18.0.2", "fd00::3"]);
    assert_eq!(share_ips(&workers[2]), ["198.18.0.2", "fd00::101", "fd00::3"]);
    check_sums(&mut workers, &[1, 50_000]);
}
