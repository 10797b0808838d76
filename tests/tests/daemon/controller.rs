//! Barriers, broadcasts and workers that die while they use them.

use std::thread;

use swml_proto::BroadcastRequest;
use swml_tests::{Controller, Pending, wait_until};

use crate::{
    rig::{Backend, QUIET, Rig},
    traffic::{Round, UdpJob},
};

fn broadcast(controller: &Controller, rank: u32, num_workers: u32, value: u64) -> Pending<u64> {
    controller.broadcast(BroadcastRequest { value, rank, num_workers, root: 0 })
}

#[track_caller]
fn assert_waiting<T>(calls: &[Pending<T>]) {
    thread::sleep(QUIET);
    assert!(!calls.iter().any(Pending::is_answered), "a call returned too soon");
}

#[test]
fn a_barrier_opens_for_the_last_of_128_connections_and_can_be_used_again() {
    let rig = Rig::new(Backend::Loopback, "");
    let workers: Vec<_> = (0..128).map(|_| rig.daemon.controller()).collect();
    for _ in 0..2 {
        let mut calls: Vec<_> = workers[1..].iter().map(|worker| worker.barrier(128)).collect();
        assert_waiting(&calls);
        calls.push(workers[0].barrier(128));
        calls.into_iter().for_each(|call| call.wait().unwrap());
    }
}

#[test]
fn broadcasts_are_matched_in_order_whoever_calls_first() {
    let rig = Rig::new(Backend::Loopback, "");
    let [root, early, late] = [(); 3].map(|()| rig.daemon.controller());
    let waiting = [broadcast(&early, 1, 3, 0)];
    assert_waiting(&waiting);
    for value in [11, 22, 33] {
        assert_eq!(broadcast(&root, 0, 3, value).wait().unwrap(), value);
    }
    assert_eq!(waiting.map(|call| call.wait().unwrap()), [11]);
    assert_eq!([0; 3].map(|_| broadcast(&late, 2, 3, 0).wait().unwrap()), [11, 22, 33]);
    assert_eq!([0; 2].map(|_| broadcast(&early, 1, 3, 0).wait().unwrap()), [22, 33]);
    assert_waiting(&[broadcast(&early, 1, 3, 0), broadcast(&late, 2, 3, 0)]);
}

#[test]
fn any_rank_can_be_the_root() {
    let rig = Rig::new(Backend::Loopback, "");
    let controller = rig.daemon.controller();
    let call = |rank, value| {
        controller.broadcast(BroadcastRequest { value, rank, num_workers: 2, root: 1 })
    };
    assert_eq!([call(0, 5), call(1, u64::MAX)].map(|call| call.wait().unwrap()), [u64::MAX; 2]);
}

#[test]
fn a_cancelled_call_is_withdrawn() {
    let rig = Rig::new(Backend::Loopback, "");
    let controller = rig.daemon.controller();
    assert_waiting(&[controller.barrier(2)]);
    assert_waiting(&[broadcast(&controller, 1, 2, 0)]);
    thread::sleep(QUIET);
    controller.describe().unwrap();

    let first = [controller.barrier(2)];
    assert_waiting(&first);
    controller.barrier(2).wait().unwrap();
    assert_eq!(broadcast(&controller, 0, 2, 9).wait().unwrap(), 9);
    assert_eq!(broadcast(&controller, 1, 2, 0).wait().unwrap(), 9);
}

#[test]
fn impossible_sync_calls_are_refused_and_leave_the_waiting_ones_alone() {
    let rig = Rig::new(Backend::Loopback, "");
    let controller = rig.daemon.controller();
    let (barrier, value) = (controller.barrier(2), broadcast(&controller, 1, 2, 0));
    for workers in [0, 129, u32::MAX] {
        assert!(controller.barrier(workers).wait().unwrap_err().message().contains("128"));
    }
    for (rank, num_workers, root) in [(0, 0, 0), (0, 129, 0), (2, 2, 0), (0, 2, 2)] {
        let request = BroadcastRequest { value: 1, rank, num_workers, root };
        controller.broadcast(request).wait().unwrap_err();
    }
    controller.barrier(2).wait().unwrap();
    barrier.wait().unwrap();
    broadcast(&controller, 0, 2, 9).wait().unwrap();
    assert_eq!(value.wait().unwrap(), 9);
}

/// Makes up to `calls` of a stock worker's four set-up calls, and dies in one that does not return.
fn set_up_in_part(rig: &Rig, controller: &Controller, rank: usize, calls: usize) {
    let steps = if rank == 0 { "brww" } else { "bwrw" };
    // Calls are kept until the connection is dropped, so that they are not cancelled first.
    fn returns<T>(call: Pending<T>) -> bool {
        thread::sleep(QUIET / 3);
        let answered = call.is_answered();
        std::mem::forget(call);
        answered
    }
    steps.chars().take(calls).all(|step| match step {
        'b' => returns(broadcast(controller, rank as u32, 2, 666)),
        'w' => returns(controller.barrier(2)),
        _ => controller.udp_session(rig.worker(rank).udp_session(rank, 2, 256)).is_ok(),
    });
}

#[test]
fn workers_killed_at_any_point_of_set_up_do_not_disturb_the_next_launch() {
    let rig = Rig::new(Backend::Loopback, "");
    let (root, other) = (rig.daemon.controller(), rig.daemon.controller());
    root.describe().and(other.describe()).unwrap();
    let descriptors = rig.daemon.open_descriptors();
    let points =
        [(0, 1), (1, 0), (1, 1), (1, 2), (2, 0), (2, 2), (3, 0), (3, 1), (3, 4), (4, 2), (4, 3)];
    for (launch, (root_calls, other_calls)) in (1..).zip(points) {
        println!("rank 0 dies after {root_calls} calls, and rank 1 after {other_calls}");
        let killed = [rig.daemon.controller(), rig.daemon.controller()];
        thread::scope(|scope| {
            scope.spawn(|| set_up_in_part(&rig, &killed[0], 0, root_calls));
            set_up_in_part(&rig, &killed[1], 1, other_calls);
        });
        drop(killed);
        wait_until("their connections to close", || rig.daemon.open_descriptors() <= descriptors);

        // Rank 1 goes first, where anything left behind would let it run ahead. But a root that
        // only broadcast may have left on purpose, so its value is good until there is a new one.
        let early = (root_calls != 1).then(|| broadcast(&other, 1, 2, 0));
        assert_waiting(early.as_slice());
        broadcast(&root, 0, 2, launch).wait().unwrap();
        assert_eq!(early.unwrap_or_else(|| broadcast(&other, 1, 2, 0)).wait().unwrap(), launch);
        for (rank, controller) in [&root, &other].into_iter().enumerate() {
            let waiting = [[&other, &root][rank].barrier(2)];
            assert_waiting(&waiting);
            controller.udp_session(rig.worker(rank).udp_session(rank, 2, 256)).unwrap();
            controller.barrier(2).wait().unwrap();
            assert!(waiting.map(Pending::wait)[0].is_ok());
        }
        let job = UdpJob::new(rig.switch, rig.workers(0..2), 256);
        job.complete(&rig, Round { tsi: launch as u32, ..Round::default() });
    }
}
