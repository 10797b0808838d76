//! What is said of a job that stalls at a share which not every daemon can see.

use std::time::Duration;

use nix::sys::signal::Signal;
use swml_tests::{Daemon, Lan, require_root, wait_until};
use swml_worker::Worker;

use super::{
    super::assert_says, ENDLESS, SWITCH, in_parallel, options, serve, share_ips, start,
    wait_until_joined,
};

const BOTH: &str = "198.18.0.254,198.18.0.3";

fn wait_until_it_says(daemon: &Daemon, words: &str) {
    wait_until(words, || daemon.admin("show waiting").to_string().contains(words));
}

#[test]
fn a_frozen_daemon_is_named_by_the_others() {
    require_root!();
    let lan = Lan::new(3);
    let [healthy, frozen] = [&lan.switch, &lan.workers[2]].map(|host| serve(host, ""));
    let ranks = start(&lan, &[0, 1], &format!("--controller {BOTH} {ENDLESS}"));
    wait_until_joined(&ranks);
    frozen.signal(Signal::SIGSTOP);
    wait_until_it_says(&healthy, "has no answer from the daemon at 198.18.0.3,");
    assert!(!healthy.admin("show waiting").to_string().contains("path_blocked"));
}

#[test]
fn a_frozen_daemon_leaves_the_others_time_to_form_the_job() {
    require_root!();
    let lan = Lan::new(3);
    let [_healthy, frozen] = [&lan.switch, &lan.workers[2]].map(|host| serve(host, ""));
    frozen.signal(Signal::SIGSTOP);
    let mut options = options(BOTH, 0, 1, false);
    options.timeout = Duration::from_secs(5);
    let joined = in_parallel([&lan.workers[0]], |_, host| {
        host.enter();
        share_ips(&Worker::join(&options).unwrap())
    });
    assert_eq!(joined, [[SWITCH]]);
}

#[test]
fn a_firewall_between_two_hosts_is_named_by_the_daemon() {
    require_root!();
    let lan = Lan::new(2);
    let daemon = serve(&lan.switch, "");
    // Calls this short are not timed, so every share keeps a part of them.
    let ranks = start(&lan, &[0, 1], &format!("--controller {SWITCH} --embed {ENDLESS}"));
    wait_until_joined(&ranks);
    lan.workers[0]
        .sh("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }; \
         add rule ip t c ip saddr 198.18.0.2 drop'");
    wait_until_it_says(&daemon, "has no answer from the embedded share at 198.18.0.2:");
}

#[test]
fn without_a_daemon_the_error_names_the_late_rank() {
    require_root!();
    let lan = Lan::new(2);
    for (places, words) in [([0, 0], "rank 1 on its own host"), ([0, 1], "the host of rank 1")] {
        let mut workers = in_parallel(places, |rank, host| {
            lan.workers[host].enter();
            let mut options = options("", rank, 2, true);
            options.call_timeout = Some(Duration::from_secs(2));
            Worker::join(&options).unwrap()
        });
        assert_says(&workers[0].allreduce(&mut [1]).unwrap_err(), &["This rank", words]);
    }
}
