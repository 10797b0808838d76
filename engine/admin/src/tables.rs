//! The reports that are too long to be part of every status. The longest have millions of rows, so
//! they are read from the cores as they are sent: a rank's, or a job's, at a time.

use swml_control::{Snapshot, Switch};
use swml_switch::PortId;
use swml_wire::{Transport, roce::SwitchQpn};

use crate::report::{Forwarding, QueuePair, SlotSet, label, seconds};

pub fn queue_pairs(switch: &Switch, snapshot: &Snapshot) -> impl Iterator<Item = QueuePair> {
    let jobs = snapshot.launches().filter(|(_, launch)| launch.spec.transport == Transport::Roce);
    let ranks =
        jobs.flat_map(|(job, launch)| (0..launch.spec.workers).map(move |rank| (job, rank)));
    ranks.flat_map(|(job, rank)| {
        switch.queue_pairs(job.id, rank).into_iter().map(move |(queue, peer, counters)| QueuePair {
            job: label(job),
            rank: rank.into(),
            queue: queue.into(),
            switch_qpn: SwitchQpn { rank, queue }.number(),
            worker_qpn: peer.qpn,
            packets: counters.packets,
            messages: counters.messages,
            sequence_violations: counters.sequence_violations,
        })
    })
}

pub fn slots(switch: &Switch, snapshot: &Snapshot) -> impl Iterator<Item = SlotSet> {
    snapshot.launches().flat_map(|(job, launch)| {
        let (sets, workers) = (switch.slots(job.id), launch.spec.workers);
        let now = switch.dataplane().clock().now();
        sets.into_iter().map(move |set| {
            let missing = (0..workers).filter(|&rank| set.missing > 0 && !set.seen.contains(rank));
            let digits = usize::from(workers).div_ceil(4);
            SlotSet {
                job: label(job),
                slot: set.slot,
                set: set.set,
                seen: format!("0x{:0digits$x}", set.seen.bits()),
                missing_ranks: missing.map(|sender| launch.senders[usize::from(sender)]).collect(),
                age_seconds: (set.since > 0).then(|| seconds(now - set.since)),
                completed: set.completions,
                resent: set.resends,
            }
        })
    })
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
