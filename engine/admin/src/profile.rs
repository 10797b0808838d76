//! Streams the cores' observations to `swml profile`, which does the analysis in its own process.
//!
//! Each core records packets in an [`Observer`], which is swapped for an empty one at every tick.
//! A busy switch follows only one slot in every `stride`, so that the records stay within a budget.

use std::{io, mem, thread, time::Duration};

use swml_control::{CommandError, JobName, LaunchSnapshot, Member, PortSnapshot, Snapshot, Switch};
use swml_profile::{
    Format, JobInfo,
    live::{self, Launch, Spread, Tick},
    summary::{Counts, Load},
};
use swml_switch::{MAX_JOBS, RankReading, Verdict, observe::Observer};
use swml_wire::{PayloadSize, native};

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

/// The jobs to record, which include those that start during the recording.
pub enum Scope {
    All,
    Name(String),
    Port(u16),
}

impl Scope {
    pub fn find(switch: &Switch, job: Option<String>) -> Result<Self, CommandError> {
        let Some(text) = job else { return Ok(Self::All) };
        let found = &switch.find_jobs(&text)?[0];
        Ok(if found.name.as_ref() == Some(&text) {
            Self::Name(text)
        } else {
            Self::Port(found.port)
        })
    }

    fn covers(&self, job: &JobName) -> bool {
        match self {
            Self::All => true,
            Self::Name(name) => job.name.as_ref() == Some(name),
            Self::Port(port) => job.port == *port,
        }
    }
}

/// Sends ticks until the client hangs up. Only one client may do so at a time.
pub fn stream(switch: &Switch, scope: &Scope, client: &Connection) -> io::Result<()> {
    let outcome = send_ticks(switch, scope, client);
    swap_observers(switch, &mut []);
    outcome
}

fn send_ticks(switch: &Switch, scope: &Scope, client: &Connection) -> io::Result<()> {
    // The rate is measured first, so that a busy switch does not begin by overflowing.
    let earlier = switch.snapshot();
    thread::sleep(TICK / 5);
    let mut before = switch.snapshot();
    let mut stride = stride_for(&earlier, &before);
    let mut next_stride = stride;

    let observers =
        || switch.cpus().iter().map(|_| Some(Observer::new(CAPACITY, stride))).collect();
    let [mut first, mut spare]: [Vec<_>; 2] = [observers(), observers()];
    swap_observers(switch, &mut first);
    client.send(tick(&earlier, &before, scope, stride))?;

    let mut encoded = Vec::new();
    loop {
        thread::sleep(TICK);
        spare.iter_mut().flatten().for_each(|observer| observer.reset(next_stride));
        swap_observers(switch, &mut spare);
        // The snapshot comes after the swap, so that it has every launch that was observed.
        let now = switch.snapshot();

        // A job that has ended since the last tick has left its last packets in this one.
        let mut is_wanted = [false; MAX_JOBS];
        for job in before.jobs.iter().chain(&now.jobs) {
            is_wanted[usize::from(job.name.id)] |= scope.covers(&job.name);
        }
        encoded.clear();
        let observed = spare.iter().flatten().flat_map(|observer| &observer.observations);
        for observation in observed.filter(|seen| is_wanted[usize::from(seen.job)]) {
            live::encode(observation, &mut encoded);
        }
        client.send(Tick {
            observations: encoded.len() / live::OBSERVATION_LEN,
            missed: spare.iter().flatten().map(|observer| observer.lost).sum(),
            ..tick(&before, &now, scope, stride)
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

fn tick(before: &Snapshot, now: &Snapshot, scope: &Scope, stride: u16) -> Tick {
    let interval = seconds(now.time - before.time);
    let cores = before.cores.iter().zip(&now.cores).map(|(before, now)| Load {
        name: now.cpu.to_string(),
        busy_share: seconds(now.counters.busy - before.counters.busy) / interval,
    });
    let ports = before.ports.iter().zip(&now.ports);
    let cables = now.ports.iter().filter(|port| !port.is_host_port);
    let mtu = cables.map(|port| port.info.mtu).min().unwrap_or(0);
    let jobs = now.launches().filter(|(job, _)| scope.covers(job));
    Tick {
        time: now.time,
        stride,
        observations: 0,
        missed: 0,
        jobs: jobs.map(|(job, its)| launch(job, its, mtu)).collect(),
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

fn launch(job: &JobName, launch: &LaunchSnapshot, mtu: usize) -> Launch {
    let (transport, format) = (launch.spec.transport, Format::of(&launch.spec));
    let bytes = |size: Option<PayloadSize>| size.map_or(0, |size| size.bytes() as u32);
    let address =
        |member: &Option<Member>| member.as_ref().map(|member| member.spec.ip.to_string());
    let counts = |rank: &RankReading| {
        let verdicts = &rank.counters.verdicts;
        let packets = verdicts.total(|verdict| {
            verdict.is_contribution()
                || matches!(verdict, Verdict::HeldOff | Verdict::SequenceViolation)
        });
        Counts {
            packets,
            bytes: match format {
                Format::Tofino => packets * u64::from(bytes(launch.spec.size())),
                Format::Native => rank.counters.totals.rx_value_bytes,
            },
            retransmissions: verdicts.total(Verdict::is_retransmission),
            sequence_violations: verdicts[Verdict::SequenceViolation],
        }
    };
    let info = JobInfo {
        name: job.name.clone().unwrap_or_else(|| job.port.to_string()),
        port: Some(job.port),
        transport,
        format,
        addresses: launch
            .senders
            .iter()
            .map(|&rank| address(&launch.members[rank]))
            .map(Option::unwrap_or_default)
            .collect(),
        largest_payload: match format {
            Format::Tofino => bytes(PayloadSize::largest_within(mtu, transport.overhead())),
            Format::Native => {
                let ips = launch.members.iter().flatten().map(|member| member.spec.ip);
                let least = ips.map(|ip| native::payload_towards(ip, mtu)).min();
                least.unwrap_or(native::payload_within(mtu)) as u32
            }
        },
    };
    let spread = || Spread { share: launch.share, leaders: launch.senders.clone() };
    Launch {
        id: job.id,
        since: launch.started,
        info,
        spread: (launch.share < 1.0 || launch.embeds).then(spread),
        counts: launch.senders.iter().map(|&rank| counts(&launch.reading.ranks[rank])).collect(),
    }
}
