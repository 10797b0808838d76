//! Ranks with several threads, each of which has a part of a long call and runs by itself.

use super::{
    scenario::{Scenario, Trouble},
    simulate,
};

/// Even seeds have followers.
pub fn any(seed: u64) -> Scenario {
    let hosts =
        if seed.is_multiple_of(2) { Scenario::with_followers } else { Scenario::with_shares };
    Scenario { shaping: None, changes: Vec::new(), ..hosts(seed).with_threads() }
}

#[test]
fn results_are_right_with_any_number_of_threads() {
    simulate(12, any, &["a call on four threads", "a call on a follower's threads"]);
}

#[test]
fn results_are_right_while_the_threads_take_all_slots() {
    let scenario = |seed| any(seed).with(|launch| launch.slots = 8 * launch.window);
    simulate(12, scenario, &["several threads that took all slots"]);
}

#[test]
fn a_mismatch_stops_all_threads() {
    simulate(12, |seed| any(seed).with_trouble(Trouble::Disagrees), &["Mismatch {", "RankLeft"]);
}

#[test]
fn a_rank_that_dies_or_finishes_early_stops_all_threads() {
    simulate(8, |seed| any(seed).with_trouble(Trouble::Crashes), &["RankLeft"]);
    simulate(6, |seed| any(seed).with_trouble(Trouble::FinishesEarly), &["RankLeft"]);
}
