//! A daemon or a meeting point: real pipelines, and the real table of named jobs behind its streams.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddr},
};

use swml_limits::MAX_NAMED_JOBS;
use swml_membership::{NamedJobs, SETTLE_TIME, Ticket};
use swml_proto::{Claim, DescribeResponse, JobNews, Report, join_step::Step};
use swml_switch::{JobId, Nanos};
use swml_wire::native;
use swml_worker_core::{
    Error,
    membership::{
        Event::{Closed, News},
        Stream,
    },
};
use tokio::sync::mpsc::Receiver;

use super::{
    cores::Cores,
    network::{Event, Network},
    scenario::Scenario,
};
use crate::rank::SWITCH_IP;

const CONTROLLER_PORT: u16 = 50099;
pub const MTU: usize = 9000;

pub fn ip_of(switch: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(SWITCH_IP.to_bits() - switch as u32)
}

pub fn at(ip: Ipv4Addr) -> usize {
    (SWITCH_IP.to_bits() - ip.to_bits()) as usize
}

pub fn address_of(switch: usize) -> SocketAddr {
    (ip_of(switch), CONTROLLER_PORT).into()
}

/// Where a process's `Join` stream comes from.
pub fn peer_of(process: usize) -> SocketAddr {
    SocketAddr::from(([198, 18, 2, 1], 40000 + process as u16))
}

pub struct Switch {
    index: usize,
    pub cores: Cores,
    pub jobs: NamedJobs,
    description: DescribeResponse,
    is_up: bool,
    /// The processes that have a connection, which a description opens.
    connected: BTreeSet<usize>,
    streams: BTreeMap<Stream, (Ticket, Receiver<JobNews>)>,
    first_job: Option<JobId>,
}

impl Switch {
    /// It is down until it is started.
    pub fn new(index: usize, scenario: &Scenario) -> Self {
        let description = DescribeResponse {
            ipv4: ip_of(index).into(),
            cores: scenario.cores as u32,
            stripe: scenario.stripe as u32,
            mtu: MTU as u32,
            native_version: native::VERSION,
            is_meeting_point: scenario.daemons == 0,
            ..DescribeResponse::default()
        };
        Self::down(index, description)
    }

    fn down(index: usize, description: DescribeResponse) -> Self {
        let cores = Cores::new(index, description.cores as usize, description.stripe as usize);
        let (jobs, streams) = (NamedJobs::new(|| 0), BTreeMap::new());
        Self {
            index,
            cores,
            jobs,
            description,
            is_up: false,
            connected: BTreeSet::new(),
            streams,
            first_job: None,
        }
    }

    pub fn start(&mut self, network: &mut Network) {
        let mut rng = network.rng.fork();
        // Jobs order their daemons by this, and tests find them by their indices.
        self.description.instance = (self.index as u64 + 1) << 32 | u64::from(rng.u32(..));
        (self.jobs, self.is_up) = (NamedJobs::new(move || rng.u64(..)), true);
    }

    /// Forgets every job, and breaks every stream. Each rank notices that within `unnoticed`.
    pub fn stop(&mut self, unnoticed: Nanos, network: &mut Network) {
        for &stream in self.streams.keys() {
            let delay = network.rng.u64(..=unnoticed);
            network.tell(stream, Closed(stream, None), delay);
        }
        *self = Self { first_job: self.first_job, ..Self::down(self.index, self.description) };
    }

    pub fn describe(
        &mut self,
        process: usize,
        is_reached: bool,
    ) -> Result<Option<DescribeResponse>, Error> {
        if !(self.is_up && is_reached) {
            return Err(self.unreachable());
        }
        self.connected.insert(process);
        Ok(Some(self.description))
    }

    fn unreachable(&self) -> Error {
        Error::Unreachable { address: address_of(self.index), reason: "connection refused".into() }
    }

    /// Does what the controller does with a step of a stream, or with its end.
    pub fn take_step(&mut self, stream: Stream, step: Option<Step>, network: &mut Network) {
        let unreachable =
            (!self.connected.contains(&network.streams[stream].0)).then(|| self.unreachable());
        let Self { jobs, cores, streams, first_job, .. } = self;
        let (now, peer) = (network.now, peer_of(network.streams[stream].0));
        match (step, streams.get(&stream).map(|&(ticket, _)| ticket)) {
            (Some(Step::Claim(_)), _) if unreachable.is_some() => {
                network.tell(stream, Closed(stream, unreachable), 0);
            }
            (Some(Step::Claim(claim)), _) => {
                match jobs.claim(CONTROLLER_PORT, &claim, peer, now, cores) {
                    Ok((ticket, channel)) => {
                        first_job.get_or_insert(ticket.job);
                        streams.insert(stream, (ticket, channel));
                    }
                    Err(refusal) => {
                        network.tell(stream, Closed(stream, Some(Error::Refused(refusal.text))), 0);
                    }
                }
            }
            (Some(Step::Inquiry(_)), Some(ticket)) => jobs.report(ticket, Report::default()),
            (Some(step), Some(ticket)) => {
                if matches!(step, Step::Offer(_)) {
                    let settled = now + SETTLE_TIME.as_nanos() as Nanos;
                    network.schedule(settled, Event::Tick(self.index));
                }
                jobs.step(ticket, step, MTU, now, cores);
            }
            (None, Some(ticket)) => jobs.leave(ticket, None, cores),
            _ => {}
        }
        self.forward_news(network);
    }

    pub fn tick(&mut self, network: &mut Network) {
        self.jobs.tick(network.now, &mut self.cores);
        self.forward_news(network);
    }

    fn forward_news(&mut self, network: &mut Network) {
        self.streams.retain(|&stream, (_, channel)| {
            while let Ok(JobNews { news: Some(news) }) = channel.try_recv() {
                network.tell(stream, News(stream, news), 0);
            }
            if channel.is_closed() {
                network.tell(stream, Closed(stream, None), 0);
            }
            !channel.is_closed()
        });
    }

    /// Lets other jobs come and go, until the next job will take the index of the first. Only the
    /// random part of the key then tells their packets apart.
    pub fn recycle_index(&mut self) {
        let Some(first) = self.first_job else { return };
        let claim = Claim {
            name: "passing".into(),
            num_workers: 1,
            native_version: native::VERSION,
            ..Claim::default()
        };
        for _ in 0..MAX_NAMED_JOBS {
            let call = self.jobs.claim(CONTROLLER_PORT, &claim, peer_of(0), 0, &mut self.cores);
            let (ticket, _) = call.unwrap();
            self.jobs.leave(ticket, Some(""), &mut self.cores);
            if usize::from(ticket.job + 1) % MAX_NAMED_JOBS == usize::from(first) % MAX_NAMED_JOBS {
                break;
            }
        }
    }
}
