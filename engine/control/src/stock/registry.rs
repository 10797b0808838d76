//! Who is in which job. It decides, and [`Jobs`](crate::jobs::Jobs) carries the decisions out.

use std::{collections::HashSet, net::IpAddr};

use swml_limits::{Refusal, refusal, require};
use swml_switch::{Directory, JobId, JobSpec, Nanos};
use swml_wire::Transport;

use crate::{
    JobName,
    jobs::member::{Member, Via},
    stock::join_request::JoinRequest,
};

/// One start of a job's ranks. A job has one launch at a time.
pub(crate) struct Launch {
    pub id: u64,
    pub spec: JobSpec,
    pub members: Vec<Option<Member>>,
    pub started: Nanos,
    pub last_joined: Nanos,
    /// Ranks and queues that carried data and then left. Their slots hold sums that a newcomer
    /// would take for its own.
    pub used_queues: HashSet<(u8, u16)>,
    /// The ranks of the launch that this one replaced, whose workers may still be sending.
    pub replaced: Vec<(u8, IpAddr)>,
}

impl Launch {
    pub fn new(request: &JoinRequest, now: Nanos) -> Self {
        Self {
            id: request.launch_id,
            spec: request.job.clone(),
            members: vec![None; request.job.workers.into()],
            started: now,
            last_joined: now,
            used_queues: HashSet::new(),
            replaced: Vec::new(),
        }
    }

    pub fn joined(&self) -> impl Iterator<Item = (u8, &Member)> {
        (0..self.spec.workers)
            .zip(&self.members)
            .filter_map(|(rank, member)| Some((rank, member.as_ref()?)))
    }

    fn rank_at_address_of(&self, newcomer: &Member) -> Option<u8> {
        self.joined().find(|(_, member)| member.shares_address(newcomer)).map(|(rank, _)| rank)
    }

    fn check_agreement(&self, theirs: &JobSpec) -> Result<(), Refusal> {
        let ours = &self.spec;
        require!(
            theirs.workers == ours.workers,
            Invalid,
            "num_workers is {}, and the job has {} workers: give every rank the same count",
            theirs.workers,
            ours.workers
        );
        if let (Some(theirs), Some(ours)) = (theirs.size(), ours.size()) {
            require!(
                theirs == ours,
                Invalid,
                "the packet size is {theirs}, and the job's is {ours}: give every rank the same size"
            );
        }
        let describe =
            |&JobSpec { transport, queues, packets_per_message, .. }: &JobSpec| match transport {
                Transport::Udp => "UDP".into(),
                Transport::Roce => {
                    format!(
                        "RoCE, {queues} queue pairs, message size {packets_per_message} packets"
                    )
                }
            };
        require!(
            describe(theirs) == describe(ours),
            Invalid,
            "this rank uses {}, and the job {}: make all alike",
            describe(theirs),
            describe(ours)
        );
        Ok(())
    }

    fn place(&self, request: &JoinRequest) -> Result<Place, Refusal> {
        let JoinRequest { rank, member, .. } = request;
        self.check_agreement(&request.job)?;
        let Some(known) = &self.members[usize::from(*rank)] else {
            if let (Transport::Udp, Some(other)) =
                (self.spec.transport, self.rank_at_address_of(member))
            {
                return Err(refusal!(
                    Taken,
                    "rank {other} already sends from {}: give each rank an IP address of its own, \
                     or have all that share one register distinct source ports",
                    member.spec.ip
                ));
            }
            return Ok(Place::Member);
        };
        if member.via == Via::Grpc && *known == (Member { origin: known.origin, ..member.clone() })
        {
            return Ok(Place::Repeated);
        }
        require!(
            member.via == Via::ConnectionManager
                && (known.via, known.spec.ip) == (member.via, member.spec.ip),
            Taken,
            "rank {rank} is already registered from {}: give each worker its own rank, and \
             restart all ranks together",
            known.spec.ip
        );
        require!(
            known.spec.rkey == member.spec.rkey,
            Invalid,
            "give all queue pairs of rank {rank} the same rkey"
        );
        let queue = member.spec.queue_pairs.iter().position(Option::is_some).unwrap_or_default();
        require!(
            known.spec.queue_pairs[queue].is_none(),
            Taken,
            "queue {queue} of rank {rank} is already connected: use a new job id for a new launch"
        );
        require!(
            !self.used_queues.contains(&(*rank, queue as u16)),
            Taken,
            "queue {queue} of rank {rank} has carried data in this job: use a new job id for a new launch"
        );
        Ok(Place::Queue(queue as u16))
    }
}

/// How a request fits into its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// It is the first member of a launch that replaces the job's.
    NewLaunch,
    /// It is one more member of the launch.
    Member,
    /// It adds a queue pair to a member.
    Queue(u16),
    /// It is a member already, and has repeated its request.
    Repeated,
}

pub(crate) struct Job {
    /// Its controller's port.
    pub port: u16,
    pub launch: Option<Launch>,
}

/// The jobs without a name, by [`JobId`].
pub(crate) struct Registry(pub Vec<Job>);

impl Registry {
    pub fn find(&self, port: u16) -> Option<JobId> {
        self.0.iter().position(|job| job.port == port).map(|id| id as JobId)
    }

    pub fn name(&self, id: JobId) -> JobName {
        JobName { port: self.0[usize::from(id)].port, name: None, id }
    }

    pub fn launch(&self, id: JobId) -> Option<&Launch> {
        self.0[usize::from(id)].launch.as_ref()
    }

    pub fn launches(&self) -> impl Iterator<Item = (JobId, &Launch)> {
        (0..).zip(&self.0).filter_map(|(id, job)| Some((id, job.launch.as_ref()?)))
    }

    pub fn place(&self, id: JobId, request: &JoinRequest) -> Result<Place, Refusal> {
        match (request.member.via, self.launch(id)) {
            (Via::Grpc, _) if request.rank == 0 => Ok(Place::NewLaunch),
            (Via::Grpc, Some(launch)) => launch.place(request),
            (Via::Grpc, None) => Err(refusal!(
                Unsuitable,
                "there is no job for rank {} to join: rank 0 must register first",
                request.rank
            )),
            (Via::ConnectionManager, Some(launch)) if launch.id == request.launch_id => {
                launch.place(request)
            }
            (Via::ConnectionManager | Via::Join, _) => Ok(Place::NewLaunch),
        }
    }

    /// The other jobs that have a rank at the address of `member`.
    pub fn conflicts(&self, id: JobId, member: &Member) -> Vec<JobId> {
        let conflicts = |&(other, launch): &(JobId, &Launch)| {
            other != id && launch.rank_at_address_of(member).is_some()
        };
        self.launches().filter(conflicts).map(|(other, _)| other).collect()
    }

    pub fn directory(&self) -> Directory {
        let members = |(id, launch)| {
            Launch::joined(launch).map(move |(rank, member)| (id, rank, &member.spec))
        };
        Directory::new(self.launches().flat_map(members))
    }
}
