//! What jitter, random loss and distance cost, in virtual time. `--nocapture` shows it.

use swml_switch::Nanos;

use super::{
    costs::{KIB, MIB, RATE, job},
    scenario::{Change, Scenario},
    world::World,
};
use crate::scenario::{MS, US};

const CALLS: usize = 10;
const TIMED_CALLS: usize = 6;

/// Ranks with a daemon that can keep up with all of them, or else with embedded shares.
fn path(workers: usize, embeds: bool, round_trip: Nanos) -> Scenario {
    let mut scenario = job(workers, workers as u64, 256 * KIB, MIB, CALLS);
    (scenario.faults.latency, scenario.daemons) = (round_trip / 2, usize::from(!embeds));
    scenario.with(|launch| launch.embeds = embeds)
}

/// Returns the Mbit/s of the last calls, and the part of all packets that were sent twice.
fn measure(scenario: &Scenario) -> (f64, f64) {
    let (ranks, launch) = (World::play(scenario).processes, &scenario.launches[0]);
    let end = |call: usize| ranks.iter().map(|rank| rank.program.finishes[call]).max().unwrap();
    let calls = TIMED_CALLS.min(launch.calls - 1);
    let time = end(launch.calls - 1) - end(launch.calls - 1 - calls);
    let counts = ranks.iter().map(|rank| rank.calls.statistics());
    let resent = counts.map(|it| it.retransmissions as f64 / it.packets_sent as f64);
    ((calls * launch.call_len) as f64 * 8000.0 / time as f64, resent.fold(0.0, f64::max))
}

/// Returns the part of its rate that a job keeps under a `fault`, and the part that it sends twice.
fn kept(name: &str, mut scenario: Scenario, fault: impl FnOnce(&mut Scenario)) -> (f64, f64) {
    let (clean, _) = measure(&scenario);
    fault(&mut scenario);
    let ((rate, resent), launch) = (measure(&scenario), &scenario.launches[0]);
    println!(
        "{name}, {} ranks, {} daemons, {} µs: {:.3} of {clean:.1} Mbit/s, {resent:.4} sent twice",
        launch.workers,
        scenario.daemons,
        2 * scenario.faults.latency / US,
        rate / clean
    );
    (rate / clean, resent)
}

#[test]
fn reordering_is_not_taken_for_loss() {
    for embeds in [false, true] {
        let path = |round_trip| path(4, embeds, round_trip);
        let all = [
            kept("jitter", path(5 * MS), |it| it.faults.scatter = 200 * US),
            kept("late frames", path(5 * MS), |it| it.faults.lateness = (0.01, MS)),
            kept("late frames", path(100 * US), |it| it.faults.lateness = (0.01, MS)),
        ];
        assert!(all.iter().all(|&(rate, resent)| rate >= 0.93 && resent < 0.005));
    }
}

#[test]
fn random_loss_costs_little_more_than_the_last_repair_of_each_call() {
    let mut is_met = true;
    for (round_trip, least) in [(100 * US, 0.93), (2 * MS, 0.88), (20 * MS, 0.68)] {
        for (embeds, loss) in [(false, 0.001), (false, 0.005), (true, 0.001), (true, 0.005)] {
            let name = format!("loss of {loss}");
            let (rate, resent) =
                kept(&name, path(4, embeds, round_trip), |it| it.faults.loss = loss);
            // The rest is slow start's overshoot, which is largest on a long path.
            is_met &= rate >= least && resent < 2.0 * loss + 0.03;
        }
    }
    assert!(is_met);
}

#[test]
fn a_job_does_not_suffer_the_sum_of_its_ranks_losses() {
    assert!(kept("loss of 0.005", path(16, false, 5 * MS), |it| it.faults.loss = 0.005).0 >= 0.8);
}

#[test]
fn the_window_grows_to_fill_a_long_path() {
    // The path holds 850 packets, and each call also waits for one round trip.
    let scenario = path(2, false, 100 * MS).with(|it| (it.call_len, it.calls) = (16 * MIB, 4));
    let (rate, resent) = measure(&scenario);
    println!("100 ms: {rate:.1} Mbit/s, {resent:.4} sent twice");
    assert!(rate >= 0.72 * RATE as f64);
}

#[test]
fn only_a_long_or_lossy_path_takes_all_slots() {
    let takes_all = |round_trip, loss| {
        let mut scenario = path(2, false, round_trip).with(|launch| launch.window = 32);
        scenario.faults.loss = loss;
        let ranks = World::play(&scenario).processes;
        Vec::from_iter(ranks[0].epochs.iter().map(|it| it.agreement.has_all_slots))
    };
    assert_eq!(takes_all(100 * US, 0.0), [true; 0]);
    assert_eq!([takes_all(20 * MS, 0.0), takes_all(100 * US, 0.005)], [[true]; 2]);
}

#[test]
fn a_path_whose_round_trip_grows_is_soon_filled_again() {
    for embeds in [false, true] {
        // The calls overlap, so that the links never fall idle by themselves.
        let long = path(4, embeds, 20 * MS).with(|launch| (launch.calls, launch.depth) = (24, 4));
        let grows = |it: &mut Scenario| {
            it.changes
                .push((6, Change::Latency(std::mem::replace(&mut it.faults.latency, 200 * US))));
        };
        assert!(kept("20 ms from call 6 on", long, grows).0 >= 0.9);
    }
}
