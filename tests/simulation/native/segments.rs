//! Reduce-scatters, all-gathers and MXFP8 among allreduces, under every fault, trouble and upset.

use super::{
    failover::{survive, upset},
    scenario::{Scenario, Trouble},
    simulate,
    upsets::Upset::*,
    world::World,
};
use crate::chosen_seeds;

fn every_call(scenario: Scenario) -> Scenario {
    scenario.with(|launch| launch.has_every_call = true)
}

/// Enough hosts and overlapping calls for a second track.
fn overlapping(scenario: Scenario) -> Scenario {
    every_call(scenario).with(|launch| {
        if launch.embeds {
            launch.hosts.extend(if launch.hosts.is_empty() { 0..4 } else { 3..6 });
            launch.workers = launch.hosts.len();
        }
        (launch.depth, launch.calls, launch.large_calls) = (4, 14, 0.8);
        (launch.slots, launch.compute) = (32, 0);
    })
}

#[test]
fn every_call_is_right_on_one_daemon_under_any_fault() {
    simulate(100, |seed| every_call(Scenario::any(seed)), &["Resent", "Repeated", "LateDuplicate"]);
}

#[test]
fn every_call_is_right_on_any_shares_and_hosts() {
    simulate(16, |seed| every_call(Scenario::with_shares(seed)), &[]);
    let expected =
        ["a job on one host", "a job in parts", "a follower whose F32AsMxfp8 went round"];
    simulate(60, |seed| every_call(Scenario::with_followers(seed)), &expected);
}

#[test]
fn every_call_is_right_on_several_threads() {
    let hosts = [Scenario::with_shares, Scenario::with_followers];
    let scenario = |seed| {
        let scenario = every_call(hosts[seed as usize % 2](seed)).with_threads();
        Scenario { shaping: None, changes: Vec::new(), ..scenario }
    };
    simulate(6, scenario, &["a call on a follower's threads"]);
}

#[test]
fn calls_that_overlap_get_a_second_track() {
    let scenario = |seed| {
        overlapping(Scenario {
            daemons: 1 + seed as usize % 2,
            unreached: None,
            shaping: None,
            changes: Vec::new(),
            ..[Scenario::with_shares, Scenario::with_followers][seed as usize / 2 % 2](seed)
        })
    };
    simulate(12, scenario, &["a second track", "a leader with a second track"]);
}

#[test]
fn the_same_inputs_give_the_same_bits_on_any_shares() {
    for seed in chosen_seeds().unwrap_or(0..4) {
        let results = |daemons, embeds, payload| {
            let mut scenario = every_call(Scenario::with_shares(seed));
            (scenario.launches[0].embeds, scenario.launches[0].most_payload) = (embeds, payload);
            (scenario.daemons, scenario.unreached) = (daemons, None);
            World::play(&scenario).workloads.remove(0).all_results()
        };
        let first = results(1, false, None);
        for (daemons, embeds, payload) in
            [(0, true, None), (2, true, Some(200)), (4, false, Some(1432))]
        {
            assert!(first == results(daemons, embeds, payload), "seed {seed}, {daemons} daemons");
        }
    }
}

#[test]
fn ranks_that_differ_in_any_way_get_errors() {
    let hosts = [Scenario::any, Scenario::with_shares, Scenario::with_followers];
    let scenario =
        |seed| every_call(hosts[seed as usize % 3](seed)).with_trouble(Trouble::Disagrees);
    simulate(90, scenario, &["calls of two patterns"]);
    let scenario = |seed| overlapping(Scenario::with_shares(seed)).with_trouble(Trouble::Disagrees);
    simulate(12, scenario, &["a second track"]);
}

#[test]
fn a_rank_may_die_or_finish_at_any_point() {
    for trouble in [Trouble::Crashes, Trouble::FinishesEarly] {
        let scenario = |seed| every_call(Scenario::with_followers(seed)).with_trouble(trouble);
        simulate(16, scenario, &["RankLeft"]);
    }
}

#[test]
fn every_call_outlives_any_share() {
    let expected = [
        "a leader that redid blocks",
        "a redo of a call that had ended",
        "a redo after a redo",
        "a redo of a host's own blocks",
        "an embedded share that was left out",
    ];
    survive(90, |seed| every_call(upset(seed, &[Kill, Kill, Drain, Cut])), &expected);
    survive(
        12,
        |seed| overlapping(upset(seed, &[Kill, Drain, Cut])),
        &["a redo after a second track"],
    );
}

#[test]
fn the_count_of_threads_changes_on_two_tracks_amid_upsets() {
    let scenario = |seed| {
        let mut scenario = overlapping(upset(seed, &[Kill, Drain])).with_regroupings();
        (scenario.upsets.per_frame, scenario.upsets.per_message) = (0.0001, 0.0);
        scenario
    };
    survive(6, scenario, &["a second track", "a sender that regrouped"]);
}
