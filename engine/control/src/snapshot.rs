//! Everything that can be read from a running switch.
//!
//! The controller allocates the room, and each core in turn adds its part between two bursts.

use std::net::Ipv4Addr;

use swml_cores::{CoreCounters, Loss, PortCounters};
use swml_io::{DeviceStatus, Hazard, PortInfo};
use swml_switch::{
    Address, JobId, JobReading, JobSpec, MacEntry, Nanos, SetReading, Verdict, Verdicts,
};
use swml_wire::MAX_SLOTS;

use crate::{CommandError, Member, SetupWait, Switch};

#[derive(Clone, Debug)]
pub struct Snapshot {
    /// No other time in the snapshot is later.
    pub time: Nanos,
    pub address: Address,
    pub loss: Loss,
    pub ports: Vec<PortSnapshot>,
    pub hazards: Vec<Hazard>,
    pub cores: Vec<CoreSnapshot>,
    /// The verdicts of all cores together.
    pub verdicts: Verdicts,
    /// The latest drop of a frame for the switch that was not from any rank, and its source.
    pub last_unattributed_drop: Option<(Nanos, Ipv4Addr, Verdict)>,
    pub jobs: Vec<JobSnapshot>,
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
    pub id: JobId,
    /// The controller port, which names the job.
    pub port: u16,
    pub setup: Option<SetupWait>,
    pub launch: Option<LaunchSnapshot>,
}

#[derive(Clone, Debug)]
pub struct LaunchSnapshot {
    /// The session id, or the CM's job id.
    pub id: u64,
    /// When the launch began, which tells it from the job's others.
    pub started: Nanos,
    pub spec: JobSpec,
    /// An entry for each rank, which is `None` until the rank has joined.
    pub members: Vec<Option<Member>>,
    pub reading: JobReading,
}

impl Snapshot {
    /// Returns each job's current launch, if it has one, with the job's controller port.
    pub fn launches(&self) -> impl Iterator<Item = (u16, &LaunchSnapshot)> {
        self.jobs.iter().filter_map(|job| Some((job.port, job.launch.as_ref()?)))
    }
}

/// What is collected from one core after the other.
struct FromCores {
    ports: Vec<PortCounters>,
    cores: Vec<CoreSnapshot>,
    last_unattributed_drop: Option<(Nanos, Ipv4Addr, Verdict)>,
}

impl Switch {
    /// Copying the counters of queue pairs holds the cores up for longer, so it is optional.
    pub fn snapshot(&self, with_queue_pairs: bool) -> Snapshot {
        let shared = &self.0;
        let mut state = self.state();
        let read = FromCores {
            ports: vec![PortCounters::default(); shared.port_names.len()],
            cores: Vec::with_capacity(shared.cpus.len()),
            last_unattributed_drop: None,
        };
        let mut read = shared.dataplane.run_on_each(read, |read, core| {
            read.ports.iter_mut().zip(core.port_counters()).for_each(|(sum, part)| *sum += part);
            let verdicts = core.pipeline.verdicts.clone();
            read.cores.push(CoreSnapshot { cpu: 0, counters: core.counters, verdicts });
            read.last_unattributed_drop =
                read.last_unattributed_drop.max(core.pipeline.last_unattributed_drop);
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

        let jobs = (0..).zip(&state.jobs.registry.0).zip(&shared.rendezvous);
        let jobs = jobs.map(|((id, job), rendezvous)| {
            let launch = job.launch.as_ref().zip(state.jobs.read(id, with_queue_pairs));
            let launch = launch.map(|(launch, reading)| LaunchSnapshot {
                id: launch.id,
                started: launch.started,
                spec: launch.spec.clone(),
                members: launch.members.clone(),
                reading,
            });
            JobSnapshot { id, port: job.port, setup: rendezvous.waiting(), launch }
        });
        Snapshot {
            jobs: jobs.collect(),
            time: shared.dataplane.clock().now(),
            address: state.plan.address,
            hazards: state.plan.hazards.clone(),
            loss: state.loss,
            ports,
            cores: read.cores,
            verdicts,
            last_unattributed_drop: read.last_unattributed_drop,
        }
    }

    /// Returns both sets of each slot that a job has used, in order.
    pub fn slots(&self, job: u16) -> Result<Vec<SetReading>, CommandError> {
        let request = (self.job_id(job)?, Vec::with_capacity(2 * MAX_SLOTS));
        let (_, mut sets) = self.0.dataplane.run_on_each(request, |(id, sets), core| {
            core.pipeline.read_sets(*id, sets);
        });
        sets.sort_by_key(|set| (set.slot, set.set));
        Ok(sets)
    }

    pub fn forwarding(&self) -> Vec<MacEntry> {
        self.0.mac_table.entries()
    }
}
