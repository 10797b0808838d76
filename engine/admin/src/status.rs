//! Turns a snapshot of the switch into a report, before activity, rates and diagnosis.

use std::collections::BTreeMap;

use swml_control::{CoreSnapshot, JobName, LaunchSnapshot, PortSnapshot, Snapshot};
use swml_cores::PortCounters;
use swml_switch::{MemberCounters, Verdict, Verdicts};

use crate::{drops, report::*};

/// What the monitor counts, since the switch does not.
pub struct MonitorCounts {
    /// How often each port's link has gone down.
    pub link_downs: Vec<u64>,
    pub lost_events: u64,
}

pub fn of(snapshot: &Snapshot, counts: &MonitorCounts) -> Status {
    let ports = snapshot.ports.iter().zip(&counts.link_downs);
    let workers = snapshot.launches().flat_map(|(job, launch)| workers(job, launch, snapshot));
    Status {
        uptime_seconds: seconds(snapshot.time),
        address: Address { mac: snapshot.address.mac, ip: snapshot.address.ip },
        loss: snapshot.loss,
        ports: ports.map(|(snapshot, &link_downs)| port(snapshot, link_downs)).collect(),
        jobs: snapshot.launches().map(|(name, launch)| job(name, launch)).collect(),
        workers: workers.collect(),
        cores: snapshot.cores.iter().enumerate().map(core).collect(),
        handled: by_name(&snapshot.verdicts, |verdict, _| !verdict.is_drop()),
        drops: drops::of(snapshot, counts.lost_events),
        waiting: Vec::new(),
        setting_up: Vec::new(),
        hints: Vec::new(),
    }
}

fn by_name(verdicts: &Verdicts, wanted: fn(Verdict, u64) -> bool) -> BTreeMap<String, u64> {
    let verdicts = verdicts.iter().filter(|&(verdict, count)| wanted(verdict, count));
    verdicts.map(|(verdict, count)| (verdict.name().into(), count)).collect()
}

fn port(port: &PortSnapshot, link_downs: u64) -> Port {
    let PortSnapshot { info, status, fault, counters, .. } = port;
    Port {
        name: info.name.clone(),
        link: status.link,
        fault: fault.clone(),
        mode: info.mode.clone(),
        slower_because: info.slower_because.clone(),
        mac: info.mac,
        mtu: info.mtu,
        queues: info.queues,
        megabits_per_second: status.megabits_per_second,
        lent_frames: status.lent_frames,
        counters: PortCounters { link_downs, ..*counters },
        rates: Rates::default(),
    }
}

fn core((core, CoreSnapshot { cpu, counters, verdicts }): (usize, &CoreSnapshot)) -> Core {
    Core {
        core,
        cpu: *cpu,
        counters: *counters,
        packets_per_second: 0,
        handed_off: verdicts[Verdict::HandedOff],
        busy_seconds: seconds(counters.busy),
        asleep_seconds: seconds(counters.asleep),
        load: 0.0,
    }
}

fn traffic(launch: &LaunchSnapshot, counters: &MemberCounters) -> Traffic {
    let MemberCounters { verdicts, totals, .. } = counters;
    let is_data = |verdict| !matches!(verdict, Verdict::Probed | Verdict::Queried);
    let (rx_bytes, tx_bytes) = match Format::of(&launch.spec) {
        Format::Native => (totals.rx_value_bytes, totals.tx_value_bytes),
        Format::Tofino => {
            let payload = launch.spec.size().map_or(0, |size| size.bytes() as u64);
            let taken = verdicts.total(|verdict| is_data(verdict) && !verdict.is_drop());
            (payload * taken, payload * totals.replies)
        }
    };
    Traffic { rx_packets: verdicts.total(is_data), tx_packets: totals.replies, rx_bytes, tx_bytes }
}

fn job(job: &JobName, launch: &LaunchSnapshot) -> Job {
    let mut total = MemberCounters::default();
    launch.reading.ranks.iter().for_each(|rank| total += &rank.counters);
    let (workers, registered) = (launch.members.len(), launch.members.iter().flatten().count());
    let is_forming = registered < workers || launch.probing.is_some();
    Job {
        job: label(job),
        started_seconds: seconds(launch.started),
        state: match is_forming {
            _ if launch.is_left_out => JobState::Unused,
            true => JobState::Forming,
            false => JobState::Idle,
        },
        transport: launch.spec.transport,
        format: Format::of(&launch.spec),
        workers,
        registered,
        share: launch.share,
        payload_bytes: launch.spec.payload(),
        reorder_safe: (0..launch.spec.workers).all(|rank| launch.spec.is_reorder_safe(rank)),
        slots_used: launch.reading.slots_used,
        unfinished_slots: launch.reading.unfinished_sets,
        completed: total.verdicts[Verdict::Completed],
        retransmissions: total.verdicts.total(Verdict::is_retransmission),
        dropped: total.verdicts.total(Verdict::is_drop),
        traffic: traffic(launch, &total),
        rates: Rates::default(),
        latencies: launch.reading.latencies.clone(),
    }
}

fn workers(
    job: &JobName,
    launch: &LaunchSnapshot,
    snapshot: &Snapshot,
) -> impl Iterator<Item = Worker> {
    launch.members.iter().zip(&launch.reading.ranks).enumerate().filter_map(
        move |(rank, (member, reading))| {
            let (member, counters, path) = (member.as_ref()?, &reading.counters, reading.path);
            Some(Worker {
                job: label(job),
                rank,
                transport: launch.spec.transport,
                format: Format::of(&launch.spec),
                ip: member.spec.ip,
                reply_ip: reading.ip,
                port: path.map(|(port, ..)| snapshot.ports[usize::from(port)].info.name.clone()),
                mac: path.map_or(member.mac, |(_, mac, _)| mac),
                vlan: path.and_then(|(.., tag)| Some(tag? & 0xfff)),
                dscp: reading.dscp,
                stock: member.is_stock,
                own_numbering: launch.spec.filters_late && !launch.spec.is_reorder_safe(rank as u8),
                left: launch.departure(rank).map(String::from),
                last_heard_seconds: counters.last_heard.map(|heard| seconds(snapshot.time - heard)),
                last_data_seconds: None,
                queries: counters.verdicts[Verdict::Queried],
                retransmissions: counters.verdicts.total(Verdict::is_retransmission),
                totals: counters.totals,
                drops: by_name(&counters.verdicts, |verdict, count| verdict.is_drop() && count > 0),
                traffic: traffic(launch, counters),
                rates: Rates::default(),
            })
        },
    )
}
