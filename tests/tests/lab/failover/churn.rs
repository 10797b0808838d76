//! Daemons that come and go many times, and during a recovery.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use nix::sys::signal::Signal;
use swml_tests::{Daemon, Job, Lan, Link, Process, Rule, Veth, require_root, side_by_side};

/// The KiB that the files have which a rank shares with the others on its host.
fn shared_kib(rank: &Process) -> u64 {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", rank.id())).unwrap().flatten();
    let is_shared = |it: &fs::DirEntry| {
        fs::read_link(it.path()).is_ok_and(|file| file.to_string_lossy().starts_with("/memfd:"))
    };
    descriptors.filter(is_shared).map(|it| fs::metadata(it.path()).unwrap().blocks() / 2).sum()
}

/// The KiB of those files that it uses now.
fn mapped_kib(rank: &Process) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{}/maps", rank.id())).unwrap();
    let len = |line: &str| {
        let mut edges = line.split(['-', ' ']).map(|edge| u64::from_str_radix(edge, 16).unwrap());
        edges.next().unwrap().abs_diff(edges.next().unwrap())
    };
    maps.lines().filter(|line| line.contains("/memfd:")).map(len).sum::<u64>() / 1024
}

#[test]
fn many_epochs_leave_no_memory_and_no_descriptors_behind() {
    require_root!();
    let lan = Lan::new(3);
    let mut daemon = lan.serve_on(2);
    let mut job = Job::start(&lan, &[0, 1, 0, 1], &[2], "SWML_EMBED=1 SWML_THREADS=2 --delay 0");
    let mut usage_after = |restarts| {
        for _ in 0..restarts {
            job.wait_until_on(&[0, 1, 2]);
            daemon.stop(Signal::SIGTERM).success();
            job.wait_until_on(&[0, 1]);
            daemon = lan.serve_on(2);
        }
        job.wait_until_on(&[0, 1, 2]);
        let leader = &job.ranks[1];
        let (shared, mapped) = (shared_kib(leader), mapped_kib(leader));
        assert!((1..=mapped).contains(&shared), "{shared} KiB are shared, and {mapped} mapped");
        [mapped, leader.status_field("RssAnon").parse().unwrap(), leader.open_descriptors() as u64]
    };
    // The heap takes a few epochs to reach its size.
    let (before, after) = (usage_after(3), usage_after(7));
    let is_steady = |(before, after): (&u64, u64)| after < before * 3 / 2;
    assert!(before.iter().zip(after).all(is_steady), "{before:?} became {after:?}");
    job.finish();
}

/// The queues keep packets of each epoch on their way during the next. Daemons die at once, or so
/// soon after each other that the second is lost while the job recovers from the first.
#[test]
fn daemons_die_during_recoveries_on_links_with_queues() {
    require_root!();
    let lan = Lan::new(7);
    (0..7).for_each(|it| lan.shape(Some(it), Link { megabits: 50, queue_kib: 64, burst_kib: 16 }));
    let check = |settings: &str, hosts: &[usize], pause| {
        let mut daemons = Vec::from_iter((2..7).map(|host| lan.serve_on(host)));
        let mut job = Job::start(&lan, &[0, 1, 1], &[2, 3, 4, 5, 6], settings);
        job.wait_until_on(&[hosts, &[2, 3, 4, 5, 6]].concat());
        for daemon in daemons.drain(..4) {
            drop(daemon);
            thread::sleep(Duration::from_millis(pause));
        }
        job.wait_until_on(&[hosts, &[6]].concat());
        job.finish();
    };
    for pause in [0, 5, 200] {
        check("--delay 0", &[], pause);
        check("--delay 0 SWML_EMBED=1 SWML_THREADS=2", &[0, 1], pause);
    }
}

/// The roll call needs the rank, so the second daemon dies before the job has left the first.
fn daemons_die_while_a_rank_is_stopped() {
    let lan = Lan::new(4);
    let [first, second] = [2, 3].map(|host| lan.serve_on(host));
    let mut job = Job::start(&lan, &[0, 1], &[2, 3], "");
    job.wait_until_on(&[2, 3]);
    job.ranks[1].signal(Signal::SIGSTOP);
    drop(first);
    job.wait_for_warning_of(0, &["198.18.0.3:50099"]);
    drop(second);
    let _first = lan.serve_on(2);
    job.ranks[1].resume();
    job.wait_until_on(&[2]);
    job.finish();
}

fn a_daemon_that_flaps_is_kept_out_for_longer_each_time() {
    let lan = Lan::new(4);
    let [mut flapping, _steady] = [2, 3].map(|host| lan.serve_on(host));
    let mut job = Job::start(&lan, &[0, 1], &[2, 3], "--delay 50");
    for wait in [0, 2, 4, 8] {
        job.wait_until_on(&[2, 3]);
        flapping.stop(Signal::SIGKILL);
        job.wait_until_on(&[3]);
        let restarted = Instant::now();
        flapping = lan.serve_on(2);
        job.wait_until_on(&[2, 3]);
        assert!(restarted.elapsed().as_secs() >= wait, "it was kept out for less than {wait} s");
    }
    job.ranks[0].wait_for_log("198.18.0.3:50099 has failed 4 times, and is kept out for 8s");
    job.finish();
}

fn daemons_that_read_frames_on_two_cores_replace_each_other() {
    let lan = Lan::with(4, Veth { queues: 2, ..Veth::default() });
    let serve = |host: usize| {
        let backend = ["af-xdp", "af-packet"][host - 2];
        let arguments = format!("--interface eth0 --backend {backend} --cores 0,1 --idle-sleep 0");
        Daemon::start(&lan.workers[host], &arguments)
    };
    let mut daemons = [2, 3].map(serve);
    let mut job = Job::start(&lan, &[0, 1], &[2, 3], "SWML_THREADS=2");
    for (host, other) in [(2, 3), (3, 2)] {
        job.wait_until_on(&[2, 3]);
        daemons[host - 2].stop(Signal::SIGKILL);
        job.wait_until_on(&[other]);
        daemons[host - 2] = serve(host);
    }
    job.wait_until_on(&[2, 3]);
    job.finish();
}

fn the_only_daemon_is_upgraded() {
    let lan = Lan::new(3);
    let mut daemon = lan.serve_on(2);
    let mut job = Job::start(&lan, &[0, 1], &[2], "");
    job.wait_until_on(&[2]);
    daemon.stop(Signal::SIGTERM).success();
    let _daemon = lan.serve_on(2);
    job.wait_until_on(&[2]);
    job.finish();
}

/// Each daemon has its own faults, so at times none is left. The hosts lose 2% of their UDP too.
fn faults_come_at_random(seed: u64) {
    let lan = Lan::new(5);
    let _losses =
        ["worker0", "worker1"].map(|it| Rule::add(&lan, it, "numgen random mod 50 0 drop"));
    let daemons = [2, 3, 4].map(|host| (host, lan.serve_on(host)));
    let mut jobs = ["", "SWML_EMBED=1 SWML_THREADS=2"]
        .map(|settings| Job::start(&lan, &[0, 1, 1], &[2, 3, 4], settings));
    jobs.iter_mut().for_each(Job::wait_for_calls);
    let torment = |(host, mut daemon): (usize, Daemon)| {
        let (mut rng, port) = (Rng::with_seed(seed << 8 | host as u64), format!("worker{host}"));
        let pause = |rng: &mut Rng| thread::sleep(Duration::from_millis(rng.u64(..3000)));
        for _ in 0..6 {
            match rng.u8(..5) {
                fault @ (0 | 1) => {
                    daemon.stop(if fault == 0 { Signal::SIGKILL } else { Signal::SIGTERM });
                    daemon = lan.serve_on(host);
                }
                2 => {
                    daemon.signal(Signal::SIGSTOP);
                    pause(&mut rng);
                    daemon.resume();
                }
                3 => {
                    lan.unplug(host);
                    pause(&mut rng);
                    lan.plug(host);
                }
                _ => {
                    let _rule = Rule::add(&lan, &port, "drop");
                    pause(&mut rng);
                }
            }
            pause(&mut rng);
        }
        daemon
    };
    let _daemons = thread::scope(|scope| {
        daemons.map(|it| scope.spawn(move || torment(it))).map(|it| it.join().unwrap())
    });
    for mut job in jobs {
        job.wait_for_calls();
        job.finish();
    }
}

#[test]
fn killed_daemons_come_back() {
    require_root!();
    side_by_side!(
        daemons_die_while_a_rank_is_stopped(),
        the_only_daemon_is_upgraded(),
        faults_come_at_random(1),
        a_daemon_that_flaps_is_kept_out_for_longer_each_time(),
        daemons_that_read_frames_on_two_cores_replace_each_other(),
    );
}
