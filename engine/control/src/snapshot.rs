//! Everything that can be read from a running switch.
//!
//! The controller allocates the room, and each core in turn adds its part between two bursts.

use std::{collections::BTreeMap, net::IpAddr};

use swml_cores::{CoreCounters, Loss, PortCounters};
use swml_io::{DeviceStatus, Hazard, PortInfo};
use swml_membership::{NamedJob, Silence};
use swml_switch::{
    Address, JobId, JobReading, JobSpec, MacEntry, MemberSpec, Nanos, QueuePairCounters,
    QueuePairSpec, SetReading, Strangers, Verdicts,
};

use crate::{JobName, Member, Refused, SetupWait, Switch, Via, ports::addressing::address_for};

#[derive(Clone, Debug)]
pub struct Snapshot {
    /// No other time in the snapshot is later.
    pub time: Nanos,
    pub address: Address,
    /// Its IP, and then the others that it serves.
    pub ips: Vec<IpAddr>,
    /// The addresses that the switch has had, the latest first, and when it gave each up.
    pub former_addresses: Vec<(Nanos, Address)>,
    pub loss: Loss,
    pub ports: Vec<PortSnapshot>,
    pub hazards: Vec<Hazard>,
    pub cores: Vec<CoreSnapshot>,
    /// The verdicts of all cores together.
    pub verdicts: Verdicts,
    pub strangers: Strangers,
    /// The newest comes first.
    pub refusals: Vec<Refused>,
    pub jobs: Vec<JobSnapshot>,
}

impl Snapshot {
    /// The address that a worker at `ip` most likely sends to.
    pub fn address_for(&self, ip: IpAddr) -> IpAddr {
        address_for(&self.ips, ip)
    }
}

#[derive(Clone, Debug)]
pub struct PortSnapshot {
    pub info: PortInfo,
    pub is_host_port: bool,
    pub status: DeviceStatus,
    /// Why the port cannot send, if it cannot.
    pub fault: Option<String>,
    /// The counters of all cores and the device together.
    pub counters: PortCounters,
}

#[derive(Clone, Debug, Default)]
pub struct CoreSnapshot {
    pub cpu: usize,
    pub counters: CoreCounters,
    pub verdicts: Verdicts,
}

#[derive(Clone, Debug)]
pub struct JobSnapshot {
    pub name: JobName,
    /// The Barrier and Broadcast requests that wait, in a job without a name.
    pub setup: Option<SetupWait>,
    pub launch: Option<LaunchSnapshot>,
}

#[derive(Clone, Debug)]
pub struct LaunchSnapshot {
    /// When the launch began, which tells it from the job's others.
    pub started: Nanos,
    /// When its latest rank joined.
    pub last_joined: Nanos,
    /// The ranks of the launch that it replaced.
    pub replaced: Vec<(u8, IpAddr)>,
    pub spec: JobSpec,
    /// An entry for each rank, which is `None` until the rank has joined. It lists no ports or
    /// queue pairs.
    pub members: Vec<Option<Member>>,
    /// Its ranks are by rank too. Where several share a sender, the lowest has the counts.
    pub reading: JobReading,
    /// The rank behind each number that packets give as theirs.
    pub senders: Vec<usize>,
    /// The part of each large call that goes to this daemon.
    pub share: f32,
    /// Whether the job runs on its other shares only.
    pub is_left_out: bool,
    /// Nobody waits for what the slots got before this time.
    pub epoch_began: Nanos,
    /// The ranks of a named job that has yet to form which are still probing their paths.
    pub probing: Option<Vec<u16>>,
    /// The ranks that have left a named job, and why. While it forms, this has the latest only.
    pub departures: Vec<(u16, String)>,
    /// What each rank of a named job has last said of a call without answers.
    pub silences: Vec<Option<Silence>>,
    /// Whether its ranks also wait for others on their hosts, and for shares elsewhere.
    pub embeds: bool,
}

impl LaunchSnapshot {
    /// Why the rank has left, if it has.
    pub fn departure(&self, rank: usize) -> Option<&str> {
        let found = self.departures.iter().find(|(left, _)| usize::from(*left) == rank);
        found.map(|(_, why)| why.as_str())
    }

    fn of_named(job: &NamedJob, mut reading: JobReading) -> Self {
        let mut senders: Vec<_> = (0..reading.ranks.len()).collect();
        for (rank, member) in job.members.iter().enumerate().rev().filter(|_| job.has_formed()) {
            member.iter().for_each(|member| senders[usize::from(member.sender)] = rank);
        }
        let by_sender =
            std::mem::replace(&mut reading.ranks, vec![Default::default(); job.members.len()]);
        senders.iter().zip(by_sender).for_each(|(&rank, counts)| reading.ranks[rank] = counts);
        let member = |member: &swml_membership::Member| Member {
            via: Via::Join,
            origin: Some(member.peer.ip()),
            spec: MemberSpec::udp(member.spec.ip),
            mac: member.mac,
            is_stock: false,
        };
        let probing = job.present().filter(|(_, member)| member.offer.is_none());
        let members = (0..).zip(&job.members);
        let left = members.filter_map(|(rank, it)| Some((rank, it.as_ref()?.departure.clone()?)));
        let is_left_out = job.runs_elsewhere();
        Self {
            started: job.started,
            last_joined: job.last_offer,
            replaced: Vec::new(),
            silences: job.members.iter().map(|it| it.as_ref()?.silence.clone()).collect(),
            embeds: job.embeds,
            spec: job.spec.clone(),
            members: job.members.iter().map(|it| it.as_ref().map(member)).collect(),
            reading,
            senders,
            share: if is_left_out { 0.0 } else { job.fraction },
            is_left_out,
            epoch_began: job.epoch_began,
            probing: (!job.has_formed()).then(|| probing.map(|(rank, _)| rank).collect()),
            departures: left.chain(job.lost.clone()).collect(),
        }
    }
}

impl Snapshot {
    /// Returns each job's current launch, if it has one.
    pub fn launches(&self) -> impl Iterator<Item = (&JobName, &LaunchSnapshot)> {
        self.jobs.iter().filter_map(|job| Some((&job.name, job.launch.as_ref()?)))
    }
}

/// What is collected from one core after the other.
struct FromCores {
    ports: Vec<PortCounters>,
    cores: Vec<CoreSnapshot>,
    strangers: Strangers,
}

impl Switch {
    pub fn snapshot(&self) -> Snapshot {
        let shared = &self.0;
        let mut state = self.state();
        let read = FromCores {
            ports: vec![PortCounters::default(); shared.port_names.len()],
            cores: Vec::with_capacity(shared.cpus.len()),
            strangers: Strangers::default(),
        };
        let mut read = shared.dataplane.run_on_each(read, |read, core| {
            read.ports.iter_mut().zip(core.port_counters()).for_each(|(sum, part)| *sum += part);
            let verdicts = core.pipeline.verdicts.clone();
            read.cores.push(CoreSnapshot { cpu: 0, counters: core.counters, verdicts });
            read.strangers.merge(&core.pipeline.strangers);
        });
        let mut verdicts = Verdicts::default();
        for (core, &cpu) in read.cores.iter_mut().zip(&shared.cpus) {
            core.cpu = cpu;
            verdicts += &core.verdicts;
        }

        let ports = (0..).zip(&mut state.ports).zip(read.ports);
        let ports = ports.map(|((id, port), counters)| {
            let status = port.status();
            PortSnapshot {
                info: port.info.clone(),
                is_host_port: shared.host_port == Some(id),
                status,
                fault: port.fault.clone(),
                counters: counters.complete(&status),
            }
        });
        let ports = ports.collect();

        let (jobs, mut readings) = (&state.jobs, BTreeMap::new());
        let mut read_job = |id, started, spec| {
            let reading = shared.dataplane.read_job(id, spec, state.readings.get(&(id, started)));
            readings.entry((id, started)).or_insert(reading).clone()
        };
        let unnamed = (0..).zip(&shared.synchronizers).map(|(id, synchronizer)| {
            let launch = jobs.registry.launch(id).map(|launch| LaunchSnapshot {
                started: launch.started,
                spec: launch.spec.clone(),
                last_joined: launch.last_joined,
                replaced: launch.replaced.clone(),
                members: launch.members.iter().map(|it| it.as_ref().map(Member::outline)).collect(),
                reading: read_job(id, launch.started, &launch.spec),
                silences: vec![None; launch.members.len()],
                embeds: false,
                senders: (0..launch.members.len()).collect(),
                share: 1.0,
                is_left_out: false,
                epoch_began: 0,
                probing: None,
                departures: Vec::new(),
            });
            JobSnapshot { name: jobs.registry.name(id), setup: synchronizer.waiting(), launch }
        });
        let mut all: Vec<_> = unnamed.collect();
        let named = jobs.named.iter().map(|job| {
            let reading = read_job(job.id, job.started, &job.spec);
            let launch = Some(LaunchSnapshot::of_named(job, reading));
            JobSnapshot { name: job.into(), setup: None, launch }
        });
        all.extend(named);
        state.readings = readings;
        Snapshot {
            jobs: all,
            time: shared.dataplane.clock().now(),
            address: state.plan.address,
            ips: state.plan.ips.clone(),
            hazards: state.plan.hazards.clone(),
            loss: state.loss,
            ports,
            cores: read.cores,
            verdicts,
            strangers: read.strangers,
            refusals: state.jobs.refusals.recent.iter().cloned().collect(),
            former_addresses: state.former_addresses.iter().copied().collect(),
        }
    }

    /// Returns both sets of each slot that a job has used, in order.
    pub fn slots(&self, job: JobId) -> Vec<SetReading> {
        let mut sets = Vec::new();
        self.0.dataplane.read_sets(job, |more| sets.extend_from_slice(more));
        sets.sort_by_key(|set| (set.slot, set.set));
        sets
    }

    /// Returns the index, the worker's end and the counters of each queue pair that a rank has.
    pub fn queue_pairs(
        &self,
        job: JobId,
        rank: u8,
    ) -> Vec<(u16, QueuePairSpec, QueuePairCounters)> {
        let (jobs, index) = (&self.state().jobs, usize::from(rank));
        let spec = match jobs.named.iter().find(|named| named.id == job) {
            Some(named) => named.members.get(index).and_then(|it| Some(&it.as_ref()?.spec)),
            None => (jobs.registry.launches().find(|&(id, _)| id == job))
                .and_then(|(_, launch)| Some(&launch.members.get(index)?.as_ref()?.spec)),
        };
        let peers = spec.map_or(&[][..], |spec| &spec.queue_pairs);
        let pairs = (0..).zip(peers).zip(self.0.dataplane.read_queue_pairs(job, rank, peers.len()));
        pairs.filter_map(|((queue, &peer), counters)| Some((queue, peer?, counters))).collect()
    }

    pub fn forwarding(&self) -> Vec<MacEntry> {
        self.0.mac_table.entries()
    }
}
