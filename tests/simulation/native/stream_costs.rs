//! How near NCCL's stream of requests comes to the best split's rate, in virtual time.
//! `--nocapture` shows it.

use swml_wire::native::payload_within;

use super::{
    costs::{KIB, MIB},
    scenario::Bursts,
    share_costs::{best_rate, cluster},
    world::World,
};
use crate::scenario::MS;

const REQUEST: usize = 256 * KIB;
const CLUSTERS: [&[u64]; 3] = [&[], &[800], &[400, 100, 25]];

/// Returns the part of the best rate that the last burst reaches, from when its last rank began.
/// Each link queues as many jumbo frames as a queue of 256 KiB would small ones.
fn of_best(daemons: &[u64], mtu: usize, bursts: usize, requests: usize) -> f64 {
    let calls = bursts * (1 + requests);
    let mut scenario = cluster(daemons, REQUEST, calls).with(|launch| {
        launch.payload = payload_within(mtu);
        (launch.window, launch.depth) = (launch.window.min(MIB / 2 / launch.payload), 8);
        launch.bursts = Some(Bursts { calls: 1 + requests, gap: 100 * MS });
    });
    scenario.shaping.as_mut().unwrap().queue *= mtu as u64 / 1500;
    let ranks = World::play(&scenario).processes;
    let start = ranks.iter().map(|it| it.program.starts[calls - requests]).max().unwrap();
    let end = ranks.iter().map(|it| it.program.finishes[calls - 1]).max().unwrap();
    let part = (requests * REQUEST) as f64 * 8000.0 / (end - start) as f64 / best_rate(daemons);
    let split = ranks[0].splits.last().unwrap();
    println!(
        "daemons {daemons:?}, MTU {mtu}: {part:.3} of the best rate, with a split of {split:.3?}"
    );
    part
}

#[test]
fn a_stream_of_jumbo_frames_soon_comes_near_its_best_split() {
    assert!(CLUSTERS.iter().all(|daemons| of_best(daemons, 9000, 2, 100) >= 0.85));
}

#[test]
fn every_cluster_keeps_a_stream_near_its_best_split() {
    let parts = [1500, 9000].map(|mtu| CLUSTERS.map(|daemons| of_best(daemons, mtu, 3, 100)));
    assert!(parts.as_flattened().iter().all(|&part| part >= 0.85));
}
