//! What a slow daemon or a slow host costs a job of four hosts, in virtual time.

use super::{
    costs::{KIB, MIB, RATE},
    scenario::{Change, Scenario, Start},
    share_costs::cluster,
    world::World,
};
use crate::{links::End, scenario::MS};

const CALL: usize = 2 * MIB;

fn four_hosts(daemons: &[u64], calls: usize) -> Scenario {
    cluster(daemons, CALL, calls).with(|launch| launch.workers = 4)
}

/// Returns the Mbit/s of each call of the first launch, and its last split.
fn rates(scenario: &Scenario) -> (Vec<f64>, Vec<f32>) {
    let ranks = &World::play(scenario).processes[..4];
    let rate = |call: usize| {
        let start = ranks.iter().map(|it| it.program.starts[call]).max().unwrap();
        let end = ranks.iter().map(|it| it.program.finishes[call]).max().unwrap();
        CALL as f64 * 8000.0 / (end - start) as f64
    };
    let rates: Vec<_> = (0..scenario.launches[0].calls).map(rate).collect();
    let split = ranks[0].splits.last().unwrap().clone();
    println!("{rates:.0?} Mbit/s, with a split of {split:.3?}");
    (rates, split)
}

fn mean(rates: &[f64]) -> f64 {
    rates.len() as f64 / rates.iter().map(|rate| rate.recip()).sum::<f64>()
}

#[test]
fn a_slow_daemon_does_no_harm_from_the_first_call_on_and_is_left_out() {
    let (alone, _) = rates(&four_hosts(&[], 24));
    for burst in [0, 5 * MS] {
        let mut scenario = four_hosts(&[RATE / 10], 24);
        scenario.shaping.as_mut().unwrap().burst = burst;
        let (with, split) = rates(&scenario);
        assert!(mean(&with[..3]) >= 0.93 * mean(&alone[..3]) && mean(&with) >= 0.97 * mean(&alone));
        assert_eq!(split[0], 0.0);
    }
}

#[test]
fn a_slow_daemon_beside_a_fast_one_is_left_out_too() {
    let (rates, split) =
        rates(&four_hosts(&[4 * RATE, RATE / 10], 12).with(|it| it.embeds = false));
    assert!(mean(&rates[..3]) >= 0.6 * RATE as f64 && mean(&rates[3..]) >= 0.92 * RATE as f64);
    assert_eq!(split[1], 0.0);
}

#[test]
fn a_daemon_that_was_left_out_is_used_again_once_it_is_faster() {
    let mut scenario = four_hosts(&[RATE / 10], 44);
    scenario.changes.push((8, Change::Rate(End::Port(0), RATE)));
    assert!(rates(&scenario).1[0] > 0.25);
}

#[test]
fn a_daemon_that_another_job_fills_does_no_harm() {
    let (alone, _) = rates(&four_hosts(&[], 12));
    let mut scenario = four_hosts(&[RATE], 12).then(Start::Together, "other");
    let other = &mut scenario.launches[1];
    (other.embeds, other.hosts, other.calls) = (false, vec![4, 5, 6, 7], 5);
    // The third and the fourth call calibrate the daemon.
    let (with, _) = rates(&scenario);
    assert!(mean(&with) >= 0.95 * mean(&alone) && mean(&with[4..]) >= 0.97 * mean(&alone[4..]));
}

#[test]
fn a_host_at_half_speed_serves_nothing_and_its_link_is_filled() {
    for daemons in [&[][..], &[RATE]] {
        let mut scenario = four_hosts(daemons, 12);
        scenario.changes.push((0, Change::Rate(End::Host(1), RATE / 2)));
        let (rates, split) = rates(&scenario);
        assert!(mean(&rates[8..]) >= 0.85 * (RATE / 2) as f64 && split[daemons.len() + 1] == 0.0);
    }
}

/// The time that the last hundred of some small calls take.
fn small_calls(daemons: &[u64], embeds: bool) -> f64 {
    let scenario = cluster(daemons, 4 * KIB, 200)
        .with(|launch| (launch.workers, launch.embeds, launch.compute) = (4, embeds, 0));
    let world = World::play(&scenario);
    let finishes = &world.processes[1].program.finishes;
    (finishes[199] - finishes[99]) as f64
}

#[test]
fn small_calls_leave_a_slow_daemon_and_stay_with_a_fast_one() {
    let (alone, fast) = (small_calls(&[], true), small_calls(&[4 * RATE], false));
    assert!(small_calls(&[RATE / 10], true) <= 1.03 * alone);
    assert!(fast < 0.7 * alone && small_calls(&[4 * RATE], true) <= 1.03 * fast);
    for embeds in [false, true] {
        assert!(small_calls(&[RATE / 10, 4 * RATE], embeds) <= 1.03 * fast);
    }
}
