//! Streams the cores' observations to `swml profile`, which does the analysis in its own process.

use std::{io, mem, thread, time::Duration};

use swml_control::{JobSnapshot, LaunchSnapshot, PortSnapshot, Snapshot, Switch};
use swml_profile::{
    JobInfo,
    live::{self, Launch, Tick},
    summary::{Counts, Load},
};
use swml_switch::{JobId, RankReading, Verdict, observe::Observer};
use swml_wire::PayloadSize;

use crate::{connection::Connection, seconds};

const TICK: Duration = Duration::from_millis(50);
/// Observations a second, beyond which fewer slots are followed.
const BUDGET: f64 = 400_000.0;
/// A default window still has a few slots that are followed.
const MAX_STRIDE: u16 = 64;
/// For each core. It holds several ticks' worth, in case the client is kept waiting for a CPU.
const CAPACITY: usize = 1 << 17;
/// Preamble, FCS and the gap between frames.
const WIRE_OVERHEAD: u64 = 24;

/// Sends ticks until the client hangs up. Only one client may do so at a time.
pub fn stream(switch: &Switch, job: Option<JobId>, client: &Connection) -> io::Result<()> {
    let outcome = send_ticks(switch, job, client);
    swap_observers(switch, &mut []);
    outcome
}

fn send_ticks(switch: &Switch, job: Option<JobId>, client: &Connection) -> io::Result<()> {
    // A first look at the rate, so that a busy switch does not begin by overflowing.
    let glance = switch.snapshot(false);
    thread::sleep(TICK / 5);
    let mut before = switch.snapshot(false);
    let mut stride = stride_for(&glance, &before);
    let mut next_stride = stride;

    let observers =
        || switch.cpus().iter().map(|_| Some(Observer::new(CAPACITY, stride))).collect();
    let [mut first, mut spare]: [Vec<_>; 2] = [observers(), observers()];
    swap_observers(switch, &mut first);
    client.send(tick(&glance, &before, job, stride))?;

    let mut encoded = Vec::new();
    loop {
        thread::sleep(TICK);
        spare.iter_mut().flatten().for_each(|observer| observer.reset(next_stride));
        swap_observers(switch, &mut spare);
        // Taken afterwards, so that it knows every run that was observed.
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

        // It never narrows again, so a slot that is followed has no holes in its history.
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
    let mtu = now
        .ports
        .iter()
        .filter(|port| !port.is_host_port)
        .map(|port| port.info.mtu)
        .min()
        .unwrap_or(0);
    let jobs = now.jobs.iter().filter(|other| job.is_none_or(|job| job == other.id));
    Tick {
        time: now.time,
        stride,
        observations: 0,
        missed: 0,
        jobs: jobs.filter_map(|job| Some(run(job, job.launch.as_ref()?, mtu))).collect(),
        ports: ports.filter_map(|(before, now)| port_load(before, now, interval)).collect(),
        cores: cores.collect(),
    }
}

fn port_load(before: &PortSnapshot, now: &PortSnapshot, interval: f64) -> Option<Load> {
    let speed = now.status.megabits_per_second.filter(|&speed| speed > 0 && !now.is_host_port)?;
    let [(rx_before, tx_before), (rx, tx)] = [before.counters, now.counters].map(|sum| {
        (
            sum.rx_bytes + sum.rx_packets * WIRE_OVERHEAD,
            sum.tx_bytes + sum.tx_packets * WIRE_OVERHEAD,
        )
    });
    let megabits = (rx - rx_before).max(tx - tx_before) as f64 * 8e-6;
    Some(Load { name: now.info.name.clone(), busy_share: megabits / interval / f64::from(speed) })
}

fn run(job: &JobSnapshot, run: &LaunchSnapshot, mtu: usize) -> Launch {
    let (transport, overhead) = (run.spec.transport, run.spec.transport.overhead());
    let bytes = |size: Option<PayloadSize>| size.map_or(0, |size| size.bytes() as u32);
    let addresses =
        run.members.iter().map(|seat| seat.as_ref().map(|seat| seat.spec.ip.to_string()));
    let counts = |rank: &RankReading| {
        let verdicts = &rank.counters.verdicts;
        let packets = verdicts.total(|verdict| {
            !verdict.is_drop() || matches!(verdict, Verdict::HeldOff | Verdict::SequenceViolation)
        });
        Counts {
            packets,
            bytes: packets * u64::from(bytes(run.spec.size())),
            retransmissions: verdicts.total(Verdict::is_retransmission),
            sequence_violations: verdicts[Verdict::SequenceViolation],
        }
    };
    let info = JobInfo {
        name: job.port.to_string(),
        transport,
        addresses: addresses.map(Option::unwrap_or_default).collect(),
        largest_payload: bytes(PayloadSize::largest_within(mtu, overhead)),
    };
    Launch {
        id: job.id,
        since: run.started,
        info,
        counts: run.reading.ranks.iter().map(counts).collect(),
    }
}
