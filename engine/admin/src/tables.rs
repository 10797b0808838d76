//! The reports that are too long to be part of every status.

use swml_control::{CommandError, Switch};
use swml_switch::PortId;
use swml_wire::roce::SwitchQpn;

use crate::report::{Forwarding, QueuePair, SlotSet, seconds};

pub fn queue_pairs(switch: &Switch) -> Vec<QueuePair> {
    let snapshot = switch.snapshot(true);
    let mut pairs = Vec::new();
    for (job, launch) in snapshot.launches() {
        for (rank, (member, reading)) in
            launch.members.iter().zip(&launch.reading.ranks).enumerate()
        {
            let peers = member.iter().flat_map(|member| &member.spec.queue_pairs);
            for (queue, (peer, counters)) in peers.zip(&reading.queue_pairs).enumerate() {
                pairs.extend(peer.map(|peer| QueuePair {
                    job,
                    rank,
                    queue,
                    switch_qpn: SwitchQpn { rank: rank as u8, queue: queue as u16 }.number(),
                    worker_qpn: peer.qpn,
                    packets: counters.packets,
                    messages: counters.messages,
                    sequence_violations: counters.sequence_violations,
                }));
            }
        }
    }
    pairs
}

pub fn slots(switch: &Switch) -> Result<Vec<SlotSet>, CommandError> {
    let mut all = Vec::new();
    for (job, launch) in switch.snapshot(false).launches() {
        let (sets, workers) = (switch.slots(job)?, launch.spec.workers);
        let now = switch.dataplane().clock().now();
        all.extend(sets.into_iter().map(|set| {
            let missing = (0..workers).filter(|&rank| set.missing > 0 && !set.seen.contains(rank));
            let digits = usize::from(workers).div_ceil(4);
            SlotSet {
                job,
                slot: set.slot,
                set: set.set,
                seen: format!("0x{:0digits$x}", set.seen.bits()),
                missing_ranks: missing.map(usize::from).collect(),
                age_seconds: (set.since > 0).then(|| seconds(now - set.since)),
                completed: set.completions,
                resent: set.resends,
            }
        }));
    }
    Ok(all)
}

pub fn forwarding(switch: &Switch) -> Vec<Forwarding> {
    let name = |port: PortId| switch.port_names()[usize::from(port)].clone();
    let entries = switch.forwarding().into_iter().map(|entry| Forwarding {
        mac: entry.mac,
        port: name(entry.port),
        permanent: entry.age.is_none(),
        heard_on: entry.heard_on.map(name),
    });
    entries.collect()
}
