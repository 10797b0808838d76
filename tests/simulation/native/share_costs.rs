//! How near a job comes to the best split's rate, in virtual time. `--nocapture` shows it.

use swml_switch::Nanos;

use super::{
    costs::{KIB, MIB, RATE, job},
    scenario::{Change, Scenario},
    world::World,
};
use crate::{
    links::End,
    scenario::{MS, US},
};

const HOSTS: usize = 8;
/// The split has this many calls to settle, and the next ones are timed.
const SETTLING_CALLS: usize = 10;
const TIMED_CALLS: usize = 2;
const CALLS_BEFORE_SLOWING: usize = 4;

/// Hosts with embedded shares, and daemons with these rates in Mbit/s.
pub fn cluster(daemons: &[u64], call_len: usize, calls: usize) -> Scenario {
    let change = |(daemon, &rate)| (0, Change::Rate(End::Port(daemon), rate));
    Scenario {
        daemons: daemons.len(),
        changes: daemons.iter().enumerate().map(change).collect(),
        ..job(HOSTS, 1, 256 * KIB, call_len, calls).with(|launch| launch.embeds = true)
    }
}

/// The Mbit/s of BytePS's split, if packets had no headers.
pub fn best_rate(daemons: &[u64]) -> f64 {
    let (n, link) = (HOSTS as f64, RATE as f64);
    let through_daemons = (daemons.iter().sum::<u64>() as f64 / n).min(link);
    through_daemons + (link - through_daemons) * n / (2.0 * (n - 1.0))
}

/// Returns the part of the best rate on `daemons` that the last calls reach, and their split.
fn of_best(scenario: &Scenario, daemons: &[u64]) -> (f64, Vec<f32>) {
    let (ranks, launch) = (World::play(scenario).processes, &scenario.launches[0]);
    let end = |call: usize| ranks.iter().map(|rank| rank.program.finishes[call]).max().unwrap();
    let part = |first: usize, calls: usize| {
        let time = end(first + calls - 1) - end(first - 1);
        (calls * launch.call_len) as f64 * 8000.0 / time as f64 / best_rate(daemons)
    };
    let each: Vec<_> = (1..launch.calls).map(|call| part(call, 1)).collect();
    let settled = part(launch.calls - TIMED_CALLS, TIMED_CALLS);
    let split = ranks[0].splits.last().unwrap().clone();
    println!(
        "daemons {daemons:?}, calls of {} KiB: {settled:.3} of the best rate, by way of {each:.2?}, \
         with a split of {split:.3?}",
        launch.call_len / KIB,
    );
    (settled, split)
}

fn steady(daemons: &[u64], call_len: usize) -> (f64, Vec<f32>) {
    of_best(&cluster(daemons, call_len, SETTLING_CALLS + TIMED_CALLS), daemons)
}

/// One of two daemons drops to a quarter of its rate.
fn slowed(call_len: usize) -> (f64, Vec<f32>) {
    let calls = CALLS_BEFORE_SLOWING + SETTLING_CALLS + TIMED_CALLS;
    let mut scenario = cluster(&[200, 200], call_len, calls);
    scenario.changes.push((CALLS_BEFORE_SLOWING, Change::Rate(End::Port(1), 50)));
    of_best(&scenario, &[200, 50])
}

/// Calls this short are cheap, but stay well below the best rate. So only their split is judged.
const SHORT_CALL: usize = 512 * KIB;

/// A slow daemon gets less than it could take, so that it is never late.
fn assert_falls_by_quarters(parts: &[f32]) {
    assert!(parts.windows(2).all(|pair| (2.7..12.0).contains(&(pair[0] / pair[1]))), "{parts:?}");
}

#[test]
fn unequal_daemons_get_parts_in_proportion_to_their_rates() {
    assert_falls_by_quarters(&steady(&[400, 100, 25], 2 * MIB).1[..3]);
}

#[test]
fn the_split_follows_a_daemon_that_slows_down() {
    assert_falls_by_quarters(&slowed(SHORT_CALL).1[..2]);
}

#[test]
fn every_cluster_comes_near_its_best_split() {
    let clusters: [&[u64]; 5] = [&[400, 100, 25], &[100; 4], &[100], &[], &[100; 8]];
    let parts = clusters.iter().map(|daemons| steady(daemons, 4 * MIB).0);
    assert!(parts.fold(slowed(4 * MIB).0, f64::min) >= 0.88);
}

#[test]
fn links_that_pass_bursts_do_not_mislead_the_split() {
    let parts = [&[400, 100, 25][..], &[100; 4], &[100; 8]].map(|daemons| {
        let mut scenario = cluster(daemons, 4 * MIB, SETTLING_CALLS + TIMED_CALLS);
        scenario.shaping.as_mut().unwrap().burst = MS;
        of_best(&scenario, daemons).0
    });
    assert!(parts.iter().all(|&part| part >= 0.88));
}

#[test]
fn a_small_call_takes_one_round_trip_to_one_share() {
    const CALLS: usize = 20;
    const LATENCY: Nanos = 200 * US;
    for daemons in [&[][..], &[400, 100, 25]] {
        let mut scenario = cluster(daemons, 16, CALLS).with(|launch| launch.compute = 0);
        (scenario.faults.latency, scenario.faults.jitter) = (LATENCY, 0);
        for rank in World::play(&scenario).processes {
            let time = rank.program.finishes[CALLS - 1] - rank.program.began().unwrap();
            assert!(time < CALLS as Nanos * 3 * LATENCY, "the calls took {time} ns");
            // Rank 0 has the plan first, and so may ask about the first call.
            assert!((CALLS..=CALLS + usize::from(rank.rank == 0)).contains(&rank.sent.0));
        }
    }
}
