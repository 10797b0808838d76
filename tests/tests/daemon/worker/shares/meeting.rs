//! Jobs without a daemon, whose ranks meet at rank 0.

use swml_tests::{Lan, Netns, Process, require_root};
use swml_worker::MeetingPoint;

use super::{check_sums, join, share_ips};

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
