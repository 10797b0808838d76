//! Real daemons and workers on a network that delays, reorders and loses frames, or has a slow link.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use swml_tests::{Daemon, Faults, FaultySwitch, Job, Lan, Link, Process, Station, require_root};

const RANKS: [usize; 4] = [0, 1, 2, 3];
/// The host of the daemon.
const SPARE: usize = RANKS.len();

#[derive(Clone, Copy)]
enum Shares {
    Daemon,
    Embedded,
}

struct Network {
    lan: Lan,
    switch: FaultySwitch,
    daemon: Option<Daemon>,
}

impl Network {
    fn new(shares: Shares, faults: Faults) -> Self {
        let lan = Lan::new(RANKS.len() + 1);
        let switch = FaultySwitch::install(&lan, faults);
        let daemon = matches!(shares, Shares::Daemon).then(|| lan.serve_on(SPARE));
        Self { lan, switch, daemon }
    }
}

fn calm() -> Faults {
    Faults::round_trip(5)
}

fn jitter() -> Faults {
    Faults { jitter: Duration::from_micros(200), ..calm() }
}

fn late_frames() -> Faults {
    Faults { late: 0.01, lateness: Duration::from_millis(1), ..calm() }
}

/// One job goes through every fault, and keeps all of its shares.
fn sums_are_exact(shares: Shares) {
    let Network { lan, switch, daemon } = &Network::new(shares, calm());
    let embedded = format!("SWML_EMBED=1 SWML_RENDEZVOUS={}", Station::worker(0).ip);
    let (mut job, servers) = match daemon {
        Some(_) => (Job::start(lan, &RANKS, &[SPARE], ""), &[SPARE][..]),
        None => (Job::start(lan, &RANKS, &[], &embedded), &RANKS[..]),
    };
    job.wait_until_on(servers);
    for faults in [late_frames(), Faults { loss: 0.005, ..Faults::round_trip(2) }, jitter()] {
        let before = switch.harm();
        switch.set(faults);
        job.wait_until_on(servers);
        let after = switch.harm();
        if faults.loss > 0.0 {
            assert!(after.lost > before.lost, "nothing was lost");
        } else {
            assert!(after.overtaken > before.overtaken, "nothing was reordered by {faults:?}");
        }
    }

    // The delay jumps up and down in the middle of calls, for a bounded time.
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let round_trips = [1, 20, 2, 8].into_iter().cycle().take(1000);
            for milliseconds in round_trips.take_while(|_| !is_done.load(Relaxed)) {
                switch.set(Faults::round_trip(milliseconds));
                thread::sleep(Duration::from_millis(60));
            }
        });
        job.wait_until_on(servers);
        is_done.store(true, Relaxed);
    });
    job.finish();
}

#[test]
fn sums_through_a_daemon_are_exact() {
    require_root!();
    sums_are_exact(Shares::Daemon);
}

#[test]
fn sums_through_embedded_shares_are_exact() {
    require_root!();
    sums_are_exact(Shares::Embedded);
}

/// The share of all ranks' packets that they sent again.
fn resent(shares: Shares, faults: Faults) -> f64 {
    let Network { lan, switch, daemon } = &Network::new(shares, faults);
    let servers = match daemon {
        Some(_) => format!("--controller {}", Station::worker(SPARE).ip),
        None => format!("--embed --rendezvous {}", Station::worker(0).ip),
    };
    let ranks = RANKS.map(|rank| {
        Process::spawn(lan.workers[rank].swml(&format!(
            "allreduce {servers} --rank {rank} --workers {} --elements 262144 --iterations 2 --json",
            RANKS.len()
        )))
    });
    let reports = ranks.map(|mut rank| rank.wait().json());
    assert!(reports.iter().all(|report| report["verified"] == true), "{reports:?}");
    let harm = switch.harm();
    assert!(harm.lost == 0 && harm.overtaken > 0, "{harm:?}");
    let total = |key| reports.iter().map(|report| report[key].as_f64().unwrap()).sum::<f64>();
    total("retransmissions") / total("packets_sent")
}

fn reordering_is_not_taken_for_loss(shares: Shares) {
    let resent = [jitter(), late_frames()].map(|faults| resent(shares, faults));
    assert!(resent.iter().all(|&it| it < 0.02), "with jitter and with late frames: {resent:.3?}");
}

#[test]
fn reordering_on_the_way_to_a_daemon_is_not_taken_for_loss() {
    require_root!();
    reordering_is_not_taken_for_loss(Shares::Daemon);
}

#[test]
fn reordering_between_embedded_shares_is_not_taken_for_loss() {
    require_root!();
    reordering_is_not_taken_for_loss(Shares::Embedded);
}

/// Runs a job on links of 20 Mbit/s and one of `megabits`, until it has said `warning` and no more.
fn says_once(slow_host: usize, megabits: u32, warning: &str) {
    let lan = Lan::new(RANKS.len() + 1);
    for host in 0..=SPARE {
        let megabits = if host == slow_host { megabits } else { 20 };
        lan.shape(Some(host), Link { megabits, queue_kib: 256, burst_kib: 0 });
    }
    let _daemon = lan.serve_on(SPARE);
    let mut job = Job::start(&lan, &RANKS, &[SPARE], "SWML_EMBED=1 --delay 0");
    job.wait_for_warning_of_any(&[warning, &Station::worker(slow_host).ip.to_string()]);
    job.wait_for_calls();
    job.finish();
    assert_eq!(job.warnings().iter().filter(|line| line.contains(warning)).count(), 1);
}

#[test]
fn a_job_says_once_that_it_has_left_a_slow_daemon_out() {
    require_root!();
    says_once(SPARE, 1, "a daemon is left out");
}

#[test]
fn a_job_says_once_that_a_slow_host_serves_no_share() {
    require_root!();
    says_once(2, 8, "the share of rank 2 is left out");
}
