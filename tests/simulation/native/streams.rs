//! Streams of calls that are each too short to be timed, in bursts and with one rank that may block.

use super::{
    scenario::{Bursts, Scenario, Trouble},
    simulate,
};
use crate::scenario::{MS, US};

/// Even seeds have a rank that blocks on each call, and every third has followers.
fn any(seed: u64) -> Scenario {
    let hosts =
        if seed.is_multiple_of(3) { Scenario::with_followers } else { Scenario::with_shares };
    hosts(seed).with(|launch| {
        (launch.calls, launch.call_len, launch.large_calls) = (60, 50 * launch.payload, 0.0);
        (launch.depth, launch.compute) = (8, 50 * US);
        launch.bursts = Some(Bursts { calls: 30, gap: 20 * MS });
        launch.has_blocking_victim = seed.is_multiple_of(2);
    })
}

#[test]
fn results_are_right_while_a_stream_moves_the_split_under_any_fault() {
    simulate(24, any, &["a split that moved", "a leader whose split moved"]);
}

#[test]
fn ranks_that_differ_anywhere_in_a_stream_get_errors() {
    simulate(12, |seed| any(seed).with_trouble(Trouble::Disagrees), &["Mismatch {"]);
}

#[test]
fn threads_take_turns_with_the_calls_of_a_stream() {
    let scenario = |seed| {
        let threads = Scenario { shaping: None, changes: Vec::new(), ..any(seed) };
        threads.with_threads().with(|launch| {
            (launch.more_threads, launch.window) = (3, 36);
            (launch.calls, launch.call_len, launch.large_calls) = (10, 200 << 10, 0.0);
        })
    };
    simulate(4, scenario, &["a call on some of the threads"]);
}
