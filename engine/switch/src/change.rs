//! Changes to a running pipeline. The controller allocates before and frees after; the core swaps.

use std::{io, mem::swap, sync::Arc};

use swml_wire::{MacAddr, roce::SwitchQpn};

use crate::{
    Address, Directory, JobId, JobSpec, MemberSpec, Pipeline, PortId, QueuePairSpec, Settings,
    Steering, job::Job, member::Member, queue_pair::QueuePair,
};

#[derive(Clone, Debug)]
pub enum Change {
    Address(Address),
    /// The new MAC of a port's own interface.
    PortMac(PortId, MacAddr),
    Directory(Arc<Directory>),
    /// Replaces a job with one that has clean slots and no members, or removes it.
    Job(JobId, Option<JobSpec>),
    Member(JobId, u8, Option<MemberSpec>),
    QueuePair(JobId, SwitchQpn, Option<QueuePairSpec>),
}

/// A [`Change`] made ready for one core. Once applied, it holds what it replaced.
pub struct Prepared(Parts);

enum Parts {
    Address(Address),
    PortMac(PortId, MacAddr),
    Directory(Arc<Directory>),
    Job(JobId, Box<Option<Job>>),
    Member(JobId, u8, Box<Option<Member>>),
    QueuePair(JobId, SwitchQpn, Option<QueuePairSpec>),
}

impl Change {
    /// Fails if there is no address space for a job's slots.
    pub fn prepare(&self, steering: Steering) -> io::Result<Prepared> {
        Ok(Prepared(match self {
            Self::Address(address) => Parts::Address(*address),
            Self::PortMac(port, mac) => Parts::PortMac(*port, *mac),
            Self::Directory(directory) => Parts::Directory(directory.clone()),
            Self::Job(id, spec) => {
                Parts::Job(*id, Box::new(spec.as_ref().map(Job::new).transpose()?))
            }
            Self::Member(id, rank, spec) => {
                let member = spec.as_ref().map(|spec| Member::new(spec, steering));
                Parts::Member(*id, *rank, Box::new(member))
            }
            Self::QueuePair(id, qpn, peer) => Parts::QueuePair(*id, *qpn, *peer),
        }))
    }

    /// Makes job 0 the only one, with `members` in rank order. It serves where there is no controller.
    pub fn whole_job(spec: &JobSpec, members: &[MemberSpec]) -> Vec<Self> {
        let ranks = || (0..spec.workers).zip(members);
        let directory = Directory::new(ranks().map(|(rank, member)| (0, rank, member)));
        let mut changes = vec![Self::Job(0, Some(spec.clone())), Self::Directory(directory.into())];
        changes.extend(ranks().map(|(rank, member)| Self::Member(0, rank, Some(member.clone()))));
        changes
    }
}

impl Pipeline {
    /// A pipeline that runs [`Change::whole_job`].
    pub fn with_job(
        settings: Settings,
        spec: &JobSpec,
        members: &[MemberSpec],
    ) -> io::Result<Self> {
        let mut pipeline = Self::new(settings);
        for change in Change::whole_job(spec, members) {
            pipeline.apply(&mut change.prepare(pipeline.settings.steering)?);
        }
        Ok(pipeline)
    }

    pub fn apply(&mut self, change: &mut Prepared) {
        self.flows.forget_all();
        match &mut change.0 {
            Parts::Address(address) => self.readdress(*address),
            Parts::PortMac(port, mac) => self.settings.port_macs[usize::from(*port)] = *mac,
            Parts::Directory(directory) => swap(&mut self.directory, directory),
            Parts::Job(id, job) => swap(&mut self.jobs[usize::from(*id)], job),
            Parts::Member(id, rank, member) => {
                if let Some(job) = &mut self.jobs[usize::from(*id)] {
                    swap(&mut job.members[usize::from(*rank)], member);
                }
            }
            Parts::QueuePair(id, qpn, peer) => {
                if let Some(index) = self.settings.steering.own_index(qpn.queue)
                    && let Some(job) = &mut self.jobs[usize::from(*id)]
                    && let Some(member) = job.member(qpn.rank)
                {
                    let queue_pair = &mut member.queue_pairs[index];
                    let counters = queue_pair.counters;
                    *queue_pair = QueuePair::new(*peer);
                    queue_pair.counters = counters;
                }
            }
        }
    }

    fn readdress(&mut self, address: Address) {
        self.settings.address = address;
        for job in self.jobs.iter_mut().flatten() {
            for member in job.members.iter_mut().flatten() {
                if let Some(path) = member.path {
                    let [called, _] = path.template.addresses();
                    let called = if self.settings.has_sockets { called } else { address.ip };
                    member.reroute(path.hop, called, &self.settings, job.spec.transport);
                }
            }
        }
    }
}
