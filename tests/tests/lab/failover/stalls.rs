//! Jobs whose ranks have no controller in common for a while.

use std::{thread::sleep, time::Duration};

use nix::sys::signal::Signal;
use swml_proto::keepalive;
use swml_tests::{Job, Lan, Rule, require_root, side_by_side};

fn block_tcp(lan: &Lan, host: usize, from: &str) {
    lan.workers[host].sh(&format!(
        "nft 'table ip wall {{ chain input {{
            type filter hook input priority 0; ip saddr {from} ip protocol tcp drop;
        }}; }}'"
    ));
}

fn a_rank_dies_while_the_only_daemon_is_down() {
    let lan = Lan::new(3);
    let mut daemon = lan.serve_on(2);
    let mut job = Job::start(&lan, &[0, 1], &[2], "");
    job.wait_until_on(&[2]);
    daemon.stop(Signal::SIGKILL);
    job.ranks[1].stop(Signal::SIGKILL);
    let _restarted = lan.serve_on(2);
    job.wait_for_warning_of(0, &["cannot agree", "waits for rank 1", "may have died"]);
}

fn a_firewall_keeps_the_ranks_from_rank_0() {
    let lan = Lan::new(3);
    let mut daemon = lan.serve_on(2);
    block_tcp(&lan, 0, "198.18.0.2");
    let mut job = Job::start(&lan, &[0, 1], &[2], "SWML_EMBED=1");
    job.wait_until_on(&[0, 1, 2]);
    daemon.stop(Signal::SIGKILL);
    job.wait_for_warning(&["cannot agree on other shares", "let TCP pass"]);
    lan.workers[0].sh("nft delete table ip wall");
    job.wait_until_on(&[0, 1]);
    job.wait_for_warning(&["the job can go on again"]);
    job.finish();
}

fn the_ranks_meet_at_a_daemon_whose_udp_is_blocked() {
    let lan = Lan::new(3);
    let _daemon = lan.serve_on(2);
    let rule = Rule::add(&lan, "worker2", "drop");
    let mut job = Job::start(&lan, &[0, 1], &[2], "SWML_EMBED=1");
    job.wait_until_on(&[0, 1]);
    job.wait_for_warning(&["a daemon is left out", "its replies do not come back"]);
    drop(rule);
    job.wait_until_on(&[0, 1, 2]);
    job.finish();
}

/// The daemon gives the streams up, and keeps a silent job for its timeout after that.
fn only_tcp_to_the_only_daemon_is_lost() {
    let lan = Lan::new(3);
    let _daemon = lan.serve_on(2);
    let mut job = Job::start(&lan, &[0, 1], &[2], "SWML_TIMEOUT=8");
    job.wait_until_on(&[2]);
    block_tcp(&lan, 2, "198.18.0.0/24");
    sleep(keepalive::TIMEOUT + Duration::from_secs(12));
    job.wait_for_calls();
    lan.workers[2].sh("nft delete table ip wall");
    job.finish();
}

#[test]
fn jobs_outlast_their_controllers_and_say_what_they_wait_for() {
    require_root!();
    side_by_side!(
        a_rank_dies_while_the_only_daemon_is_down(),
        a_firewall_keeps_the_ranks_from_rank_0(),
        the_ranks_meet_at_a_daemon_whose_udp_is_blocked(),
        only_tcp_to_the_only_daemon_is_lost(),
    );
}
