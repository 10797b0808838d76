//! Leaders with several threads, each of which serves a share of its own.

use swml_tests::{Lan, Loopback, require_root};
use swml_worker::{Op, Reduction, Worker};

use super::{super::tampering::Rule, SWITCH, check_sums, in_parallel, options, serve};

#[test]
fn each_thread_reduces_its_piece_of_the_hosts_values() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = serve(&lan.switch, "");
    for controllers in ["", SWITCH] {
        let places = [0, 1, 0, 2, 1, 0];
        let mut workers = in_parallel(places, |rank, host| {
            lan.workers[host].enter();
            let mut options = options(controllers, rank, places.len(), true);
            options.threads = Some(3 + rank % 2);
            Worker::join(&options).unwrap()
        });
        assert!(workers.iter().all(|worker| worker.threads() == 3));
        let _rule = Rule::add(&lan, "worker1", "numgen random mod 100 == 0 drop");
        check_sums(&mut workers, &[400_001, 3, 49_151, 49_152, 0, 300_000, 300_000, 300_000]);

        // These and their averages are exact in `bf16`, as is each host's part.
        let values = |call: usize, factor: usize| -> Vec<f32> {
            (0..[200_003, 9][call % 2]).map(|at| ((at + call) % 5 * factor) as f32).collect()
        };
        in_parallel(&mut workers, |rank, worker| {
            let average = Reduction::bf16_on_wire(Op::Avg);
            let start = |call| worker.start_in_place(values(call, 6 * (rank + 1)), average);
            for (call, handle) in (0..8).map(start).collect::<Vec<_>>().into_iter().enumerate() {
                assert!(handle.wait().unwrap() == values(call, 21), "call {call} of rank {rank}");
            }
        });
        in_parallel(workers, |_, worker| drop(worker));
    }
}

#[test]
fn work_leaves_a_slow_daemon_although_each_thread_has_few_blocks() {
    let places = [Loopback::claim(), Loopback::claim()];
    let daemons = places.each_ref().map(|place| place.serve("--idle-sleep 0"));
    let [fast, slow] = places.each_ref().map(Loopback::controller_address);
    let mut workers = in_parallel(0..2, |rank, _| {
        let mut options = options(&format!("{fast},{slow}"), rank, 2, false);
        (options.threads, options.payload, options.window) = (Some(4), Some(2048), Some(64));
        Worker::join(&options).unwrap()
    });
    assert_eq!(workers[0].threads(), 4);
    daemons[1].try_admin("set loss --ingress 0.3 --egress 0.3 --seed 7").success();
    let has_left = |_| {
        // Each thread has 32 of these 128 blocks.
        check_sums(&mut workers, &[64 << 10]);
        workers[0].shares().iter().any(|it| it.address == slow && it.fraction < 0.3)
    };
    assert!((0..100).any(has_left), "{:?}", workers[0].shares());
}
