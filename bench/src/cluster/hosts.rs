//! Workers' hosts and spare servers on shaped links, with a daemon on each server.

use anyhow::Result;
use swml_tests::{Daemon, Lan, Link, Netns, Station, Veth};

use super::{BURST_KIB, WORKER_MEGABITS, job::Job};

pub const LINK: Link = Link { megabits: WORKER_MEGABITS, queue_kib: 256, burst_kib: BURST_KIB };

pub struct Cluster {
    /// Its first workers hold the ranks, and the others a daemon each.
    pub lan: Lan,
    pub ranks: Vec<Netns>,
    pub controllers: String,
    pub daemons: Vec<Daemon>,
}

impl Cluster {
    pub fn new(hosts: usize, ranks_per_host: usize, daemons: &[u32]) -> Self {
        Self::with_mtu(hosts, ranks_per_host, daemons, Veth::default().mtu)
    }

    pub fn with_mtu(hosts: usize, ranks_per_host: usize, daemons: &[u32], mtu: usize) -> Self {
        let lan = Lan::with(hosts + daemons.len(), Veth { mtu, ..Veth::default() });
        let rates = std::iter::repeat_n(WORKER_MEGABITS, hosts).chain(daemons.iter().copied());
        for (host, megabits) in rates.enumerate() {
            lan.shape(Some(host), Link { megabits, ..LINK });
            lan.offload(Some(host));
        }
        let ips: Vec<_> =
            (hosts..lan.workers.len()).map(|host| Station::worker(host).ip.to_string()).collect();
        Self {
            ranks: (0..hosts * ranks_per_host)
                .map(|rank| lan.workers[rank / ranks_per_host].clone())
                .collect(),
            controllers: ips.join(","),
            daemons: (hosts..lan.workers.len()).map(|host| lan.serve_on(host)).collect(),
            lan,
        }
    }

    pub fn join(&self) -> Result<Job> {
        Job::join(&self.ranks, &self.controllers, |options| {
            (options.embed, options.rendezvous) = (true, Some(Station::worker(0).ip.to_string()));
        })
    }
}
