//! Daemons that die, drain, come late and are cut off, at any point of a job, and networks that pause.

use fastrand::Rng;

use super::{
    scenario::{Scenario, Trouble},
    simulate_and,
    upsets::{
        Upset::{self, *},
        Upsets,
    },
    world::World,
};
use crate::scenario::pick;

/// Any hosts and one to three daemons, with up to six upsets of these kinds.
pub fn upset(seed: u64, kinds: &[Upset]) -> Scenario {
    let rng = &mut Rng::with_seed(seed.rotate_left(32));
    let hosts = [Scenario::with_shares, Scenario::with_followers, Scenario::with_shares];
    let mut scenario = hosts[seed as usize % 3](seed);
    let (daemons, launch) = (rng.usize(1..=3), &mut scenario.launches[0]);
    launch.embeds = !launch.hosts.is_empty() || rng.bool();
    launch.is_introduced = rng.bool();
    let has_rendezvous = launch.embeds && rng.bool();
    let upsets = Upsets {
        kinds: kinds.into(),
        most: rng.usize(1..=6),
        per_frame: pick(rng, [0.0003, 0.002, 0.01]),
        per_message: pick(rng, [0.0, 0.003, 0.03]),
        per_pause: 0.03,
        strikes_again: rng.bool(),
        late: (0..daemons).filter(|_| rng.u8(..4) == 0).collect(),
    };
    let (unreached, shaping, changes) = Default::default();
    Scenario { daemons, has_rendezvous, upsets, unreached, shaping, changes, ..scenario }
}

/// Every rank must finish, with the bits of a run that is left alone.
pub fn survive(seeds: u64, scenario: impl Fn(u64) -> Scenario, expected: &[&str]) {
    simulate_and(seeds, scenario, expected, |scenario, world| {
        let launches = scenario.launches.clone();
        let calm = Scenario { launches, daemons: 1, cores: 1, stripe: 1, ..Scenario::default() };
        let calm = calm.with(|launch| (launch.trouble, launch.cpus) = (None, None));
        let is_same =
            World::play(&calm).workloads[0].all_results() == world.workloads[0].all_results();
        assert!(is_same, "the upsets have changed a result");
    });
}

#[test]
fn daemons_are_killed_and_started_at_any_point() {
    let expected = [
        "a leader that redid blocks",
        "a redo of a call that had ended",
        "a redo after a redo",
        "a start without daemons",
        "a daemon that joined",
        "an epoch without daemons",
    ];
    survive(60, |seed| upset(seed, &[Kill]), &expected);
}

#[test]
fn daemons_drain_at_any_point() {
    survive(
        24,
        |seed| upset(seed, &[Drain]),
        &["a leader that redid blocks", "a daemon that joined"],
    );
}

#[test]
fn any_part_of_the_network_is_cut_at_any_point() {
    survive(45, |seed| upset(seed, &[Cut]), &["an embedded share that was left out"]);
}

#[test]
fn all_of_that_happens_together_while_processes_stop_and_streams_are_reset() {
    survive(60, |seed| upset(seed, &[Kill, Kill, Drain, Cut, Reset, Pause]), &["a second attempt"]);
}

#[test]
fn all_threads_change_epochs_together() {
    let scenario = |seed| {
        // Odd seeds have followers. The upsets are saved for the calls.
        let mut scenario = upset(3 * seed + seed % 2, &[Kill, Kill, Drain, Cut]).with_threads();
        (scenario.upsets.per_frame, scenario.upsets.per_message) = (0.001, 0.0);
        scenario
    };
    survive(12, scenario, &["a redo on several threads", "a leader that redid blocks"]);
}

#[test]
fn the_count_of_threads_changes_amid_any_upsets() {
    let scenario = |seed| {
        let kinds = [Kill, Kill, Drain, Cut, Reset, Pause];
        let mut scenario = upset(3 * seed + seed % 2, &kinds).with_regroupings();
        (scenario.upsets.per_frame, scenario.upsets.per_message) = (0.0003, 0.0);
        scenario.upsets.most = 4;
        scenario
    };
    let expected =
        ["a redo after a regrouping", "a regrouping after a redo", "a follower that regrouped"];
    survive(12, scenario, &expected);
}

#[test]
fn ranks_that_have_finished_redo_the_last_call_for_one_that_lacks_its_result() {
    let scenario = |seed| {
        let mut scenario = upset(seed, &[Kill]).with_trouble(Trouble::LosesTail);
        let upsets = &mut scenario.upsets;
        (upsets.per_frame, upsets.per_message, upsets.strikes_again) = (0.0, 0.0, true);
        scenario
    };
    survive(18, scenario, &["a redo after the end"]);
}

#[test]
fn ranks_that_differ_or_die_get_errors_whatever_befalls_the_daemons() {
    for trouble in [Trouble::Disagrees, Trouble::Crashes, Trouble::FinishesEarly, Trouble::Cancels]
    {
        let scenario = |seed| {
            // Only a controller can say that a rank has gone, and rank 0's outlasts any daemon.
            let scenario = upset(seed, &[Kill, Drain]).with(|launch| launch.embeds = true);
            Scenario { has_rendezvous: true, ..scenario.with_trouble(trouble) }
        };
        simulate_and(12, scenario, &["RankLeft"], |_, _| {});
    }
}
