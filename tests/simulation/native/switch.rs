//! A daemon or a meeting point: real pipelines, and the real table of named jobs behind its streams.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddr},
};

use swml_limits::{MAX_NAMED_JOBS, Refusal, RefusalKind};
use swml_membership::{Loss, NamedJobs, SETTLE_TIME, TICK_EVERY, Ticket};
use swml_proto::{Claim, DescribeResponse, JobNews, Report, join_step::Step};
use swml_switch::{JobId, Nanos};
use swml_wire::native;
use swml_worker_core::{
    Error,
    membership::{
        Event::{Closed, News},
        Miss, MissKind, Stream,
    },
};
use tokio::sync::mpsc::Receiver;

use super::{
    cores::Cores,
    network::{Event, Network},
    scenario::{SECOND, Scenario},
};
use crate::rank::SWITCH_IP;

const CONTROLLER_PORT: u16 = 50099;
/// A daemon that drains stops after this time, if its jobs have not left by then.
const DRAIN_TIME: Nanos = 3 * SECOND;
pub const MTU: usize = 9000;

pub fn ip_of(switch: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(SWITCH_IP.to_bits() - switch as u32)
}

pub fn at(ip: Ipv4Addr) -> usize {
    (SWITCH_IP.to_bits() - ip.to_bits()) as usize
}

pub fn address_of(switch: usize) -> SocketAddr {
    (ip_of(switch), CONTROLLER_PORT + switch as u16).into()
}

/// A meeting point is on all addresses of its host, so only the port tells.
pub fn controller_at(address: SocketAddr) -> usize {
    (address.port() - CONTROLLER_PORT).into()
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
    pub is_up: bool,
    drains_until: Option<Nanos>,
    next_tick: Nanos,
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
            is_meeting_point: index >= scenario.daemons,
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
            drains_until: None,
            next_tick: 0,
            connected: BTreeSet::new(),
            streams,
            first_job: None,
        }
    }

    pub fn start(&mut self, network: &mut Network) {
        // Jobs order their daemons by their instances, and tests find them by their indices.
        self.start_as((self.index as u64 + 1) << 32 | u64::from(network.rng.u32(..)), network);
    }

    pub fn start_as(&mut self, instance: u64, network: &mut Network) {
        let mut rng = network.rng.fork();
        if !std::mem::replace(&mut self.is_up, true) {
            (self.jobs, self.description.instance) =
                (NamedJobs::new(move || rng.u64(..)), instance);
        }
    }

    pub fn instance(&self) -> Option<u64> {
        self.is_up.then_some(self.description.instance)
    }

    pub fn streams(&self) -> impl Iterator<Item = Stream> {
        self.streams.keys().copied()
    }

    pub fn drain(&mut self, network: &mut Network) {
        self.drains_until.get_or_insert(network.now + DRAIN_TIME);
        self.jobs.drain("it is draining", &mut self.cores);
        self.forward_news(network);
    }

    pub fn has_drained(&self, now: Nanos) -> bool {
        self.drains_until.is_some_and(|end| now >= end || self.jobs.iter().next().is_none())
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
    ) -> Result<Option<DescribeResponse>, Miss> {
        if !(self.is_up && is_reached) {
            return Err(self.unreachable());
        }
        self.connected.insert(process);
        Ok(Some(self.description))
    }

    fn unreachable(&self) -> Miss {
        let (address, reason) = (address_of(self.index), "connection refused".into());
        Miss { kind: MissKind::Stopped, error: Error::Unreachable { address, reason } }
    }

    /// Does what the controller does with a step of a stream.
    pub fn take_step(&mut self, stream: Stream, step: Step, network: &mut Network) {
        let process = network.streams[stream].process;
        let unreachable = (!self.connected.contains(&process)).then(|| self.unreachable());
        let Self { jobs, cores, streams, first_job, .. } = self;
        let (now, peer) = (network.now, peer_of(process));
        let refusal = |Refusal { kind, text }| {
            let kind = if kind == RefusalKind::Full { MissKind::Busy } else { MissKind::Refusing };
            Closed(stream, Some(Miss { kind, error: Error::Refused(text) }))
        };
        match (step, streams.get(&stream).map(|&(ticket, _)| ticket)) {
            (Step::Claim(_), _) if unreachable.is_some() => {
                network.tell(stream, Closed(stream, unreachable), 0);
            }
            (Step::Claim(claim), _) => {
                match jobs.claim(CONTROLLER_PORT, &claim, peer, now, cores) {
                    Ok((ticket, channel)) => {
                        first_job.get_or_insert(ticket.job);
                        streams.insert(stream, (ticket, channel));
                    }
                    Err(why) => network.tell(stream, refusal(why), 0),
                }
            }
            (Step::Inquiry(_), Some(ticket)) => jobs.report(ticket, Report::default()),
            (step, Some(ticket)) => {
                if matches!(step, Step::Offer(_)) {
                    let settled = now + SETTLE_TIME.as_nanos() as Nanos;
                    network.schedule(settled, Event::Tick(self.index));
                }
                jobs.step(ticket, step, MTU, now, cores);
            }
            _ => {}
        }
        self.forward_news(network);
    }

    pub fn lose(&mut self, stream: Stream, loss: Loss, network: &mut Network) {
        if let Some((ticket, _)) = self.streams.remove(&stream) {
            self.jobs.lose(ticket, loss, network.now, &mut self.cores);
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
        if (self.jobs.needs_ticks() || self.drains_until.is_some()) && self.next_tick <= network.now
        {
            self.next_tick = network.now + TICK_EVERY.as_nanos() as Nanos;
            network.schedule(self.next_tick, Event::Tick(self.index));
        }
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
            self.jobs.lose(ticket, Loss::Closed, 0, &mut self.cores);
            if usize::from(ticket.job + 1) % MAX_NAMED_JOBS == usize::from(first) % MAX_NAMED_JOBS {
                break;
            }
        }
    }
}
