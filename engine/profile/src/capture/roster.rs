//! Works out jobs and ranks, since a capture holds no registrations.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use swml_wire::{MAX_WORKERS, Transport};

use super::CaptureError;
use super::request::{Headers, Request};
use crate::sample::{JobInfo, Nanos};

/// The most source ports, or RoCE ranks, of all jobs together.
const MAX_SENDERS: usize = 1 << 16;
/// The largest payload of a Tofino, which needs its folded pipe for it.
const TOFINO_PAYLOAD: u32 = 1024;

/// A switch has one job for each transport, as far as a capture can tell.
type JobKey = (Ipv4Addr, Transport);

#[derive(Clone, Copy, Debug)]
struct Sender {
    job: usize,
    rank: usize,
    lowest_slot: u16,
    first_heard: Nanos,
    last_heard: Nanos,
}

/// Who sent to which switch. For RoCE, the port of a sender's address holds its rank.
#[derive(Debug, Default)]
pub struct Roster {
    jobs: BTreeMap<JobKey, BTreeMap<SocketAddrV4, Sender>>,
    senders: usize,
}

fn identify(request: &Request) -> (JobKey, SocketAddrV4) {
    let (transport, port) = match request.headers {
        Headers::Udp(_) => (Transport::Udp, request.source.port()),
        Headers::Roce { qpn, .. } => (Transport::Roce, qpn.rank.into()),
    };
    ((request.switch, transport), SocketAddrV4::new(*request.source.ip(), port))
}

impl Roster {
    pub fn add(&mut self, time: Nanos, request: &Request) {
        // A reply looks like a request if the worker's port or QPN happens to look like a switch's.
        let (job, address) = identify(request);
        let is_reply = *address.ip() != job.0 && self.jobs.contains_key(&(*address.ip(), job.1));
        if is_reply || self.senders == MAX_SENDERS {
            return;
        }
        let sender = self.jobs.entry(job).or_default().entry(address).or_insert_with(|| {
            self.senders += 1;
            let rank = address.port().into();
            Sender { job: 0, rank, lowest_slot: u16::MAX, first_heard: time, last_heard: time }
        });
        sender.last_heard = time;
        if let Headers::Udp(header) = request.headers {
            sender.lowest_slot = sender.lowest_slot.min(header.slot);
        }
    }

    /// Gives each sender its job and its rank, once all have been added, and returns the jobs.
    pub fn assign_ranks(&mut self) -> Result<Vec<JobInfo>, CaptureError> {
        if self.jobs.is_empty() {
            return Err(CaptureError::NoRequests);
        }
        let mut jobs = Vec::new();
        for (&(switch, transport), senders) in &mut self.jobs {
            let addresses = match transport {
                Transport::Udp => rank_by_address(senders),
                Transport::Roce => rank_by_qpn(senders),
            };
            if addresses.len() > MAX_WORKERS || self.senders == MAX_SENDERS {
                return Err(CaptureError::TooManyWorkers(switch));
            }
            senders.values_mut().for_each(|sender| sender.job = jobs.len());
            let name = switch.to_string();
            jobs.push(JobInfo { name, transport, addresses, largest_payload: TOFINO_PAYLOAD });
        }
        Ok(jobs)
    }

    /// The job and rank that sent `request`.
    pub fn find(&self, request: &Request) -> Option<(usize, usize)> {
        let (job, address) = identify(request);
        self.jobs.get(&job)?.get(&address).map(|sender| (sender.job, sender.rank))
    }
}

fn rank_by_qpn(senders: &BTreeMap<SocketAddrV4, Sender>) -> Vec<String> {
    let workers = senders.values().map(|sender| sender.rank + 1).max().unwrap_or(0);
    let mut addresses = vec![String::new(); workers];
    for (address, sender) in senders {
        addresses[sender.rank] = address.ip().to_string();
    }
    addresses
}

/// The ports of one address are threads of one rank, unless they use one slot at the same time.
fn rank_by_address(senders: &mut BTreeMap<SocketAddrV4, Sender>) -> Vec<String> {
    let mut ranks: Vec<(SocketAddrV4, Vec<Sender>)> = Vec::new();
    for (&address, sender) in senders.iter_mut() {
        let shares_slot = |other: &Sender| {
            other.lowest_slot == sender.lowest_slot
                && other.first_heard <= sender.last_heard
                && sender.first_heard <= other.last_heard
        };
        let known = (ranks.iter())
            .position(|(at, threads)| at.ip() == address.ip() && !threads.iter().any(shares_slot));
        sender.rank = known.unwrap_or(ranks.len());
        match known {
            Some(rank) => ranks[rank].1.push(*sender),
            None if ranks.len() > MAX_WORKERS => break,
            None => ranks.push((address, vec![*sender])),
        }
    }
    let is_shared = |ip| ranks.iter().filter(|(at, _)| at.ip() == ip).count() > 1;
    (ranks.iter())
        .map(|(at, _)| if is_shared(at.ip()) { at.to_string() } else { at.ip().to_string() })
        .collect()
}
