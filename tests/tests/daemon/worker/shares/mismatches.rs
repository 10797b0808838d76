//! Ranks in different calls, on one host and on two.

use swml_tests::{Lan, require_root};
use swml_worker::Op;

use super::{super::assert_says, SWITCH, check_sums, in_parallel, join, serve};

#[test]
fn every_rank_learns_of_a_mismatch() {
    require_root!();
    let lan = Lan::new(2);
    let _daemons = [&lan.switch, &lan.workers[1]].map(|host| serve(host, ""));
    let ways = [(SWITCH, true), ("", true), ("198.18.0.254,198.18.0.2", false)];
    // The odd ranks are a follower, a leader, or a whole host. The others sum the second length.
    let cases: [(&[usize], Op, usize, usize); 6] = [
        (&[3], Op::Sum, 10, 50_000),
        (&[0], Op::Max, 1000, 1000),
        (&[2, 3], Op::Sum, 10, 50_000),
        (&[2, 3], Op::Sum, 50_000, 0),
        (&[2, 3], Op::Sum, 50_001, 50_000),
        (&[2, 3], Op::Min, 5000, 5000),
    ];
    for (controllers, embed) in ways {
        // Each job is in its failing call while the next one joins.
        let jobs = cases.map(|(odd, op, odd_len, len)| {
            let mut workers = join(&lan, &[0, 0, 1, 1], controllers, embed);
            check_sums(&mut workers, &[30_000]);
            let start = |rank: usize| {
                let (op, len) = if odd.contains(&rank) { (op, odd_len) } else { (Op::Sum, len) };
                workers[rank].start_in_place(vec![1; len], op)
            };
            let calls: Vec<_> = (0..4).map(start).collect();
            let check = move || {
                for call in calls {
                    assert_says(&call.wait().map(drop).unwrap_err(), &["not in the same call"]);
                }
                drop(workers);
            };
            // A meeting point's port has one job at a time.
            if controllers.is_empty() {
                check();
                return None;
            }
            Some(check)
        });
        in_parallel(jobs.into_iter().flatten(), |_, check| check());
    }
}
