//! Jobs without a daemon, whose ranks meet at rank 0.

use std::{
    fs,
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    thread,
    time::Duration,
};

use swml_tests::{Lan, Netns, Process, require_root, wait_until};
use swml_worker::{MeetingPoint, Worker};

use super::{check_sums, in_parallel, join, options, share_ips};

const POINT: &str = "198.18.0.1:7000";

fn start(host: &Netns, variables: &[(&str, &str)], arguments: &str) -> Process {
    let calls = "--elements 30000 --iterations 3 --timeout 60";
    let mut command = host.swml(&format!("allreduce --embed {calls} {arguments}"));
    command.envs(variables.iter().copied());
    Process::spawn(command)
}

#[test]
fn ranks_meet_at_the_address_that_a_flag_or_the_launcher_gives() {
    require_root!();
    let lan = Lan::new(2);
    let given = |rank| format!("--rank {rank} --workers 3");
    // A host's own name often leads to its loopback.
    let ranks = [
        start(&lan.workers[1], &[], &format!("{} --rendezvous 198.18.0.1", given(2))),
        start(&lan.workers[1], &[("MASTER_ADDR", "198.18.0.1")], &given(1)),
        start(&lan.workers[0], &[("SWML_RENDEZVOUS", "127.0.1.1")], &given(0)),
    ];
    for mut rank in ranks {
        assert_eq!(rank.wait().success().matches("goes to the embedded share").count(), 2);
    }
    start(&lan.workers[0], &[], &given(0)).wait().failure(&["rank 0's address"]);
}

#[test]
fn a_join_that_times_out_names_the_missing_rank() {
    require_root!();
    let lan = Lan::new(2);
    let alone = |rank: usize| {
        let mut command = lan.workers[rank].swml(&format!(
            "allreduce --embed --rendezvous 198.18.0.1 --rank {rank} --workers 2 --timeout 4"
        ));
        command.env("SWML_LOG", "off");
        Process::run(command)
    };
    alone(0).failure(&["not all 2 ranks joined", "waits for rank 1"]);
    alone(1).failure(&["198.18.0.1", "rank 0 if no daemon is named"]);
}

#[test]
fn a_meeting_point_serves_the_ranks_that_are_given_its_addresses() {
    require_root!();
    let lan = Lan::new(2);
    // The other host has no route to this one.
    lan.workers[1].sh("ip address add 198.18.9.1/24 dev eth0");
    let point = lan.workers[1].run(|| MeetingPoint::open("default").unwrap());
    assert_eq!(point.controller().split(',').count(), 2);
    let mut workers = join(&lan, &[1, 0, 0], point.controller(), true);
    assert_eq!(share_ips(&workers[1]), ["198.18.0.1", "198.18.0.2"]);
    check_sums(&mut workers, &[0, 1, 30_000]);
}

#[test]
fn a_rank_of_another_job_or_without_the_token_is_refused() {
    require_root!();
    let lan = Lan::new(2);
    let start = |rank: usize, token, job| {
        let arguments =
            format!("--rendezvous 198.18.0.1:7000 --rank {rank} --workers 2 --job {job}");
        start(&lan.workers[rank], &[("SWML_TOKEN", token)], &arguments)
    };
    let mut first = start(0, "sesame", "ours");
    start(1, "sesame", "theirs").wait().failure(&["rank 0 of another job"]);
    for token in ["", "sesam"] {
        assert!(!start(1, token, "ours").wait().failure(&["SWML_TOKEN"]).contains("sesam"));
    }
    start(0, "sesame", "theirs").wait().failure(&["TCP port 7000", "in use"]);
    start(1, "sesame", "ours").wait().success();
    first.wait().success();
}

/// Starts rank 0 of two, in a process that may have `descriptors`, and waits until it listens.
fn start_first_rank(host: &Netns, descriptors: usize) -> Process {
    let first = start(host, &[], &format!("--rendezvous {POINT} --rank 0 --workers 2"));
    wait_until("the meeting point", || host.run(|| TcpStream::connect(POINT).is_ok()));
    limit_descriptors(host, &first, descriptors);
    first
}

fn limit_descriptors(host: &Netns, process: &Process, soft: usize) {
    host.sh(&format!("prlimit --pid {} --nofile={soft}:", process.id()));
}

fn start_second_rank(host: &Netns) -> Process {
    start(host, &[], &format!("--rendezvous {POINT} --rank 1 --workers 2"))
}

#[test]
fn silent_clients_are_closed_and_leave_rank_0_its_descriptors() {
    require_root!();
    let lan = Lan::new(2);
    let mut first = start_first_rank(&lan.workers[0], 128);
    let connect = |index| {
        let mut client = TcpStream::connect(POINT).unwrap();
        // Half of them begin HTTP/2, but never make a request.
        if index % 2 == 1 {
            client.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
        }
        client
    };
    let silent: Vec<_> = lan.workers[1].run(|| (0..150).map(connect).collect());
    for mut client in &silent[..50] {
        client.set_read_timeout(Some(Duration::from_secs(8))).unwrap();
        let outcome = client.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(outcome, Ok(_) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
        assert!(first.open_descriptors() < 64);
    }
    start_second_rank(&lan.workers[1]).wait().success();
    first.wait().success();
}

#[test]
fn a_meeting_point_without_descriptors_rests_until_some_are_free() {
    require_root!();
    let lan = Lan::new(2);
    let mut first = start_first_rank(&lan.workers[0], 128);
    // Rank 0 has opened all of its own sockets once it says whom it waits for.
    first.wait_for_log("rank 1");
    limit_descriptors(&lan.workers[0], &first, 3);
    let mut second = start_second_rank(&lan.workers[1]);
    first.wait_for_log("cannot accept a connection");

    let cpu_ticks = || -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/stat", first.id())).unwrap();
        status.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
    };
    let before = cpu_ticks();
    thread::sleep(Duration::from_secs(1));
    assert!(cpu_ticks() - before < 20, "it spins");

    limit_descriptors(&lan.workers[0], &first, 128);
    second.wait().success();
    first.wait().success();
}

#[test]
fn jobs_of_one_name_follow_each_other_though_rank_0_is_slow_to_leave() {
    require_root!();
    let lan = Lan::new(2);
    in_parallel([0, 1, 1], |rank, host| {
        lan.workers[host].enter();
        for _ in 0..3 {
            let mut worker = Worker::join(&options("", rank, 3, true)).unwrap();
            let mut values = [1];
            worker.allreduce(&mut values).unwrap();
            assert_eq!(values, [3]);
            if rank == 0 {
                thread::sleep(Duration::from_millis(300));
            }
        }
    });
}
