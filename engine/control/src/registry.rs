//! Who is in which job. It decides, and [`Jobs`](crate::jobs::Jobs) carries the decisions out.

use std::collections::HashSet;

use swml_switch::{Directory, JobId, JobSpec, MemberSpec, Nanos};
use swml_wire::{MacAddr, Transport};

use crate::{
    join_request::JoinRequest,
    refusal::{Refusal, refusal, require},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Grpc,
    ConnectionManager,
}

/// A rank's place in a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Seat {
    pub via: Via,
    pub member: MemberSpec,
    /// As registered. Replies go where its packets come from.
    pub mac: MacAddr,
    /// Packets in flight. A stock UDP worker does not say.
    pub window: Option<usize>,
}

impl Seat {
    pub fn is_connected(&self) -> bool {
        self.via == Via::Grpc || self.member.queue_pairs.iter().any(Option::is_some)
    }

    /// Whether a packet from one could be taken for the other's.
    fn shares_address(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.member.source_ports, &other.member.source_ports);
        self.member.ip == other.member.ip
            && (ours.is_empty()
                || theirs.is_empty()
                || ours.iter().any(|port| theirs.contains(port)))
    }
}

/// The workers that use a job now.
pub(crate) struct Run {
    pub id: u64,
    pub spec: JobSpec,
    pub seats: Vec<Option<Seat>>,
    pub started: Nanos,
    pub last_joined: Nanos,
    /// Ranks and queues that carried data and then left. Their slots hold sums that a newcomer
    /// would take for its own.
    pub spent: HashSet<(u8, u16)>,
}

impl Run {
    pub fn new(request: &JoinRequest, now: Nanos) -> Self {
        Self {
            id: request.run,
            spec: request.job.clone(),
            seats: vec![None; request.job.workers.into()],
            started: now,
            last_joined: now,
            spent: HashSet::new(),
        }
    }

    pub fn seated(&self) -> impl Iterator<Item = (u8, &Seat)> {
        (0..self.spec.workers)
            .zip(&self.seats)
            .filter_map(|(rank, seat)| Some((rank, seat.as_ref()?)))
    }

    fn rank_at_address_of(&self, newcomer: &Seat) -> Option<u8> {
        self.seated().find(|(_, seat)| seat.shares_address(newcomer)).map(|(rank, _)| rank)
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
        let JoinRequest { rank, seat, .. } = request;
        self.check_agreement(&request.job)?;
        let Some(seated) = &self.seats[usize::from(*rank)] else {
            if let (Transport::Udp, Some(other)) =
                (self.spec.transport, self.rank_at_address_of(seat))
            {
                return Err(refusal!(
                    Taken,
                    "rank {other} already sends from {}: give each rank an IP address of its own, \
                     or have all that share one register distinct source ports",
                    seat.member.ip
                ));
            }
            return Ok(Place::Seat);
        };
        if seat.via == Via::Grpc && seated == seat {
            return Ok(Place::Held);
        }
        require!(
            seat.via == Via::ConnectionManager
                && (seated.via, seated.member.ip) == (seat.via, seat.member.ip),
            Taken,
            "rank {rank} is already registered from {}: give each worker its own rank, and \
             restart all ranks together",
            seated.member.ip
        );
        require!(
            seated.member.rkey == seat.member.rkey,
            Invalid,
            "give all queue pairs of rank {rank} the same rkey"
        );
        let queue = seat.member.queue_pairs.iter().position(Option::is_some).unwrap_or_default();
        require!(
            seated.member.queue_pairs[queue].is_none(),
            Taken,
            "queue {queue} of rank {rank} is already connected: use a new job id for a new run"
        );
        require!(
            !self.spent.contains(&(*rank, queue as u16)),
            Taken,
            "queue {queue} of rank {rank} has carried data in this job: use a new job id for a new run"
        );
        Ok(Place::Queue(queue as u16))
    }
}

/// What a request gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The first seat of a run that replaces the job's.
    NewRun,
    Seat,
    /// One more queue pair for its seat.
    Queue(u16),
    /// The seat that it has: the call was repeated.
    Held,
}

pub(crate) struct Job {
    /// Its controller's port, which names it.
    pub port: u16,
    pub run: Option<Run>,
}

/// By [`JobId`].
pub(crate) struct Registry(pub Vec<Job>);

impl Registry {
    pub fn find(&self, port: u16) -> Option<JobId> {
        self.0.iter().position(|job| job.port == port).map(|id| id as JobId)
    }

    pub fn run(&self, id: JobId) -> Option<&Run> {
        self.0[usize::from(id)].run.as_ref()
    }

    pub fn runs(&self) -> impl Iterator<Item = (JobId, &Run)> {
        (0..).zip(&self.0).filter_map(|(id, job)| Some((id, job.run.as_ref()?)))
    }

    pub fn place(&self, id: JobId, request: &JoinRequest) -> Result<Place, Refusal> {
        match (request.seat.via, self.run(id)) {
            (Via::Grpc, _) if request.rank == 0 => Ok(Place::NewRun),
            (Via::Grpc, Some(run)) => run.place(request),
            (Via::Grpc, None) => Err(refusal!(
                Unsuitable,
                "there is no job for rank {} to join: rank 0 must register first",
                request.rank
            )),
            (Via::ConnectionManager, Some(run)) if run.id == request.run => run.place(request),
            (Via::ConnectionManager, _) => Ok(Place::NewRun),
        }
    }

    /// The other jobs that have a rank at the address of `seat`.
    pub fn rivals(&self, id: JobId, seat: &Seat) -> Vec<JobId> {
        let is_rival =
            |&(other, run): &(JobId, &Run)| other != id && run.rank_at_address_of(seat).is_some();
        self.runs().filter(is_rival).map(|(other, _)| other).collect()
    }

    pub fn directory(&self) -> Directory {
        let members =
            |(id, run)| Run::seated(run).map(move |(rank, seat)| (id, rank, &seat.member));
        Directory::new(self.runs().flat_map(members))
    }
}
