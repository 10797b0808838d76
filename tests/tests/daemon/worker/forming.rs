//! Ranks that come twice, come late, go or do not belong, while a named job forms.

use std::thread;

use nix::sys::signal::Signal;
use swml_tests::{Daemon, Lan, Loopback, Netns, require_root, wait_until};
use swml_worker::{Error, Options, Transport};

use super::{
    TRANSPORTS, assert_says, check_sums, in_parallel, join, start_rank, tampering::Rule, try_join,
};

fn wait_for_log_lines(daemon: &Daemon, text: &str, count: usize) {
    wait_until(text, || daemon.log().matches(text).count() >= count);
}

#[test]
fn a_newcomer_neither_ends_nor_joins_a_running_job() {
    require_root!();
    let lan = Lan::new(2);
    for transport in TRANSPORTS {
        let (daemon, controller) = (lan.serve("--idle-sleep 0"), lan.controller_address());
        let adjust = |options: &mut Options| options.transport = transport;
        let mut running = join(&lan.workers, controller, adjust);
        thread::scope(|scope| {
            let stray = scope.spawn(|| try_join(&lan.workers[0], controller, (0, 2), adjust));
            wait_for_log_lines(&daemon, "worker joined", 3);
            check_sums(&mut running, &[1000]);
            assert!(!stray.is_finished());

            let partner = try_join(&lan.workers[1], controller, (1, 2), adjust).unwrap();
            let mut second = vec![stray.join().unwrap().unwrap(), partner];
            in_parallel([&mut running, &mut second], |job, workers| {
                check_sums(workers, &[20_000 + job; 3])
            });
        });
        check_sums(&mut running, &[1000]);
    }
}

#[test]
fn a_rank_claimed_twice_fails_the_job_and_names_both_addresses() {
    require_root!();
    let lan = Lan::new(3);
    for transport in TRANSPORTS {
        let (daemon, controller) = (lan.serve("--idle-sleep 0"), lan.controller_address());
        let adjust = |options: &mut Options| options.transport = transport;
        in_parallel([0, 1, 1], |host, rank| {
            // A rank that came after the failure would begin a new job.
            wait_for_log_lines(&daemon, "worker joined", host);
            let error = try_join(&lan.workers[host], controller, (rank, 3), adjust).unwrap_err();
            assert_says(&error, &["rank 1 of job", "twice", "198.18.0.2:", "198.18.0.3:"]);
        });
        check_sums(&mut join(&lan.workers, controller, adjust), &[1000]);
    }
}

#[test]
fn a_rank_that_is_unlike_the_others_is_refused_and_they_go_on() {
    require_root!();
    let lan = Lan::new(2);
    let (daemon, controller) = (lan.serve("--idle-sleep 0"), lan.controller_address());
    thread::scope(|scope| {
        let first = scope.spawn(|| try_join(&lan.workers[0], controller, (0, 2), |_| {}).unwrap());
        daemon.wait_for_log("worker joined");
        let second = |workers, transport| {
            try_join(&lan.workers[1], controller, (1, workers), |it| it.transport = transport)
        };
        for (workers, transport, phrase) in
            [(3, Transport::Udp, "3 workers over UDP"), (2, Transport::Roce, "2 workers over RoCE")]
        {
            let error = second(workers, transport).unwrap_err();
            assert!(matches!(error, Error::Refused(_)), "{error}");
            assert_says(&error, &["2 workers over UDP", phrase]);
        }
        let second = second(2, Transport::Udp).unwrap();
        check_sums(&mut [first.join().unwrap(), second], &[1000]);
    });
}

#[test]
fn any_rank_may_restart_during_set_up() {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("");
    let start = |rank| {
        let arguments = format!("--workers 3 --rank {rank}");
        start_rank(&Netns::machine(), loopback.controller_address(), &arguments)
    };
    let mut ranks = vec![start(0), start(1)];
    for rank in [1, 0] {
        wait_for_log_lines(&daemon, "worker joined", 3 - rank);
        ranks[rank].stop(Signal::SIGKILL);
        ranks[1 - rank].wait_for_log(&format!("rank {rank} has left"));
        ranks[rank] = start(rank);
    }
    ranks.push(start(2));
    ranks.iter_mut().for_each(|rank| drop(rank.wait().success()));
}

#[test]
fn a_rank_gets_its_last_result_after_the_others_have_begun_the_next_launch() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = lan.serve("--idle-sleep 0");
    // These match a native result, and a RoCE write.
    for (transport, result) in [(Transport::Udp, "@th,72,8 1"), (Transport::Roce, "@th,64,8 0x2b")]
    {
        let rule = format!("ip daddr 198.18.0.2 {result} numgen inc mod 2 == 0 drop");
        let _rule = Rule::add(&lan, "switch", &rule);
        let resent = in_parallel(&lan.workers, |rank, host| {
            let launch = |launch: i32| {
                let adjust = |options: &mut Options| options.transport = transport;
                let mut worker =
                    try_join(host, lan.controller_address(), (rank, 2), adjust).unwrap();
                let mut values = [launch; 16];
                worker.allreduce(&mut values).unwrap();
                assert_eq!(values, [2 * launch; 16]);
                worker.statistics().retransmissions
            };
            (1..=5).map(launch).sum::<u64>()
        });
        assert!(resent[1] > 0, "nothing lost");
    }
}
