//! What reduce-scatters and all-gathers take, in virtual time. `--nocapture` shows it.

use super::{
    costs::{MIB, RATE},
    scenario::Scenario,
    share_costs::cluster,
    world::World,
};

const BYTES: usize = 2 * MIB;
const CALLS: usize = 24;
const TIMED_CALLS: usize = 6;

/// A ring's time over ours, if the ring's packets had no headers. `patterns` are as for a launch.
fn versus_ring(scenario: Scenario, patterns: &'static str, depth: usize) -> f64 {
    let scenario = scenario.with(|launch| (launch.patterns, launch.depth) = (patterns, depth));
    let ranks = World::play(&scenario).processes;
    let end = |call: usize| ranks.iter().map(|rank| rank.program.finishes[call]).max().unwrap();
    // The last call has nothing beside it.
    let time = end(CALLS - 3) - end(CALLS - 3 - TIMED_CALLS);
    let on_link = (TIMED_CALLS * BYTES) as f64 * (1.0 - 1.0 / ranks.len() as f64);
    let ratio = on_link * 8000.0 / RATE as f64 / time as f64;
    let split = ranks[0].splits.last().unwrap();
    println!(
        "{patterns}, {depth} deep, {} daemons: {ratio:.3}, split {split:.2?}",
        scenario.daemons
    );
    ratio
}

#[test]
fn either_call_alone_loads_the_links_as_a_ring_does_whatever_the_daemons() {
    for (daemons, patterns) in [(&[][..], "r"), (&[], "g"), (&[800], "r"), (&[100], "g")] {
        assert!(versus_ring(cluster(daemons, BYTES, CALLS), patterns, 1) >= 0.85);
    }
}

#[test]
fn daemons_speed_up_calls_that_overlap() {
    let [none, slow, four, fast] = [&[][..], &[100], &[100; 4], &[800]]
        .map(|it| versus_ring(cluster(it, BYTES, CALLS), "rg", 2));
    assert!(none >= 0.85 && slow >= none && four >= 1.0 && fast >= 1.3);
}

#[test]
fn a_link_carries_its_hosts_part_once() {
    for patterns in ["r", "g"] {
        let scenario =
            cluster(&[], BYTES, CALLS).with(|launch| launch.hosts = vec![0, 1, 0, 1, 0, 1, 0, 1]);
        assert!(versus_ring(scenario, patterns, 1) >= 1.45);
    }
}
