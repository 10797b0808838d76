//! Networks and processes that pause, for less and for more than TCP's timeouts of 11 s and 25 s.

use std::{thread::sleep, time::Duration};

use nix::sys::signal::Signal;
use swml_tests::{Daemon, Job, Lan, Process, Rule, require_root, side_by_side};

const LONG_PAUSE: Duration = Duration::from_secs(28);

/// A job's daemons, its settings and its shares.
type Kind = (&'static [usize], &'static str, &'static [usize]);
const PLAIN: Kind = (&[2], "", &[2]);
const ROCE: Kind = (&[2], "--transport roce", &[2]);
const MIXED: Kind = (&[2], "SWML_EMBED=1", &[0, 1, 2]);
const EMBEDDED: Kind = (&[], "SWML_EMBED=1 --introduced", &[0, 1]);

/// Starts a job of each kind with `more` settings, and waits until all make calls.
fn start_all(lan: &Lan, places: &[usize], kinds: &[Kind], more: &str) -> Vec<Job> {
    let start = |&(daemons, settings, _): &Kind| {
        Job::start(lan, places, daemons, &format!("{settings} {more} --delay 100"))
    };
    let mut jobs = Vec::from_iter(kinds.iter().map(start));
    jobs.iter_mut().zip(kinds).for_each(|(job, (.., shares))| job.wait_until_on(shares));
    jobs
}

/// Each job must first get all of its shares back.
fn finish_all(jobs: Vec<Job>, kinds: &[Kind]) {
    for (mut job, (.., shares)) in jobs.into_iter().zip(kinds) {
        job.wait_until_on(shares);
        job.finish();
    }
}

/// The bridge forwards nothing, and no host loses its carrier.
fn the_network_pauses(seconds: u64) {
    let (lan, kinds) = (Lan::new(3), [PLAIN, ROCE, MIXED, EMBEDDED]);
    let arguments = "--interface eth0 --backend af-packet --idle-sleep 0";
    let _daemon = Daemon::start(&lan.workers[2], arguments);
    let jobs = start_all(&lan, &[0, 1], &kinds, "SWML_TIMEOUT=600");
    lan.fabric.sh("ip link set br0 down");
    sleep(Duration::from_secs(seconds));
    lan.fabric.sh("ip link set br0 up");
    finish_all(jobs, &kinds);
}

fn a_rank_is_unplugged(rank: usize) {
    let (lan, kinds) = (Lan::new(3), [PLAIN, MIXED, EMBEDDED]);
    let _daemon = lan.serve_on(2);
    let jobs = start_all(&lan, &[0, 1], &kinds, "SWML_TIMEOUT=600");
    lan.unplug(rank);
    sleep(LONG_PAUSE);
    let silent = format!("the host of rank {rank} at 198.18.0.{} is silent", rank + 1);
    jobs[0].wait_for_warning_of(1 - rank, &[&silent, "wait up to 600s"]);
    jobs.iter().for_each(|job| job.wait_for_warning_of_any(&["does not answer UDP from"]));
    lan.plug(rank);
    jobs[0].wait_for_warning_of(1 - rank, &["the job can go on again"]);
    finish_all(jobs, &kinds);
}

#[test]
fn jobs_go_on_after_an_outage() {
    require_root!();
    side_by_side!(
        the_network_pauses(5),
        the_network_pauses(15),
        the_network_pauses(LONG_PAUSE.as_secs()),
        a_rank_is_unplugged(0),
        a_rank_is_unplugged(1),
    );
}

fn all_processes_are_suspended_for_longer_than_the_timeout() {
    let lan = Lan::new(3);
    let daemon = lan.serve_on(2);
    let settings = "SWML_EMBED=1 SWML_TIMEOUT=20 SWML_THREADS=2 --delay 0";
    let mut job = Job::start(&lan, &[0, 1, 1], &[2], settings);
    job.wait_until_on(&[0, 1, 2]);
    // The daemon pauses for a little longer, so that the ranks wake with no result to read.
    let moment = Duration::from_millis(500);
    daemon.signal(Signal::SIGSTOP);
    sleep(moment);
    job.signal(Signal::SIGSTOP);
    sleep(LONG_PAUSE);
    job.signal(Signal::SIGCONT);
    sleep(moment);
    daemon.resume();
    job.wait_until_on(&[0, 1, 2]);
    job.finish();
}

/// A late peer is no outage, so `SWML_TIMEOUT` does not limit the wait.
fn one_rank_is_stopped() {
    let lan = Lan::new(3);
    let _daemon = lan.serve_on(2);
    // These are the coordinator, a leader and a follower.
    let (ranks, kinds) = ([0, 0, 1, 2, 0, 1], [PLAIN, MIXED, MIXED, MIXED, EMBEDDED, EMBEDDED]);
    let jobs = start_all(&lan, &[0, 1, 1], &kinds, "SWML_TIMEOUT=20 --no-timeout");
    let stopped = || jobs.iter().zip(ranks).map(|(job, rank)| &job.ranks[rank]);
    stopped().for_each(|rank| rank.signal(Signal::SIGSTOP));
    sleep(LONG_PAUSE);
    stopped().for_each(Process::resume);
    finish_all(jobs, &kinds);
}

fn the_daemon_never_returns() {
    let lan = Lan::new(3);
    let daemon = lan.serve_on(2);
    let mut job = Job::start(&lan, &[0, 1], &[2], "SWML_TIMEOUT=20");
    job.wait_until_on(&[2]);
    drop(daemon);
    for rank in &mut job.ranks {
        let log = rank.wait().failure(&[]);
        let error = log.lines().last().unwrap();
        assert!(error.contains("no result for 20s") && error.contains("198.18.0.3:50099"), "{log}");
    }
}

fn udp_stops_for_good_under_calls_without_a_timeout() {
    let lan = Lan::new(3);
    let _daemon = lan.serve_on(2);
    let jobs = start_all(&lan, &[0, 1], &[PLAIN, MIXED, EMBEDDED], "SWML_TIMEOUT=20 --no-timeout");
    let _rule = Rule::add(&lan, "worker1", "drop");
    for mut job in jobs {
        // Its calls or its probes may be the first to find that out.
        job.wait_for_warning_of(1, &["from 198.18.0.2", "firewall"]);
        job.wait_for_warning(&["no share is left", "waits up to 20s"]);
        job.ranks.iter_mut().for_each(|rank| _ = rank.wait().failure(&["no result for 20s"]));
    }
}

#[test]
fn a_timeout_counts_an_outage_but_not_a_suspension() {
    require_root!();
    side_by_side!(
        all_processes_are_suspended_for_longer_than_the_timeout(),
        one_rank_is_stopped(),
        the_daemon_never_returns(),
        udp_stops_for_good_under_calls_without_a_timeout(),
    );
}
