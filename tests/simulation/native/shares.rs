//! Jobs on several daemons and embedded shares, whose split moves, under every fault and trouble.

use super::{
    scenario::{Scenario, Start, Trouble},
    simulate,
    world::World,
};
use crate::chosen_seeds;

fn with(trouble: Trouble) -> impl Fn(u64) -> Scenario {
    move |seed| Scenario::with_shares(seed).with_trouble(trouble)
}

/// The second launch is short, since it only has to show that it runs.
fn with_relaunch(trouble: Trouble) -> impl Fn(u64) -> Scenario {
    move |seed| {
        let mut scenario = with(trouble)(seed).then(Start::OnceAllHaveEnded, "job");
        scenario.launches[1].calls = 1;
        scenario
    }
}

#[test]
fn results_are_right_while_the_split_moves_under_any_fault() {
    simulate(24, Scenario::with_shares, &["a split that moved", "a daemon that was left out"]);
}

#[test]
fn the_same_inputs_give_the_same_bits_on_any_shares() {
    for seed in chosen_seeds().unwrap_or(0..4) {
        let results = |daemons, embeds| {
            let mut scenario = Scenario::with_shares(seed).with(|launch| launch.embeds = embeds);
            (scenario.daemons, scenario.unreached) = (daemons, None);
            World::play(&scenario).workloads.remove(0).results
        };
        let first = results(1, false);
        for (daemons, embeds) in [(0, true), (2, true), (4, false)] {
            assert!(first == results(daemons, embeds), "seed {seed}, {daemons} daemons");
        }
    }
}

#[test]
fn ranks_that_differ_get_errors_whichever_shares_their_calls_go_to() {
    simulate(40, with(Trouble::Disagrees), &["large calls of two lengths"]);
}

#[test]
fn a_rank_may_die_with_its_share_at_any_point() {
    simulate(24, with_relaunch(Trouble::Crashes), &["Abandoned"]);
    simulate(4, with(Trouble::RestartsInSetUp), &["a death in set-up"]);
}

#[test]
fn any_daemon_may_die_at_any_point_and_a_relaunch_runs_on_the_rest() {
    simulate(8, with_relaunch(Trouble::LosesDaemon), &[]);
}

#[test]
fn an_embedded_share_stays_until_its_peers_have_their_results() {
    simulate(6, |seed| with(Trouble::LosesTail)(seed).with(|launch| launch.embeds = true), &[]);
}
