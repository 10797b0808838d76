//! Ranks that die or finish while others depend on them.

use std::{thread, time::Duration};

use nix::sys::signal::Signal;
use swml_tests::{Lan, Process, TIMEOUT, require_root, wait_until};
use swml_worker::{Op, Worker};

use super::{
    super::{assert_says, tampering::Rule},
    ENDLESS, SWITCH, check_sums, in_parallel, input, join, options, serve, start, sums,
    wait_until_joined,
};

#[test]
fn a_killed_leader_follower_or_rank_0_is_named_by_all() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = serve(&lan.switch, "");
    let ways = ["--controller 198.18.0.254", "--rendezvous 198.18.0.1"];
    in_parallel(ways.into_iter().flat_map(|way| [(way, 0), (way, 2), (way, 3)]), |case, it| {
        let (way, victim) = it;
        let mut ranks =
            start(&lan, &[0, 0, 1, 1], &format!("--embed {way} --job {case} {ENDLESS}"));
        wait_until_joined(&ranks);
        ranks.remove(victim).stop(Signal::SIGKILL);
        let name = format!("rank {victim} at 198.18.0.{} has left", 1 + victim / 2);
        ranks.iter_mut().for_each(|rank| drop(rank.wait().failure(&[&name, "process has ended"])));
    });
}

#[test]
fn rank_0_is_not_blamed_when_it_leaves_because_of_another() {
    require_root!();
    let lan = Lan::new(2);
    let mut workers = join(&lan, &[0, 1, 1], "", true);
    check_sums(&mut workers, &[1000]);
    let calls = [0, 1].map(|rank| workers[rank].start_in_place([1; 1000], Op::Sum));
    workers[2].canceller().cancel();
    drop(workers.remove(2));
    // Rank 0 takes the meeting point with it while rank 1 still hopes for a result.
    drop(workers.remove(0));
    let [_, call] = calls;
    assert_says(&call.wait().unwrap_err(), &["rank 2 at 198.18.0.2 has left"]);
}

#[test]
fn a_share_stays_until_the_others_have_their_results() {
    require_root!();
    let lan = Lan::new(2);
    let workers = join(&lan, &[0, 0, 1, 1], "", true);
    // A small call goes to the first host, which sends the other nothing but its result.
    let _rule = Rule::add(&lan, "worker0", "numgen inc mod 1000000 < 3 drop");
    in_parallel(workers, |rank, mut worker| {
        let mut values = input(rank, 0, 10);
        worker.allreduce(&mut values).unwrap();
        assert_eq!(values, sums(4, 0, 10));
    });
}

#[test]
fn a_share_stays_even_if_its_rank_abandons_a_later_call() {
    require_root!();
    let lan = Lan::new(2);
    let [mut first, mut second] = join(&lan, &[0, 1], "", true).try_into().unwrap();
    let _rule = Rule::add(&lan, "worker0", "numgen inc mod 1000000 < 3 drop");
    let call = second.start_in_place([1], Op::Sum);
    first.allreduce(&mut [2]).unwrap();
    let abandoned = first.start_in_place([0], Op::Sum);
    drop(first);
    assert_says(&abandoned.wait().unwrap_err(), &["cancelled"]);
    assert_eq!(call.wait().unwrap(), [3]);
}

#[test]
fn a_rank_does_not_wait_for_peers_that_merely_keep_their_workers() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = serve(&lan.switch, "");
    for controllers in [SWITCH, ""] {
        let start = |rank: usize| {
            let mut options = options(controllers, rank, 4, true);
            options.call_timeout = Some(TIMEOUT * 10);
            lan.workers[rank / 2].run(|| Worker::join(&options).unwrap())
        };
        let mut workers = in_parallel(0..4, |rank, _| start(rank));
        check_sums(&mut workers, &[30_000]);
        let first = workers.remove(0);
        let leaving = thread::spawn(|| drop(first));
        wait_until("rank 0 to leave", || leaving.is_finished());
        for mut worker in workers {
            assert_says(&worker.allreduce(&mut [1]).unwrap_err(), &["rank 0", "it has finished"]);
        }
    }
}

#[test]
fn a_leader_that_is_paused_in_the_last_call_fails_nobody() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = serve(&lan.switch, "");
    let mut ranks = [(0, 2000), (1, 0), (1, 0)]
        .into_iter()
        .enumerate()
        .map(|(rank, (host, delay))| {
            Process::spawn(lan.workers[host].swml(&format!(
                "allreduce --controller {SWITCH} --embed --rank {rank} --workers 3 --elements 16 \
             --iterations 1 --delay {delay} --timeout 60"
            )))
        })
        .collect::<Vec<_>>();
    wait_until_joined(&ranks);
    thread::sleep(Duration::from_secs(1));
    ranks[1].signal(Signal::SIGSTOP);
    // Rank 0 finishes meanwhile, unless the machine is so slow that rank 1 has not sent yet.
    thread::sleep(Duration::from_millis(3500));
    ranks[1].signal(Signal::SIGCONT);
    ranks.iter_mut().for_each(|rank| drop(rank.wait().success()));
}

#[test]
fn a_bad_argument_fails_no_earlier_call_on_any_rank() {
    require_root!();
    let lan = Lan::new(2);
    let [mut first, mut second] = join(&lan, &[0, 1], "", true).try_into().unwrap();
    let valid = first.start_in_place([2], Op::Sum);
    assert_says(&first.start_in_place([0], Op::Avg).wait().unwrap_err(), &["avg is for floats"]);
    let later = first.start_in_place([5], Op::Sum);
    // The second rank loses its result, and must fetch it from the share of the one that has failed.
    let _rule = Rule::add(&lan, "worker0", "numgen inc mod 1000000 < 2 drop");
    assert_eq!(second.start_in_place([1], Op::Sum).wait().unwrap(), [3]);
    assert_eq!(valid.wait().unwrap(), [3]);
    assert_says(&later.wait().unwrap_err(), &["an earlier call failed"]);
    assert_says(&second.allreduce(&mut [1]).unwrap_err(), &["rank 0", "bad argument"]);
}
