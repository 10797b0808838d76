//! Hosts of several ranks, which reduce among themselves in rings, under every fault and trouble.

use super::{
    scenario::{SECOND, Scenario, Trouble},
    simulate,
    world::World,
};
use crate::chosen_seeds;

fn with(trouble: Trouble) -> impl Fn(u64) -> Scenario {
    move |seed| Scenario::with_followers(seed).with_trouble(trouble)
}

#[test]
fn every_type_and_operator_is_right_on_hosts_of_any_size() {
    let expected = [
        "a host of four",
        "a job on one host",
        "a job in parts",
        "a follower whose I64 went round its rings",
        "a follower whose F32AsBf16 went round its rings",
    ];
    simulate(30, Scenario::with_followers, &expected);
}

#[test]
fn followers_keep_up_while_the_split_moves() {
    let scenario = |seed| {
        Scenario::with_shares(seed).with(|launch| {
            (launch.workers, launch.hosts, launch.embeds) = (4, vec![0, 1, 1, 0], true);
        })
    };
    simulate(6, scenario, &["a leader whose split moved"]);
}

#[test]
fn the_same_hosts_give_the_same_bits_on_any_network_and_shares() {
    for seed in chosen_seeds().unwrap_or(0..3) {
        let results = |daemons: usize| {
            let launches = Scenario::with_followers(seed).launches;
            let scenario =
                Scenario { launches, daemons, ..Scenario::any(3 * seed + daemons as u64) };
            World::play(&scenario).workloads.remove(0).results
        };
        let first = results(0);
        assert!(first == results(1) && first == results(2), "seed {seed}");
    }
}

#[test]
fn a_rank_that_differs_from_its_host_fails_the_job() {
    let expected = ["a follower that disagreed", "a leader that was told of a mismatch"];
    simulate(30, with(Trouble::Disagrees), &expected);
}

#[test]
fn a_follower_or_a_leader_may_die_at_any_point() {
    let expected = ["a follower that died", "a leader that died", "an abandoned follower"];
    simulate(24, with(Trouble::Crashes), &expected);
}

#[test]
fn a_rank_that_finishes_early_is_named_to_the_others() {
    simulate(10, with(Trouble::FinishesEarly), &["an abandoned follower"]);
    simulate(14, with(Trouble::Cancels), &["an abandoned leader", "an abandoned follower"]);
}

#[test]
fn a_host_waits_for_a_rank_that_is_late() {
    let expected = ["a follower as the victim", "a leader as the victim"];
    simulate(8, with(Trouble::IsLate(3 * SECOND)), &expected);
}
