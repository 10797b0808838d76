//! Leaders with several threads, each of which serves a share of its own.

use swml_tests::{Lan, require_root};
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
