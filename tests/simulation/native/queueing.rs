//! The table of calls under load: buffers that overlap, many calls in flight, and a refused call.

use super::{
    scenario::{Scenario, Trouble},
    simulate,
};

/// Three ranks, which have every arrangement of hosts in turn.
fn three_ranks(seed: u64) -> Scenario {
    let hosts = [vec![], vec![0, 1, 2], vec![0, 1, 0], vec![0, 0, 0]];
    Scenario::any(seed).with(|launch| {
        (launch.workers, launch.victim) = (3, launch.victim % 3);
        launch.hosts.clone_from(&hosts[seed as usize % hosts.len()]);
        launch.embeds = !launch.hosts.is_empty();
    })
}

#[test]
fn calls_whose_buffers_overlap_run_as_if_one_at_a_time() {
    let scenario = |seed| {
        three_ranks(seed).with(|launch| {
            (launch.is_chained, launch.calls, launch.depth) = (true, 12, 12);
            (launch.call_len, launch.compute) = (3 * launch.payload, 0);
        })
    };
    simulate(16, scenario, &["a call that read an unfinished output"]);
}

#[test]
fn overlapping_calls_wait_for_all_threads() {
    let scenario = |seed| {
        three_ranks(seed).with_threads().with(|launch| {
            (launch.is_chained, launch.more_threads, launch.depth) = (true, 1, 4);
            (launch.call_len, launch.compute) = (200 << 10, 0);
        })
    };
    simulate(
        3,
        scenario,
        &["a call that read an unfinished output", "a call on a follower's threads"],
    );
}

#[test]
fn more_calls_may_be_in_flight_than_the_threads_are_given() {
    let scenario = |seed| {
        three_ranks(seed).with(|launch| {
            (launch.calls, launch.depth, launch.call_len, launch.compute) = (400, 300, 8, 0);
        })
    };
    simulate(4, scenario, &["over 256 calls in flight"]);
}

#[test]
fn a_refused_call_leaves_the_earlier_ones_alone_and_fails_the_other_ranks() {
    let scenario = |seed| {
        let all_at_once = three_ranks(seed).with(|it| (it.calls, it.depth, it.compute) = (6, 6, 0));
        all_at_once.with_trouble(Trouble::IsRefusedIn(seed as usize % 5))
    };
    simulate(30, scenario, &["a refusal behind unfinished calls", "a follower as the victim"]);
}
