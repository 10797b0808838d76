//! More calls in progress than a follower has buffers.

use swml_tests::{Lan, require_root};
use swml_worker::Op;

use super::{SWITCH, check_sums, input, join, serve, sums};

#[test]
fn deep_queues_of_mixed_sizes_end_well_whichever_rank_is_ahead() {
    require_root!();
    let lan = Lan::new(2);
    let _daemons = [&lan.switch, &lan.workers[1]].map(|host| serve(host, ""));
    let len = |call: usize| [0, 1, 30_000, 358, 1433, 7, 5000 + call * 10][call * call % 11 % 7];
    for (controllers, embed) in [(SWITCH, true), ("", true), ("198.18.0.254,198.18.0.2", false)] {
        let mut workers = join(&lan, &[0, 1, 0, 1], controllers, embed);
        for order in [[3, 2, 1, 0], [0, 1, 2, 3]] {
            let queues = order.map(|rank| {
                let start =
                    |call| workers[rank].start_in_place(input(rank, call, len(call)), Op::Sum);
                (0..100).map(start).collect::<Vec<_>>()
            });
            // A blocking call takes its turn behind them.
            check_sums(&mut workers, &[1000]);
            for (index, call) in queues.into_iter().flat_map(|it| it.into_iter().enumerate()) {
                assert!(call.wait().unwrap() == sums(4, index, len(index)), "call {index}");
            }
        }
    }
}
