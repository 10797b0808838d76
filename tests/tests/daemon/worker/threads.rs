//! Ranks that send their long calls with several threads.

use std::{sync::Arc, time::Duration};

use swml_tests::{Lan, Loopback, Netns, Process, require_root};
use swml_worker::{Error, Op, Options, Reduction, Worker};

use super::{WAYS, assert_says, check_sums, in_parallel, join, tampering::Rule, try_join};
use crate::rig::QUIET;

/// Three threads take part in a call from this many `i32` or `f32` on.
const LEAST_FOR_THREE: usize = 3 * (16 << 10);
const LONG: usize = 300_000;

/// Each thread gets 32 slots, and so [`SECOND_THREAD`] tells their packets apart.
fn two_threads(options: &mut Options) {
    (options.threads, options.window) = (Some(2), Some(64));
}

/// Matches the low byte of a packet's slot.
const SECOND_THREAD: &str = "@th,192,8 >= 32";

#[test]
fn every_length_is_summed_under_loss_and_no_packet_is_handed_off() {
    require_root!();
    for backend in ["af-packet", "udp"] {
        let lan = Lan::new(3);
        let daemon =
            lan.serve(&format!("--backend {backend} --cores 0,1 --stripe 8 --idle-sleep 0"));
        let mut workers = join(&lan.workers, lan.controller_address(), |it| it.threads = Some(3));
        daemon.try_admin("set loss --ingress 0.01 --egress 0.01 --seed 7").success();
        let lengths = [0, LONG, 1, LEAST_FOR_THREE - 1, LEAST_FOR_THREE, LEAST_FOR_THREE + 1, 7];
        assert!(check_sums(&mut workers, &lengths) > 0);

        let (worker, blocks) =
            (&workers[0], |len: &usize| (4 * len).div_ceil(workers[0].payload()));
        let counts = worker.statistics();
        let expected: usize = lengths.iter().map(|len| 2 * blocks(len).max(1)).sum();
        assert_eq!(worker.threads(), 3);
        assert_eq!(counts.packets_sent - counts.retransmissions, expected as u64);
        for core in daemon.admin("show cores").as_array().unwrap() {
            assert!(core["packets"].as_u64() > Some(1000) && core["handed_in"] == 0, "{core:#}");
        }
    }
}

#[test]
fn threads_with_less_than_a_stripe_each_reach_its_core() {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("--cores 0,1 --stripe 64 --idle-sleep 0");
    let mut workers = join(&vec![Netns::machine(); 2], loopback.controller_address(), |it| {
        (it.threads, it.window, it.payload) = (Some(4), Some(200), Some(1024));
    });
    check_sums(&mut workers, &[LONG]);
    assert_eq!(workers[0].window(), 128);
    for core in daemon.admin("show cores").as_array().unwrap() {
        assert!(core["packets"].as_u64() > Some(1000) && core["handed_in"] == 0, "{core:#}");
    }
}

#[test]
fn short_and_long_calls_are_in_flight_together() {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("--idle-sleep 0");
    let workers = join(&vec![Netns::machine(); 2], loopback.controller_address(), |it| {
        it.threads = Some(3);
    });
    daemon.try_admin("set loss --ingress 0.01 --egress 0.01 --seed 7").success();
    // These and their sums are exact in `bf16`.
    let values = |call: usize, factor: usize| -> Vec<f32> {
        let len = [5, LONG + call, 0, 2 * LEAST_FOR_THREE + 1, 900][call % 5];
        (0..len).map(|at| ((at / 3 + call) % 83 * factor) as f32).collect()
    };
    in_parallel(workers, |rank, mut worker| {
        let start = |call| {
            let input: Arc<[f32]> = values(call, rank + 1).into();
            let reduction = [Op::Sum.into(), Reduction::bf16_on_wire(Op::Sum)][call % 2];
            worker.start(input.clone(), vec![-1.0; input.len()], reduction)
        };
        for (call, handle) in (0..30).map(start).collect::<Vec<_>>().into_iter().enumerate() {
            let (input, output) = handle.wait().unwrap();
            assert!(*input == *values(call, rank + 1) && output == values(call, 3), "call {call}");
        }
        worker
    });
}

#[test]
fn ranks_use_as_many_threads_as_all_have_slots_for() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = lan.serve("--idle-sleep 0");
    let agreed = |adjust: &(dyn Fn(&mut Options) + Sync)| {
        let mut workers = join(&lan.workers, lan.controller_address(), adjust);
        check_sums(&mut workers, &[100_000]);
        workers.iter().map(Worker::threads).collect::<Vec<_>>()
    };
    assert_eq!(agreed(&|it| it.threads = Some([16, 3][it.rank])), [3, 3]);
    assert_eq!(agreed(&|it| (it.threads, it.window) = (Some(4), Some([99, 23][it.rank]))), [2, 2]);
    for way in &WAYS[1..] {
        let adjust =
            |it: &mut Options| (it.threads, (it.transport, it.tofino_format)) = (Some(4), *way);
        assert_eq!(agreed(&adjust), [1, 1]);
    }
}

#[test]
fn the_count_comes_from_the_option_or_else_the_variable() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("--idle-sleep 0");
    let run = |variable: &str, arguments: &str| {
        let mut command = Netns::machine().swml(&format!(
            "allreduce --controller {} --rank 0 --workers 1 --iterations 1 --json {arguments}",
            loopback.controller_address()
        ));
        command.env("SWML_THREADS", variable);
        Process::run(command)
    };
    assert_eq!(run(" 3\r\n", "").json()["threads"], 3);
    assert_eq!(run("many", "--threads 2").json()["threads"], 2);
    assert_eq!(run("", "").json()["threads"], 1);
    run("many", "").failure(&["1 to 16 threads", "SWML_THREADS is \"many\""]);
    run("2", "--threads 17").failure(&["1 to 16 threads, not 17"]);
}

#[test]
fn a_call_that_is_as_long_as_another_ranks_first_piece_is_a_mismatch() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("--idle-sleep 0");
    let workers = join(&vec![Netns::machine(); 2], loopback.controller_address(), |it| {
        (it.threads, it.payload) = (Some(2), Some(1024));
    });
    in_parallel(workers, |rank, mut worker| {
        let error = worker.allreduce(&mut vec![1; (rank + 1) << 14]).unwrap_err();
        assert_says(&error, &["not in the same call"]);
    });
}

#[test]
fn a_call_waits_for_its_last_thread_and_fails_with_it() {
    require_root!();
    let lan = Lan::new(1);
    let _daemon = lan.serve("--backend af-packet --idle-sleep 0");
    let mut worker = try_join(&lan.workers[0], lan.controller_address(), (0, 1), |options| {
        two_threads(options);
        options.call_timeout = Some(Duration::from_secs(4));
    })
    .unwrap();
    let blocked = || Rule::add(&lan, "worker0", &format!("{SECOND_THREAD} drop"));

    let rule = blocked();
    let calls = [LONG, 1].map(|len| worker.start(vec![7; len], vec![0; len], Op::Sum));
    assert!(!calls[0].wait_for(QUIET) && !calls[1].is_done());
    drop(rule);
    assert!(calls.into_iter().map(|call| call.wait().unwrap()).all(|(input, sums)| input == sums));

    let _rule = blocked();
    worker.allreduce(&mut [1; 1000]).unwrap();
    let error = worker.allreduce(&mut vec![1; LONG]).unwrap_err();
    assert_says(&error, &["no result"]);
}

#[test]
fn a_mismatch_on_the_first_thread_spares_the_call_that_another_is_finishing() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = lan.serve("--backend af-packet --idle-sleep 0");
    let mut workers = join(&lan.workers, lan.controller_address(), two_threads);
    let rule = Rule::add(&lan, "worker0", &format!("{SECOND_THREAD} drop"));
    let mut start = |rank: usize| {
        [LONG, 1 + rank].map(|len| workers[rank].start_in_place(vec![1; len], Op::Sum))
    };
    let [[first, mismatched], [other, _]] = [start(0), start(1)];
    assert!(!first.wait_for(3 * QUIET));
    drop(rule);
    assert!([first, other].into_iter().all(|call| call.wait().unwrap() == vec![2; LONG]));
    assert_says(&mismatched.wait().unwrap_err(), &["not in the same call"]);
}

#[test]
fn waiting_threads_are_stopped_by_a_departure_and_by_cancelling() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("--idle-sleep 0");
    for is_cancelled in [false, true] {
        let hosts = vec![Netns::machine(); 2];
        let mut workers = join(&hosts, loopback.controller_address(), two_threads);
        let call = workers[0].start_in_place(vec![1; LONG], Op::Sum);
        assert!(!call.wait_for(QUIET));
        match is_cancelled {
            true => workers[0].canceller().cancel(),
            false => workers.truncate(1),
        }
        match call.wait().unwrap_err() {
            Error::Cancelled if is_cancelled => {}
            Error::RankLeft { rank: 1, .. } if !is_cancelled => {}
            error => panic!("{error}"),
        }
    }
}
