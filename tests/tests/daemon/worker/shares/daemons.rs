//! Which of several daemons a job uses, and what becomes of it when one dies.

use std::fs;

use nix::sys::signal::Signal;
use swml_tests::{Lan, Link, Process, require_root, swml_binary};
use tempfile::NamedTempFile;

use super::{
    super::finding::etc_with, ENDLESS, SWITCH, check_sums, join, serve, share_ips, start,
    wait_until_joined,
};

const SHORT: &str = "--elements 30000 --iterations 3 --json";

/// Waits for a rank's report, and returns the controllers that it used.
fn daemons_of(rank: &mut Process) -> Vec<String> {
    let report = rank.wait().json();
    let daemons = report["shares"].as_array().unwrap().iter().filter(|it| it["embedded"] == false);
    let mut daemons: Vec<_> = daemons.map(|it| it["address"].as_str().unwrap().into()).collect();
    daemons.sort();
    daemons
}

#[test]
fn a_list_the_variable_and_a_name_lead_to_the_same_daemons() {
    require_root!();
    let lan = Lan::new(3);
    let _daemons = [&lan.switch, &lan.workers[1], &lan.workers[2]].map(|host| serve(host, ""));
    let etc = etc_with("198.18.0.3 all.test\n198.18.0.254 all.test\n198.18.0.2 all.test\n");
    let ways = [
        ("--controller 198.18.0.2,198.18.0.3:50099,198.18.0.254", "198.18.0.2"),
        ("", "198.18.0.254, 198.18.0.3, 198.18.0.2"),
        ("--controller all.test", ""),
    ];
    let start = |(rank, (flag, variable))| {
        let mut command = lan.workers[0].command("sh");
        command.args(["-c", r#"mount --bind "$0" /etc && exec "$@""#]);
        command.args([etc.path(), swml_binary()]).env("SWML_CONTROLLER", variable);
        let arguments = format!("allreduce --rank {rank} --workers 3 --timeout 60 {SHORT} {flag}");
        command.args(arguments.split_whitespace());
        Process::spawn(command)
    };
    let ranks: Vec<_> = ways.into_iter().enumerate().map(start).collect();
    for mut rank in ranks {
        let all = ["198.18.0.254:50099", "198.18.0.2:50099", "198.18.0.3:50099"];
        assert_eq!(daemons_of(&mut rank), all);
    }
}

#[test]
fn a_daemon_on_two_addresses_counts_once() {
    require_root!();
    let lan = Lan::new(2);
    lan.switch.sh("ip address add 198.18.0.253/24 dev eth0");
    let _twice = serve(&lan.switch, "--ip 198.18.0.254 --listen 0.0.0.0:50099");
    let _other = serve(&lan.workers[1], "");
    let mut workers = join(&lan, &[0, 1], "198.18.0.254,198.18.0.2,198.18.0.253,198.18.0.2", false);
    assert_eq!(share_ips(&workers[0]), ["198.18.0.2", "198.18.0.253"]);
    check_sums(&mut workers, &[1, 50_000]);
}

#[test]
fn a_daemon_that_refuses_or_that_one_rank_does_not_reach_is_left_out() {
    require_root!();
    let lan = Lan::new(5);
    let token = NamedTempFile::new().unwrap();
    fs::write(&token, "sesame").unwrap();
    let _open = [&lan.switch, &lan.workers[2], &lan.workers[3]].map(|host| serve(host, ""));
    let _locked = serve(&lan.workers[4], &format!("--token-file {}", token.path().display()));
    for (host, protocol) in [(2, "tcp"), (3, "udp")] {
        lan.workers[host].sh(&format!(
            "nft 'table ip wall {{ chain entry {{ type filter hook input priority 0;
                ip saddr 198.18.0.2 ip protocol {protocol} drop; }}; }}'"
        ));
    }
    let all = "--controller 198.18.0.3,198.18.0.4,198.18.0.5,198.18.0.254";
    let jobs = ["--job plain", "--job embedded --embed"]
        .map(|job| start(&lan, &[0, 1], &format!("{all} {SHORT} {job}")));
    for mut rank in jobs.into_iter().flatten() {
        assert_eq!(daemons_of(&mut rank), ["198.18.0.254:50099"]);
        let log = rank.log();
        for daemon in ["198.18.0.3:", "198.18.0.4:", "198.18.0.5:"] {
            let warns = |line: &str| line.contains("left out") && line.contains(daemon);
            assert!(log.lines().any(warns), "no warning of {daemon} in {log}");
        }
    }
}

#[test]
fn a_killed_daemon_is_named_by_every_rank_and_a_relaunch_runs_on_the_rest() {
    require_root!();
    let lan = Lan::new(3);
    let [_survivor, mut victim] = [&lan.switch, &lan.workers[2]].map(|host| serve(host, ""));
    let launch = |calls| {
        ["--job plain", "--job embedded --embed"].map(|job| {
            start(&lan, &[0, 0, 1], &format!("--controller 198.18.0.3,198.18.0.254 {job} {calls}"))
        })
    };
    let mut jobs = launch(ENDLESS);
    jobs.iter().for_each(|ranks| wait_until_joined(ranks));
    victim.stop(Signal::SIGKILL);
    for rank in jobs.iter_mut().flatten() {
        rank.wait_for_log("a daemon is left out: 198.18.0.3:50099");
        assert!(rank.is_running());
    }
    drop(jobs);
    for mut rank in launch(SHORT).into_iter().flatten() {
        assert_eq!(daemons_of(&mut rank), ["198.18.0.254:50099"]);
    }
}

#[test]
fn small_calls_leave_a_slow_daemon_and_rank_0_names_it() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = serve(&lan.switch, "");
    lan.shape(None, Link { megabits: 1, queue_kib: 64, burst_kib: 0 });
    let arguments = format!("--controller {SWITCH} --embed --elements 1000 --iterations 300");
    let mut ranks = start(&lan, &[0, 1, 2], &arguments);
    ranks.iter_mut().for_each(|rank| _ = rank.wait().success());
    let named = ranks[0].log().matches("198.18.0.254:50099 is slow or busy").count();
    let received = lan.switch.sh("cat /sys/class/net/eth0/statistics/rx_bytes");
    let calls = received.trim().parse::<usize>().unwrap() / (3 * 4000);
    assert!(named == 1 && (16..100).contains(&calls), "{calls} calls: {}", ranks[0].log());
}
