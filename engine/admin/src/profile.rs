//! Streams the cores' observations to `swml profile`, which does the analysis in its own process.
//!
//! Each core records packets in an [`Observer`], which is swapped for an empty one at every tick.
//! A busy switch follows only one slot in every `stride`, so that the records stay within a budget.

use std::{io, mem, thread, time::Duration};

use swml_control::{JobSnapshot, LaunchSnapshot, Member, PortSnapshot, Snapshot, Switch};
use swml_profile::{
    JobInfo,
    live::{self, Launch, Tick},
    summary::{Counts, Load},
};
use swml_switch::{JobId, RankReading, Verdict, observe::Observer};
use swml_wire::PayloadSize;

use crate::{connection::Connection, report::seconds};

const TICK: Duration = Duration::from_millis(50);
/// Beyond this many observations a second, fewer slots are followed.
const BUDGET: f64 = 400_000.0;
/// At this stride a default window still has a few slots that are followed.
const MAX_STRIDE: u16 = 64;
/// Each core's observer holds several ticks' worth, in case the client has to wait for a CPU.
const CAPACITY: usize = 1 << 17;
/// The bytes of the preamble, the FCS and the gap between frames.
const WIRE_OVERHEAD: u64 = 24;

/// Sends ticks until the client hangs up. Only one client may do so at a time.
pub fn stream(switch: &Switch, job: Option<JobId>, client: &Connection) -> io::Result<()> {
    let outcome = send_ticks(switch, job, client);
    swap_observers(switch, &mut []);
    outcome
}

fn send_ticks(switch: &Switch, job: Option<JobId>, client: &Connection) -> io::Result<()> {
    // The rate is measured first, so that a busy switch does not begin by overflowing.
    let earlier = switch.snapshot(false);
    thread::sleep(TICK / 5);
    let mut before = switch.snapshot(false);
    let mut stride = stride_for(&earlier, &before);
    let mut next_stride = stride;

    let observers =
        || switch.cpus().iter().map(|_| Some(Observer::new(CAPACITY, stride))).collect();
    let [mut first, mut spare]: [Vec<_>; 2] = [observers(), observers()];
    swap_observers(switch, &mut first);
    client.send(tick(&earlier, &before, job, stride))?;

    let mut encoded = Vec::new();
    loop {
        thread::sleep(TICK);
        spare.iter_mut().flatten().for_each(|observer| observer.reset(next_stride));
        swap_observers(switch, &mut spare);
        // The snapshot comes after the swap, so that it has every launch that was observed.
        let now = switch.snapshot(false);

        encoded.clear();
        let observed = spare.iter().flatten().flat_map(|observer| &observer.observations);
        for observation in observed.filter(|seen| job.is_none_or(|job| job == seen.job)) {
            live::encode(observation, &mut encoded);
        }
        client.send(Tick {
            observations: encoded.len() / live::OBSERVATION_LEN,
            missed: spare.iter().flatten().map(|observer| observer.lost).sum(),
            ..tick(&before, &now, job, stride)
        })?;
        client.write(&encoded)?;

        // The stride never shrinks, so a slot that is followed has no holes in its history.
        (stride, next_stride) = (next_stride, next_stride.max(stride_for(&before, &now)));
        before = now;
    }
}

/// Trades `observers` for those of the cores. A core beyond them gets none.
fn swap_observers(switch: &Switch, observers: &mut [Option<Observer>]) {
    let dataplane = switch.dataplane();
    for core in 0..dataplane.cores() {
        let mut none = None;
        let place = observers.get_mut(core).unwrap_or(&mut none);
        *place = dataplane.run_on(core, place.take(), |observer, core| {
            mem::swap(observer, &mut core.pipeline.observer);
        });
    }
}

fn stride_for(before: &Snapshot, now: &Snapshot) -> u16 {
    let summed = |at: &Snapshot| at.verdicts[Verdict::Added] + at.verdicts[Verdict::Completed];
    let rate = (summed(now) - summed(before)) as f64 / seconds(now.time - before.time);
    ((rate / BUDGET).ceil() as u16).min(MAX_STRIDE).next_power_of_two()
}

fn tick(before: &Snapshot, now: &Snapshot, job: Option<JobId>, stride: u16) -> Tick {
    let interval = seconds(now.time - before.time);
    let cores = before.cores.iter().zip(&now.cores).map(|(before, now)| Load {
        name: now.cpu.to_string(),
        busy_share: seconds(now.counters.busy - before.counters.busy) / interval,
    });
    let ports = before.ports.iter().zip(&now.ports);
    let cables = now.ports.iter().filter(|port| !port.is_host_port);
    let mtu = cables.map(|port| port.info.mtu).min().unwrap_or(0);
    let jobs = now.jobs.iter().filter(|other| job.is_none_or(|job| job == other.id));
    Tick {
        time: now.time,
        stride,
        observations: 0,
        missed: 0,
        jobs: jobs.filter_map(|job| Some(launch(job, job.launch.as_ref()?, mtu))).collect(),
        ports: ports.filter_map(|(before, now)| port_load(before, now, interval)).collect(),
        cores: cores.collect(),
    }
}

fn port_load(before: &PortSnapshot, now: &PortSnapshot, interval: f64) -> Option<Load> {
    let speed = now.status.megabits_per_second.filter(|&speed| speed > 0 && !now.is_host_port)?;
    let (old, new) = (before.counters, now.counters);
    let rx = new.rx_bytes - old.rx_bytes + (new.rx_packets - old.rx_packets) * WIRE_OVERHEAD;
    let tx = new.tx_bytes - old.tx_bytes + (new.tx_packets - old.tx_packets) * WIRE_OVERHEAD;
    let megabits = rx.max(tx) as f64 * 8e-6;
    Some(Load { name: now.info.name.clone(), busy_share: megabits / interval / f64::from(speed) })
}

fn launch(job: &JobSnapshot, launch: &LaunchSnapshot, mtu: usize) -> Launch {
    let (transport, overhead) = (launch.spec.transport, launch.spec.transport.overhead());
    let bytes = |size: Option<PayloadSize>| size.map_or(0, |size| size.bytes() as u32);
    let address =
        |member: &Option<Member>| member.as_ref().map(|member| member.spec.ip.to_string());
    let counts = |rank: &RankReading| {
        let verdicts = &rank.counters.verdicts;
        let packets = verdicts.total(|verdict| {
            !verdict.is_drop() || matches!(verdict, Verdict::HeldOff | Verdict::SequenceViolation)
        });
        Counts {
            packets,
            bytes: packets * u64::from(bytes(launch.spec.size())),
            retransmissions: verdicts.total(Verdict::is_retransmission),
            sequence_violations: verdicts[Verdict::SequenceViolation],
        }
    };
    let info = JobInfo {
        name: job.port.to_string(),
        transport,
        addresses: launch.members.iter().map(address).map(Option::unwrap_or_default).collect(),
        largest_payload: bytes(PayloadSize::largest_within(mtu, overhead)),
    };
    Launch {
        id: job.id,
        since: launch.started,
        info,
        counts: launch.reading.ranks.iter().map(counts).collect(),
    }
}
