//! What is said of a job that stalls at a share which not every daemon can see.

use std::time::Duration;

use nix::sys::signal::Signal;
use swml_tests::{Daemon, Lan, Process, require_root, wait_until};
use swml_worker::Worker;

use super::{
    super::assert_says, SWITCH, in_parallel, options, serve, share_ips, wait_until_joined,
};

const BOTH: &str = "198.18.0.254,198.18.0.3";

fn wait_until_it_says(daemon: &Daemon, words: &str) {
    wait_until(words, || daemon.admin("show waiting").to_string().contains(words));
}

/// Rank 0 waits at every share, and the job cannot move away from one that fails. Calls this
/// short are not timed, so every share keeps a part of them.
fn start_with_rank_1_frozen(lan: &Lan, arguments: &str) -> [Process; 2] {
    let ranks = [(0, 0), (1, 600_000)].map(|(rank, delay)| {
        Process::spawn(lan.workers[rank].swml(&format!(
            "allreduce --rank {rank} --workers 2 --timeout 60 --delay {delay} {arguments} \
             --elements 20000"
        )))
    });
    wait_until_joined(&ranks);
    ranks[1].signal(Signal::SIGSTOP);
    ranks
}

#[test]
fn a_frozen_daemon_is_named_by_the_others() {
    require_root!();
    let lan = Lan::new(3);
    let [healthy, frozen] = [&lan.switch, &lan.workers[2]].map(|host| serve(host, ""));
    let _ranks = start_with_rank_1_frozen(&lan, &format!("--controller {BOTH}"));
    frozen.signal(Signal::SIGSTOP);
    wait_until_it_says(&healthy, "has no answer from the daemon at 198.18.0.3:50099,");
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
fn a_frozen_ranks_share_is_named_by_the_daemon() {
    require_root!();
    let lan = Lan::new(2);
    let daemon = serve(&lan.switch, "");
    let _ranks = start_with_rank_1_frozen(&lan, &format!("--controller {SWITCH} --embed"));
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
