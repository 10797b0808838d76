//! Ranks that must join again, and ranks that need not wait for their job to settle.

use swml_membership::SETTLE_TIME;
use swml_switch::Nanos;

use super::{
    network::Faults,
    scenario::{Launch, Scenario, Start, Trouble},
    simulate,
    world::World,
};
use crate::{chosen_seeds, scenario::US};

/// The calls only have to show that the job runs.
fn shorten(launch: &mut Launch) {
    (launch.calls, launch.large_calls) = (1, 0.0);
}

#[test]
fn all_ranks_end_well_if_a_daemon_restarts_while_their_job_forms() {
    let scenario = |seed: u64| {
        let daemons = 1 + seed as usize % 3;
        let hosts = if seed.is_multiple_of(2) { Scenario::with_followers } else { Scenario::any };
        let scenario = Scenario { daemons, ..hosts(seed).with(shorten) };
        scenario.with_trouble(Trouble::DaemonRestartsInSetUp)
    };
    simulate(240, scenario, &["a second attempt"]);
}

/// A rank that misses a daemon waits seconds for it, with the others' descriptions in hand.
#[test]
fn ranks_agree_on_their_daemons_although_one_has_restarted_since_it_was_described() {
    let scenario = |seed: u64| {
        let scenario = Scenario::with_shares(seed).with(shorten);
        let scenario = Scenario { daemons: 3, unreached: Some((0, seed as usize % 3)), ..scenario };
        Scenario { changes: Vec::new(), ..scenario.with_trouble(Trouble::DaemonRestartsInSetUp) }
    };
    simulate(30, scenario, &["a second attempt"]);
}

#[test]
fn jobs_in_a_row_meet_at_rank_0_although_its_old_meeting_point_closes_late() {
    let scenario = |seed| {
        let first = Scenario { daemons: 0, ..Scenario::with_followers(seed).with(shorten) };
        first.then(Start::RankByRank, "job").then(Start::RankByRank, "job")
    };
    simulate(16, scenario, &["a second attempt"]);
}

#[test]
fn only_an_introduced_job_forms_without_the_time_to_settle() {
    for seed in chosen_seeds().unwrap_or(0..6) {
        for is_introduced in [false, true] {
            let faults = Faults { latency: 10 * US, ..Faults::default() };
            let mut scenario = Scenario { faults, ..Scenario::with_followers(seed).with(shorten) };
            scenario.launches[0].is_introduced = is_introduced;
            // Ranks that start before rank 0 pause between their tries to reach it.
            scenario.daemons = scenario.daemons.max(1);
            let ranks = World::play(&scenario).processes;
            let started = ranks.iter().map(|rank| rank.started).max().unwrap();
            let wait =
                ranks.iter().filter_map(|rank| rank.program.began()).min().unwrap() - started;
            let has_settled = wait >= SETTLE_TIME.as_nanos() as Nanos;
            assert_ne!(has_settled, is_introduced, "seed {seed} took {wait} ns");
        }
    }
}
