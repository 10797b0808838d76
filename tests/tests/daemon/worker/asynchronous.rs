//! Calls that return a handle.

use std::{sync::Arc, thread};

use swml_tests::{Lan, Loopback, Netns, require_root};
use swml_worker::{Call, Error, Op, Worker};

use super::{WAYS, assert_says, in_parallel, join};
use crate::rig::QUIET;

/// Gives `check` two ranks in each of the [`WAYS`], and tells it whether their job has a name.
fn in_each_way(loss: f64, check: impl Fn(Vec<Worker>, bool)) {
    let lan = Lan::new(2);
    let daemon = lan.serve("--idle-sleep 0");
    daemon.try_admin(&format!("set loss --ingress {loss} --egress {loss} --seed 7")).success();
    for way in WAYS {
        println!("{way:?}");
        let workers = join(&lan.workers, lan.controller_address(), |options| {
            (options.transport, options.tofino_format) = way;
        });
        check(workers, !way.1);
    }
}

/// A call's values times `factor`. Lengths vary from nothing to several packets.
fn values(call: usize, factor: usize) -> Vec<i32> {
    (0..call % 7 * 211).map(|at| ((1000 * call + at) * factor) as i32).collect()
}

#[test]
fn hundreds_of_calls_are_in_flight_and_leave_their_input_alone() {
    require_root!();
    in_each_way(0.005, |mut workers, _| {
        let mut start_all = |rank: usize| -> Vec<_> {
            let start = |call| {
                let input: Arc<[i32]> = values(call, rank + 1).into();
                workers[rank].start(input.clone(), vec![-1; input.len()], Op::Sum)
            };
            (1..=200).map(start).collect()
        };
        let early = start_all(0);
        assert!(!early[0].wait_for(QUIET) && !early.iter().any(Call::is_done));
        for (rank, calls) in [(1, start_all(1)), (0, early)] {
            for (call, handle) in (1..201).zip(calls).rev() {
                let (input, output) = handle.wait().unwrap();
                assert_eq!((input.to_vec(), output), (values(call, rank + 1), values(call, 3)));
            }
        }
    });
}

#[test]
fn blocking_calls_take_their_turn_among_the_others() {
    require_root!();
    in_each_way(0.005, |workers, _| {
        in_parallel(workers, |rank, mut worker| {
            let mut started = Vec::<(usize, Call<Vec<i32>>)>::new();
            for call in 0..100 {
                let mut own = values(call, rank + 1);
                if (call + 1) % [5, 20][rank] == 0 {
                    worker.allreduce(&mut own).unwrap();
                    assert_eq!(own, values(call, 3));
                    assert!(started.iter().all(|(_, earlier)| earlier.is_done()));
                } else if call % 11 == rank {
                    drop(worker.start_in_place(own, Op::Sum));
                } else {
                    started.push((call, worker.start_in_place(own, Op::Sum)));
                }
            }
            for (call, handle) in started {
                assert_eq!(handle.wait().unwrap(), values(call, 3));
            }
            worker
        });
    });
}

/// Rank 0 has gone, with calls that rank 1 has not made.
fn assert_is_told(mut worker: Worker) {
    assert_says(&worker.allreduce(&mut vec![1; 1 << 20]).unwrap_err(), &["rank 0 at 198.18.0.1"]);
}

#[test]
fn another_thread_cancels_all_calls() {
    require_root!();
    in_each_way(0.0, |mut workers, is_named| {
        let (worker, start) =
            (&mut workers[0], |it: &mut Worker| it.start_in_place(vec![1; 1 << 20], Op::Sum));
        let (canceller, calls) = (worker.canceller(), [start(worker), start(worker)]);
        thread::scope(|scope| {
            let blocking = scope.spawn(|| worker.allreduce(&mut [1; 10]));
            assert!(!calls[0].wait_for(QUIET));
            canceller.cancel();
            let outcome = blocking.join().unwrap();
            assert!(matches!(outcome, Err(Error::Cancelled | Error::Poisoned)), "{outcome:?}");
        });
        calls.into_iter().for_each(|call| assert_says(&call.wait().unwrap_err(), &["cancelled"]));
        assert!(matches!(start(worker).wait(), Err(Error::Poisoned)));
        if is_named {
            assert_is_told(workers.remove(1));
        }
    });
}

#[test]
fn a_blocking_call_alone_can_be_cancelled() {
    require_root!();
    in_each_way(0.0, |mut workers, _| {
        let canceller = workers[0].canceller();
        thread::scope(|scope| {
            let blocking = scope.spawn(|| workers[0].allreduce(&mut [1; 10]));
            thread::sleep(QUIET);
            canceller.cancel();
            assert!(matches!(blocking.join().unwrap(), Err(Error::Cancelled)));
        });
    });
}

#[test]
fn dropping_a_worker_ends_its_calls() {
    require_root!();
    in_each_way(0.0, |mut workers, is_named| {
        let start = |len| workers[0].start_in_place(vec![1; len], Op::Sum);
        let calls: Vec<_> = [1 << 20].into_iter().chain([10; 70]).map(start).collect();
        workers.remove(0);
        for call in calls {
            assert!(call.is_done());
            assert_says(&call.wait().unwrap_err(), &["cancelled"]);
        }
        if is_named {
            assert_is_told(workers.remove(0));
        }
    });
}

#[test]
fn an_output_of_another_length_is_refused() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("");
    let mut workers = join(&[Netns::machine()], loopback.controller_address(), |_| {});
    let error = workers[0].start([1; 4], [0; 5], Op::Sum).wait().unwrap_err();
    assert_says(&error, &["4 elements", "output 5"]);
}

#[test]
fn a_panic_during_a_blocking_call_ends_the_call_before_its_memory_goes() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("--idle-sleep 0");
    let hosts = [Netns::machine(), Netns::machine()];
    let mut workers = join(&hosts, loopback.controller_address(), |it| it.threads = Some(2));
    let mut values = vec![1; 1 << 16];
    let call = || workers[0].allreduce_unless(&mut values, Op::Sum, || panic!("on purpose"));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)).is_err());
    assert_says(
        &workers[1].allreduce(&mut vec![1; 1 << 16]).unwrap_err(),
        &["rank 0", "cancelled"],
    );
    assert!(values.iter().all(|&value| value == 1));
}
