//! Works out jobs and ranks, since a capture holds no registrations.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use swml_switch::JobId;
use swml_wire::{MAX_WORKERS, Transport, native};

use super::CaptureError;
use super::request::{Headers, Request};
use crate::sample::{Format, JobInfo, Nanos};

/// The most source ports, or RoCE and native ranks, of all jobs together.
const MAX_SENDERS: usize = 1 << 16;
/// The largest payload of a Tofino, which needs its folded pipe for it.
const TOFINO_PAYLOAD: u32 = 1024;
/// A capture does not tell the MTU, so a native job is taken to have Ethernet's usual one.
const MTU: usize = 1500;

/// What tells a switch's jobs apart in their packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Mark {
    /// The Tofino's UDP header has nothing, so all such packets are taken for one job's.
    None,
    Partition(u16),
    Key(u64),
}

type JobKey = (IpAddr, Mark);

#[derive(Clone, Copy, Debug)]
struct Sender {
    job: usize,
    rank: usize,
    lowest_slot: u16,
    first_heard: Nanos,
    last_heard: Nanos,
}

/// Who sent to which switch. If packets name their rank, the port of a sender's address holds it.
#[derive(Debug, Default)]
pub struct Roster {
    jobs: BTreeMap<JobKey, BTreeMap<SocketAddr, Sender>>,
    switches: BTreeSet<(IpAddr, Transport)>,
    senders: usize,
}

impl Mark {
    fn transport(self) -> Transport {
        if matches!(self, Self::Partition(_)) { Transport::Roce } else { Transport::Udp }
    }
}

fn identify(request: &Request) -> (JobKey, SocketAddr) {
    let (mark, port) = match request.headers {
        Headers::Udp(_) => (Mark::None, request.source.port()),
        Headers::Native(header, _) => (Mark::Key(header.key), header.rank.into()),
        Headers::Roce { partition, qpn, .. } => (Mark::Partition(partition), qpn.rank.into()),
    };
    ((request.switch, mark), SocketAddr::new(request.source.ip(), port))
}

impl Roster {
    pub fn add(&mut self, time: Nanos, request: &Request) {
        // A reply looks like a request if the worker's port or QPN happens to look like a switch's.
        let (job, address) = identify(request);
        let is_reply =
            address.ip() != job.0 && self.switches.contains(&(address.ip(), job.1.transport()));
        if is_reply || self.senders == MAX_SENDERS {
            return;
        }
        self.switches.insert((job.0, job.1.transport()));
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
        let mut in_order: Vec<_> = self.jobs.iter_mut().collect();
        in_order.sort_by_cached_key(|(_, senders)| senders.values().map(|it| it.first_heard).min());
        for (&(switch, mark), senders) in in_order {
            let addresses = match mark {
                Mark::None => rank_by_address(senders),
                Mark::Partition(_) | Mark::Key(_) => rank_by_header(senders),
            };
            if addresses.len() > MAX_WORKERS || self.senders == MAX_SENDERS {
                return Err(CaptureError::TooManyWorkers(switch));
            }
            senders.values_mut().for_each(|sender| sender.job = jobs.len());
            let (name, format, largest_payload) = match mark {
                // No packet has the name, but the key has the id that `swml show` gives with it.
                Mark::Key(key) => {
                    let payload = native::payload_towards(switch, MTU) as u32;
                    (format!("{switch}#{}", key as JobId), Format::Native, payload)
                }
                _ => (switch.to_string(), Format::Tofino, TOFINO_PAYLOAD),
            };
            let transport = mark.transport();
            jobs.push(JobInfo { name, port: None, transport, format, addresses, largest_payload });
        }
        Ok(jobs)
    }

    /// For each job with a rank that ends before another begins, gives those two times.
    pub fn handovers(&self) -> impl Iterator<Item = (Nanos, Nanos)> {
        self.jobs.values().filter_map(|senders| {
            let mut spans = BTreeMap::new();
            for Sender { rank, first_heard, last_heard, .. } in senders.values() {
                let (first, last) = spans.entry(rank).or_insert((first_heard, last_heard));
                (*first, *last) = (first_heard.min(first), last_heard.max(last));
            }
            let earliest_end = *spans.values().map(|span| span.1).min()?;
            let latest_start = *spans.values().map(|span| span.0).max()?;
            (earliest_end < latest_start).then_some((earliest_end, latest_start))
        })
    }

    /// The job and rank that sent `request`.
    pub fn find(&self, request: &Request) -> Option<(usize, usize)> {
        let (job, address) = identify(request);
        self.jobs.get(&job)?.get(&address).map(|sender| (sender.job, sender.rank))
    }
}

fn rank_by_header(senders: &BTreeMap<SocketAddr, Sender>) -> Vec<String> {
    let workers = senders.values().map(|sender| sender.rank + 1).max().unwrap_or(0);
    let mut addresses = vec![String::new(); workers];
    for (address, sender) in senders {
        addresses[sender.rank] = address.ip().to_string();
    }
    addresses
}

/// The ports of one address are threads of one rank, unless they use one slot at the same time.
fn rank_by_address(senders: &mut BTreeMap<SocketAddr, Sender>) -> Vec<String> {
    let mut ranks: Vec<(SocketAddr, Vec<Sender>)> = Vec::new();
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
