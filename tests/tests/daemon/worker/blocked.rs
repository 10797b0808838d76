//! A data path that is blocked while the controller answers.

use swml_tests::{Lan, require_root, wait_for};
use swml_worker::{Error, Transport};

use super::{TRANSPORTS, assert_says, check_sums, in_parallel, join, tampering::Rule, try_join};

#[test]
fn the_error_names_the_address_the_port_and_the_direction() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = lan.serve("--idle-sleep 0");
    let _requests = Rule::add(&lan, "worker0", "drop");
    let _replies = Rule::add(&lan, "switch", "ip daddr 198.18.0.2 drop");
    let cases = TRANSPORTS.into_iter().flat_map(|transport| [(transport, 0), (transport, 1)]);
    in_parallel(cases, |case, (transport, host)| {
        let error = wait_for("the daemon to say in time what it has seen", || {
            let joined =
                try_join(&lan.workers[host], lan.controller_address(), (0, 2), |options| {
                    (options.transport, options.job) = (transport, Some(format!("case {case}")));
                });
            joined.err().filter(|error| !error.to_string().contains("does not answer UDP"))
        });
        assert!(matches!(error, Error::PathBlocked(_)), "{error}");
        let port = if transport == Transport::Udp { 48864 } else { 4791 };
        let direction = ["packets from 198.18.0.1:", "do not come back to 198.18.0.2:"][host];
        assert_says(&error, &[direction, &format!("198.18.0.254:{port}")]);
    });
    check_sums(&mut join(&lan.workers[2..], lan.controller_address(), |_| {}), &[1000]);
}

#[test]
fn a_path_that_loses_its_first_packets_is_not_blocked() {
    require_root!();
    let lan = Lan::new(1);
    let _daemon = lan.serve("--idle-sleep 0");
    for (transport, payload) in [(Transport::Udp, 1432), (Transport::Roce, 1024)] {
        let _rule = Rule::add(&lan, "worker0", "numgen inc mod 1000000 < 9 drop");
        let mut workers =
            join(&lan.workers, lan.controller_address(), |options| options.transport = transport);
        assert_eq!(workers[0].payload(), payload);
        check_sums(&mut workers, &[1000]);
    }
}
