//! The native protocol and named jobs: real workers, pipelines and membership, in virtual time.
//!
//! A `World` plays a `Scenario`. Each `Process` runs the worker's core, and a `Program` makes its
//! calls. `machine`, `transport` and `memory` stand in for the kernel and gRPC, the `Scheduler` gives
//! each thread its turns, and the `Network` queues what passes between processes and switches.
//! `workload` judges every result, `endings` every error, and `splits` every split. `trouble`
//! befalls a rank, and `upsets` the daemons and the network.
//!
//! The tests here and in `shares`, `streams`, `followers`, `threads`, `regrouping`, `joining`,
//! `leaving`, `failover`, `queueing` and `segments` draw scenarios from seeds. Those in `costs`,
//! `path_costs`, `share_costs`, `stream_costs`, `segment_costs` and `slow_servers` measure time and packets.

mod bound;
mod chain;
mod cores;
mod costs;
mod cuts;
mod endings;
#[path = "../../../engine/switch/src/reduce/exact.rs"]
mod exact;
mod failover;
mod features;
mod followers;
mod hosts;
mod joining;
mod leaving;
mod machine;
mod memory;
#[path = "../../../engine/switch/src/reduce/mxfp8/exact.rs"]
mod mxfp8;
mod network;
mod path_costs;
mod program;
mod queueing;
mod rank;
mod regrouping;
mod scenario;
mod scheduler;
mod segment_costs;
mod segments;
mod share;
mod share_costs;
mod shares;
mod slow_servers;
mod sockets;
mod splits;
mod stock;
mod stream_costs;
mod streams;
mod switch;
mod threads;
mod transport;
mod trouble;
mod upsets;
mod workload;
mod world;

use std::{collections::BTreeSet, panic};

use scenario::{Scenario, Start, Trouble};
use world::World;

use crate::{chosen_seeds, scenario::MS};

/// Runs `seeds` scenarios. Each of `expected` must be in a verdict, an ending or a feature of one of them.
fn simulate(seeds: u64, scenario: impl Fn(u64) -> Scenario, expected: &[&str]) {
    simulate_and(seeds, scenario, expected, |_, _| {});
}

/// The same with a further `check` of each.
fn simulate_and(
    seeds: u64,
    scenario: impl Fn(u64) -> Scenario,
    expected: &[&str],
    check: fn(&Scenario, &World<'_>),
) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let mut seen = BTreeSet::new();
    for seed in chosen_seeds().unwrap_or(0..seeds) {
        let scenario = scenario(seed);
        let play = || {
            let world = World::play(&scenario);
            check(&scenario, &world);
            world
        };
        let Ok(world) = panic::catch_unwind(play) else {
            panic!(
                "seed {seed} failed: {scenario:#?}\nRun it again with:\n  \
                 SWML_SEEDS={seed} cargo test -p swml-simulation {test}"
            )
        };
        let verdicts = world.verdicts();
        seen.extend(verdicts.iter().filter(|&(_, count)| count > 0).map(|it| format!("{it:?}")));
        seen.extend(world.processes.iter().map(|it| format!("{:?} {:?}", it.ending, it.failures)));
        seen.extend(
            world.processes.iter().flat_map(|it| features::of(it, &world.workloads[it.launch])),
        );
    }
    for word in expected.iter().filter(|_| chosen_seeds().is_none()) {
        assert!(seen.iter().any(|text| text.contains(word)), "no seed led to {word}");
    }
}

fn with(trouble: Trouble) -> impl Fn(u64) -> Scenario {
    move |seed| Scenario::any(seed).with_trouble(trouble)
}

#[test]
fn every_type_and_operator_is_right_under_any_fault() {
    let verdicts =
        ["Resent", "Repeated", "HandedOff", "Queried", "LateDuplicate", "BadChecksum", "Truncated"];
    simulate(200, Scenario::any, &verdicts);
}

#[test]
fn the_same_inputs_give_the_same_bits_on_any_network_and_cores() {
    for seed in chosen_seeds().unwrap_or(0..12) {
        let launch = Scenario::any(seed).with(|launch| launch.workers = 5).launches;
        let results = |other: u64| {
            let scenario = Scenario::any(3 * seed + other);
            let cores = 1 + other as usize;
            let scenario = Scenario { launches: launch.clone(), cores, ..scenario };
            World::play(&scenario).workloads.remove(0).results
        };
        let first = results(0);
        assert!(first == results(1) && first == results(2), "seed {seed}");
    }
}

#[test]
fn packets_that_are_thousands_of_calls_late_change_nothing() {
    let scenario = |seed| {
        let mut scenario = Scenario::any(seed).with(|launch| {
            (launch.workers, launch.victim, launch.window) = (2, 0, 1 << (seed % 3));
            (launch.calls, launch.call_len) = (3000, 8);
        });
        scenario.faults.holding = 0.5;
        scenario
    };
    simulate(3, scenario, &["LateDuplicate"]);
}

#[test]
fn ranks_that_differ_in_any_way_get_errors() {
    simulate(200, with(Trouble::Disagrees), &["CallMismatch", "Mismatch {", "Abandoned"]);
}

#[test]
fn a_rank_may_restart_during_set_up() {
    simulate(40, with(Trouble::RestartsInSetUp), &["Killed"]);
}

#[test]
fn a_crash_is_named_to_the_others_and_leaves_nothing_for_the_next_launch() {
    let scenario = |seed| with(Trouble::Crashes)(seed).then(Start::OnceAllHaveEnded, "job");
    simulate(60, scenario, &["Abandoned", "RanksMissing", "UnknownJob"]);
}

#[test]
fn a_restarted_daemon_takes_no_packet_of_the_old_one() {
    let scenario = |seed| with(Trouble::LosesDaemon)(seed).then(Start::OnceAllHaveEnded, "job");
    simulate(30, scenario, &["a daemon that joined", "UnknownJob"]);
}

#[test]
fn a_rank_that_is_claimed_twice_fails_the_job_and_both_addresses_are_named() {
    simulate(50, with(Trouble::IsClaimedTwice), &["claimed twice"]);
}

#[test]
fn a_rank_gets_its_last_result_after_the_others_have_left() {
    simulate(60, with(Trouble::LosesTail), &["Resent"]);
}

#[test]
fn ranks_behind_nat_may_inherit_each_others_mappings_and_replies() {
    let scenario = |seed| {
        let mut scenario = with(Trouble::LosesTail)(seed).with(|launch| launch.workers = 5);
        scenario.launches[0].victim %= 5;
        (scenario.faults.remapping, scenario.faults.reordering) = (Some(0.1), 0.3);
        scenario
    };
    simulate(30, scenario, &[]);
}

#[test]
fn jobs_of_one_name_in_a_row_ignore_each_others_packets() {
    let scenario = |seed| {
        let mut scenario = Scenario::any(seed);
        scenario.faults.holding = 0.5;
        scenario.then(Start::OnceAllHaveEnded, "job").then(Start::OnceAllHaveEnded, "job")
    };
    simulate(20, scenario, &["UnknownJob"]);
}

#[test]
fn a_newcomer_of_the_same_name_runs_beside_a_job_that_has_formed() {
    let scenario = |seed| {
        let slow = Scenario::any(seed).with(|launch| launch.compute = 200 * MS);
        slow.then(Start::OnceItRuns, "job")
    };
    simulate(30, scenario, &[]);
}

#[test]
fn launches_of_one_name_that_start_together_fail_and_never_mix() {
    let scenario = |seed| {
        let several = Scenario::any(seed).with(|launch| launch.workers = launch.workers.max(2));
        several.then(Start::Together, "job")
    };
    simulate(50, scenario, &["claimed twice"]);
}

#[test]
fn two_named_jobs_and_a_stock_job_share_the_hosts() {
    simulate(30, |seed| Scenario::any(seed).then(Start::Together, "other").with_stock_job(), &[]);
}
