//! A snapshot of the switch as a report, before rates and diagnosis.

use std::collections::BTreeMap;

use swml_control::{CoreSnapshot, LaunchSnapshot, PortSnapshot, Snapshot};
use swml_events::{PortData, PortErrors, PortWait};
use swml_switch::{MemberCounters, Nanos, Verdict, Verdicts};

use crate::{drops, report::*, seconds, watch::Tallies};

/// A job without a frame for this long is idle.
const IDLE_AFTER: Nanos = 1_000_000_000;

pub fn of(snapshot: &Snapshot, tallies: &Tallies) -> Status {
    let swml_cores::Loss { ingress, egress, seed } = snapshot.loss;
    let ports = snapshot.ports.iter().zip(&tallies.link_downs);
    Status {
        uptime_seconds: seconds(snapshot.time),
        address: Address { mac: snapshot.address.mac, ip: snapshot.address.ip },
        loss: Loss { ingress, egress, seed },
        ports: ports.map(|(snapshot, &link_downs)| port(snapshot, link_downs)).collect(),
        jobs: runs(snapshot).map(|(name, run)| job(name, run, snapshot.time)).collect(),
        workers: runs(snapshot).flat_map(|(job, run)| workers(job, run, snapshot)).collect(),
        cores: snapshot.cores.iter().enumerate().map(core).collect(),
        handled: by_name(&snapshot.verdicts, |verdict, _| !verdict.is_drop()),
        drops: drops::of(snapshot, tallies),
        waiting: Vec::new(),
        setting_up: Vec::new(),
    }
}

/// The jobs that have workers, each with its name.
pub fn runs(snapshot: &Snapshot) -> impl Iterator<Item = (u16, &LaunchSnapshot)> {
    snapshot.jobs.iter().filter_map(|job| Some((job.port, job.launch.as_ref()?)))
}

fn by_name(verdicts: &Verdicts, wanted: fn(Verdict, u64) -> bool) -> BTreeMap<String, u64> {
    let verdicts = verdicts.iter().filter(|&(verdict, count)| wanted(verdict, count));
    verdicts.map(|(verdict, count)| (verdict.name().into(), count)).collect()
}

fn port(
    PortSnapshot { info, status, fault, counters, .. }: &PortSnapshot,
    link_downs: u64,
) -> Port {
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
        data: PortData {
            rx_packets: counters.rx_packets,
            tx_packets: counters.tx_packets,
            rx_bytes: counters.rx_bytes,
            tx_bytes: counters.tx_bytes,
            rx_unicast: counters.rx_packets - counters.rx_multicast,
            tx_unicast: counters.tx_packets - counters.tx_multicast,
            rx_multicast: counters.rx_multicast,
            tx_multicast: counters.tx_multicast,
        },
        errors: PortErrors {
            rx_errors: status.rx_errors,
            icrc_errors: counters.rx_icrc_errors,
            rx_discards: counters.rx_discards,
            tx_discards: counters.tx_blocked
                + counters.tx_link_down
                + counters.tx_too_long
                + counters.tx_simulated_loss
                + status.tx_errors,
            rx_overruns: status.rx_overruns,
            link_downs,
        },
        wait: PortWait { tx_wait_ns: counters.tx_wait },
        rates: Rates::default(),
    }
}

fn core((core, CoreSnapshot { cpu, counters, verdicts }): (usize, &CoreSnapshot)) -> Core {
    Core {
        core,
        cpu: *cpu,
        packets: counters.packets,
        packets_per_second: 0,
        bursts: counters.bursts,
        handed_off: verdicts[Verdict::HandedOff],
        handed_in: counters.handed_in,
        handoff_stalls: counters.handoff_stalls,
        busy_seconds: seconds(counters.busy),
        asleep_seconds: seconds(counters.asleep),
        load: 0.0,
    }
}

fn traffic(run: &LaunchSnapshot, counters: &MemberCounters) -> Traffic {
    let payload = run.spec.size().map_or(0, |size| size.bytes() as u64);
    Traffic {
        rx_packets: counters.verdicts.total(|_| true),
        tx_packets: counters.replies,
        rx_bytes: payload * counters.verdicts.total(|verdict| !verdict.is_drop()),
        tx_bytes: payload * counters.replies,
    }
}

fn job(job: u16, run: &LaunchSnapshot, now: Nanos) -> Job {
    let mut total = MemberCounters::default();
    run.reading.ranks.iter().for_each(|rank| total += &rank.counters);
    let (workers, registered) = (run.members.len(), run.members.iter().flatten().count());
    let state = match total.last_heard {
        _ if registered < workers => JobState::Forming,
        Some(heard) if now - heard < IDLE_AFTER => JobState::Active,
        _ => JobState::Idle,
    };
    Job {
        job,
        started_seconds: seconds(run.started),
        state,
        transport: run.spec.transport,
        workers,
        registered,
        payload_bytes: run.spec.size().map(|size| size.bytes()),
        reorder_safe: run.spec.reorder_safe,
        slots_used: run.reading.slots_used,
        unfinished_slots: run.reading.unfinished_sets,
        completed: total.verdicts[Verdict::Completed],
        retransmissions: total.verdicts.total(Verdict::is_retransmission),
        dropped: total.verdicts.total(Verdict::is_drop),
        traffic: traffic(run, &total),
        rates: Rates::default(),
        latencies: run.reading.latencies.clone(),
    }
}

fn workers(job: u16, run: &LaunchSnapshot, snapshot: &Snapshot) -> impl Iterator<Item = Worker> {
    run.members.iter().zip(&run.reading.ranks).enumerate().filter_map(
        move |(rank, (seat, reading))| {
            let (seat, counters, path) = (seat.as_ref()?, &reading.counters, reading.path);
            Some(Worker {
                job,
                rank,
                transport: run.spec.transport,
                ip: seat.spec.ip,
                port: path.map(|(port, ..)| snapshot.ports[usize::from(port)].info.name.clone()),
                mac: path.map_or(seat.mac, |(_, mac, _)| mac),
                vlan: path.and_then(|(.., tag)| Some(tag? & 0xfff)),
                dscp: reading.dscp,
                stock: seat.window.is_none(),
                last_heard_seconds: counters.last_heard.map(|heard| seconds(snapshot.time - heard)),
                retransmissions: counters.verdicts.total(Verdict::is_retransmission),
                ce_marked: counters.congestion.marked,
                cnps_sent: counters.congestion.cnps_sent,
                cnps_received: counters.congestion.cnps_received,
                drops: by_name(&counters.verdicts, |verdict, count| verdict.is_drop() && count > 0),
                traffic: traffic(run, counters),
                rates: Rates::default(),
            })
        },
    )
}
