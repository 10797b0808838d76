//! A program that has no timeout of its own, while its daemon, its network or a rank is away.

use std::{fs, thread, time::Duration};

use nix::sys::signal::Signal;
use swml_tests::{Daemon, Lan, Process, wait_until};

use super::{CASES, Cluster, DAEMON_ONLY};
use crate::installed::bytes_received;

fn wait_for_sums(daemon: &Daemon) {
    wait_until("sums to pass the daemon", || bytes_received(daemon) > 1 << 20);
}

/// Ends the case `until_told`, which must have had every sum right.
#[track_caller]
fn finish(cluster: &Cluster, mut mpirun: Process) {
    fs::write(cluster.daemon.directory().join("enough"), "").unwrap();
    mpirun.wait().success();
}

#[test]
fn a_job_outlives_its_daemon_and_takes_it_back() {
    let Some(cluster) = Cluster::new() else { return };
    let lan = Lan::new(2);
    let mut daemon = lan.serve("--backend udp");
    let mpirun = cluster.start_on(&lan, "", "until_told");
    wait_for_sums(&daemon);
    daemon.stop(Signal::SIGKILL);
    mpirun.wait_for_log("swml: warning: a daemon is left out: ");
    mpirun.wait_for_log("198.18.0.254:50099");

    let mut daemon = lan.serve("--backend udp");
    wait_for_sums(&daemon);
    daemon.stop(Signal::SIGKILL);
    finish(&cluster, mpirun);
}

#[test]
fn lost_udp_is_a_warning_that_names_the_path_and_then_an_error() {
    let Some(cluster) = Cluster::new() else { return };
    let variables = format!("{} {DAEMON_ONLY} SWML_TIMEOUT=5", cluster.controller);
    let mut mpirun = cluster.start(&[(2, &variables)], &CASES, "until_told");
    wait_for_sums(&cluster.daemon);
    cluster.netns.sh("nft 'table ip firewall { chain input {
        type filter hook input priority 0; ip protocol udp drop; }; }'");

    let stderr = mpirun.wait().failure(&["swml: MPI_Allreduce failed"]);
    let (before, _) = stderr.split_once("MPI_Allreduce failed").unwrap();
    let names_the_path = |line: &str| {
        line.starts_with("swml: warning: ")
            && line.contains("but not UDP from 127.")
            && line.contains("a firewall")
    };
    assert!(before.lines().any(names_the_path), "{stderr}");
}

#[test]
fn a_rank_may_be_stopped_for_longer_than_the_timeout() {
    let Some(cluster) = Cluster::new() else { return };
    let lan = Lan::new(2);
    let daemon = lan.serve("--backend udp");
    let mpirun = cluster.start_on(&lan, "SWML_TIMEOUT=3", "until_told");
    wait_for_sums(&daemon);
    // Rank 0 serves a share and the meeting point, and makes the plans.
    let rank = fs::read_to_string(cluster.daemon.directory().join("rank-0.pid")).unwrap();
    cluster.netns.sh(&format!("kill -STOP {rank}"));
    thread::sleep(Duration::from_secs(7));
    cluster.netns.sh(&format!("kill -CONT {rank}"));
    finish(&cluster, mpirun);
}
