//! Holds the jobs of both kinds, and keeps the registry and the cores in step.

mod drain;
pub(crate) mod member;
pub(crate) mod name;

use std::{net::IpAddr, sync::Arc, time::Duration};

use swml_cores::Dataplane;
use swml_limits::{Refusal, refusal, require};
use swml_membership::NamedJobs;
use swml_switch::{Change, JobId};
use swml_wire::roce::SwitchQpn;

use crate::{
    JobName,
    jobs::member::Via,
    notice::{Notice, Notices},
    ports::port::SwitchPort,
    rpc::{access::Access, refusal::RefusalLog},
    stock::{
        join_request::{JoinRequest, Limits},
        registry::{Launch, Place, Registry},
    },
};

/// How long after its last frame or registration a job keeps its workers' addresses to itself, and
/// holds up a drain.
pub const ACTIVE_FOR: Duration = Duration::from_secs(10);
/// The stock UDP worker's default, assumed for a worker that does not give its window.
const STOCK_WINDOW: usize = 256;

pub(crate) struct Jobs {
    pub registry: Registry,
    pub named: NamedJobs,
    pub dataplane: Arc<Dataplane>,
    pub access: Access,
    pub limits: Limits,
    /// Frames that the smallest receive ring holds.
    pub ring_size: usize,
    pub notices: Notices,
    pub refusals: RefusalLog,
    pub is_draining: bool,
    /// Jobs whose CM connections have yet to be told that their launch is over, and why it is.
    pub to_disconnect: Vec<(u16, String)>,
}

impl Jobs {
    /// Takes the limits on registrations from the ports that workers are behind.
    pub fn fit_to(&mut self, ports: &[SwitchPort]) {
        let infos = || ports.iter().map(|port| &port.info);
        self.limits.mtu = infos().map(|info| info.mtu).min().unwrap_or_default();
        self.ring_size = infos().map(|info| info.ring_size).min().unwrap_or_default();
        self.access.ports = infos().filter_map(|info| info.kernel_index).collect();
    }

    /// Returns once every core knows the request. A refusal changes nothing.
    pub fn join(&mut self, id: JobId, request: JoinRequest) -> Result<(), Refusal> {
        let ip = request.member.spec.ip;
        if let IpAddr::V4(ip) = ip
            && self.limits.has_raw_frames
        {
            self.access.check_reachable(ip)?;
        }
        let place = self.registry.place(id, &request)?;
        if place == Place::NewLaunch {
            self.check_not_draining()?;
        }
        let conflicts = self.registry.conflicts(id, &request.member);
        for &other in &conflicts {
            require!(
                self.idle_time(other) >= ACTIVE_FOR,
                Taken,
                "{ip} is active in the job on port {0}: use another address, wait until that has \
                 been idle for {ACTIVE_FOR:?}, or `swml reset {0}`",
                self.port(other)
            );
        }
        for other in conflicts {
            self.end(other, &format!("it was idle, and job {} took address {ip}", self.port(id)));
        }

        if place == Place::NewLaunch {
            self.start_launch(id, &request)?;
        }
        let JoinRequest { rank, job, member, .. } = request;
        let now = self.dataplane.clock().now();
        let launch = self.launch_mut(id);
        launch.last_joined = now;
        if let Some(size) = job.size() {
            launch.spec.size_or(size);
        }
        let known = &mut launch.members[usize::from(rank)];
        match (place, known) {
            (Place::Repeated, _) => {}
            (Place::Queue(queue), Some(known)) => {
                let peer = member.spec.queue_pairs[usize::from(queue)];
                known.spec.queue_pairs[usize::from(queue)] = peer;
                self.apply(&[Change::QueuePair(id, SwitchQpn { rank, queue }, peer)]);
            }
            (_, known) => {
                let spec = known.insert(member).spec.clone();
                self.apply(&[Change::Member(id, rank, Some(spec)), self.directory()]);
                self.notices.post(Notice::WorkerJoined {
                    job: self.registry.name(id),
                    rank: rank.into(),
                    ip,
                });
            }
        }
        Ok(())
    }

    fn start_launch(&mut self, id: JobId, request: &JoinRequest) -> Result<(), Refusal> {
        // The new job has no members, so the old directory leads nobody into it.
        self.dataplane.apply(&[Change::Job(id, Some(request.job.clone()))]).map_err(|cause| {
            refusal!(Full, "the daemon cannot map memory for the job's slots: {cause}")
        })?;
        let (port, why) = (self.port(id), "a new launch replaced the job");
        let earlier = self.registry.launch(id).into_iter().flat_map(Launch::joined);
        let replaced = earlier.map(|(rank, member)| (rank, member.spec.ip)).collect();
        if self.unregister(id, why) {
            self.notices.post(Notice::JobReplaced { job: self.registry.name(id) });
            // The Connection Manager ends the old connections itself when it starts a launch.
            if request.member.via == Via::Grpc {
                self.to_disconnect.push((port, why.into()));
            }
        }
        let launch = Launch { replaced, ..Launch::new(request, self.dataplane.clock().now()) };
        self.registry.0[usize::from(id)].launch = Some(launch);

        // Our own UDP worker fits its window to the ring, and has no queue pairs to count here.
        let roce_window = request.job.queues * request.job.packets_per_message;
        let window = if request.member.is_stock { STOCK_WINDOW } else { roce_window };
        let (workers, ring_size) = (usize::from(request.job.workers), self.ring_size);
        if workers * window > ring_size {
            tracing::warn!(
                job = port,
                "{workers} workers with windows of {window} packets may exceed the receive ring of \
                 {ring_size}: raise --ring-size (and net.core.rmem_max for the udp back end), or \
                 use smaller windows"
            );
        }
        Ok(())
    }

    /// Removes a queue pair that came through the Connection Manager.
    pub fn leave(&mut self, id: JobId, qpn: SwitchQpn, why: &str) {
        let is_used = self.has_carried_data(id, qpn);
        let job = self.registry.name(id);
        let launch = self.launch_mut(id);
        let known = &mut launch.members[usize::from(qpn.rank)];
        let Some(member) = known else { return };
        member.spec.queue_pairs[usize::from(qpn.queue)] = None;
        if is_used {
            launch.used_queues.insert((qpn.rank, qpn.queue));
        }
        let (ip, has_left) = (member.spec.ip, !member.is_connected());
        let is_vacant = has_left && !launch.used_queues.iter().any(|&(rank, _)| rank == qpn.rank);
        if is_vacant {
            *known = None;
        }
        let is_empty = !launch.joined().any(|(_, member)| member.is_connected());

        if is_vacant {
            self.apply(&[Change::Member(id, qpn.rank, None), self.directory()]);
        } else {
            self.apply(&[Change::QueuePair(id, qpn, None)]);
        }
        if has_left {
            self.notices.post(Notice::WorkerLeft {
                job,
                rank: qpn.rank.into(),
                ip,
                why: why.into(),
                is_failure: false,
            });
        }
        if is_empty {
            self.remove(id, "its last connection closed");
        }
    }

    /// Every port's job without a name, whether or not it has a launch, and then the named ones.
    pub fn names(&self) -> impl Iterator<Item = JobName> {
        let unnamed = (0..self.registry.0.len() as JobId).map(|id| self.registry.name(id));
        unnamed.chain(self.named.iter().map(JobName::from))
    }

    /// Ends a job's launch, if it has one, and frees its slots.
    pub fn end(&mut self, id: JobId, why: &str) {
        if usize::from(id) >= self.registry.0.len() {
            self.with_named(|named, _, host| named.end(id, why, host));
        } else if self.remove(id, why) {
            self.to_disconnect.push((self.port(id), why.into()));
        }
    }

    pub fn expire(&mut self, expiry: Duration) {
        let ids = self.registry.launches().map(|(id, _)| id);
        for id in ids.filter(|&id| self.idle_time(id) >= expiry).collect::<Vec<_>>() {
            self.end(id, &format!("it was idle for {expiry:?} (see --job-expiry)"));
        }
    }

    /// Call this when the Connection Manager has closed all of its connections.
    pub fn end_those_with_connections(&mut self, why: &str) {
        let uses_cm = |launch: &Launch| {
            launch.joined().any(|(_, member)| member.via == Via::ConnectionManager)
        };
        let launches = self.registry.launches().filter(|(_, launch)| uses_cm(launch));
        for id in launches.map(|(id, _)| id).collect::<Vec<_>>() {
            self.remove(id, why);
        }
    }

    fn remove(&mut self, id: JobId, why: &str) -> bool {
        let had_launch = self.unregister(id, why);
        if had_launch {
            self.apply(&[Change::Job(id, None), self.directory()]);
            self.notices.post(Notice::JobEnded { job: self.registry.name(id), why: why.into() });
        }
        had_launch
    }

    /// Takes the launch out of the registry, and returns whether there was one.
    fn unregister(&mut self, id: JobId, why: &str) -> bool {
        let Some(launch) = self.registry.0[usize::from(id)].launch.take() else { return false };
        for (rank, member) in launch.joined().filter(|(_, member)| member.is_connected()) {
            self.notices.post(Notice::WorkerLeft {
                job: self.registry.name(id),
                rank: rank.into(),
                ip: member.spec.ip,
                is_failure: false,
                why: why.into(),
            });
        }
        true
    }

    pub fn has_carried_data(&self, id: JobId, qpn: SwitchQpn) -> bool {
        let (.., packets) = self.dataplane.run_on_each((id, qpn, 0), |(id, qpn, packets), core| {
            *packets += core.pipeline.read_queue_pair(*id, *qpn).map_or(0, |pair| pair.packets);
        });
        packets > 0
    }

    pub fn idle_time(&self, id: JobId) -> Duration {
        let last_active = self.registry.launch(id).and_then(|launch| {
            self.dataplane.read_ranks(id, &launch.spec).last_heard().max(Some(launch.last_joined))
        });
        Duration::from_nanos(self.dataplane.clock().now() - last_active.unwrap_or(0))
    }

    fn port(&self, id: JobId) -> u16 {
        self.registry.0[usize::from(id)].port
    }

    fn launch_mut(&mut self, id: JobId) -> &mut Launch {
        self.registry.0[usize::from(id)].launch.as_mut().expect("a job with members has a launch")
    }

    fn directory(&self) -> Change {
        Change::Directory(self.registry.directory().into())
    }

    pub fn apply(&self, changes: &[Change]) {
        self.dataplane.apply(changes).expect("only a new job's memory can fail");
    }
}
