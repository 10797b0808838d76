//! Workers' hosts and spare servers on shaped links, with a daemon on each server.

use std::ops::Range;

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
    /// The rate of each link, in the order of `lan.workers`.
    pub megabits: Vec<u32>,
}

impl Cluster {
    pub fn new(hosts: usize, ranks_per_host: usize, daemons: &[u32]) -> Self {
        Self::with_mtu(hosts, ranks_per_host, daemons, Veth::default().mtu)
    }

    pub fn with_mtu(hosts: usize, ranks_per_host: usize, daemons: &[u32], mtu: usize) -> Self {
        let lan = Lan::with(hosts + daemons.len(), Veth { mtu, ..Veth::default() });
        let rates = [&vec![WORKER_MEGABITS; hosts], daemons].concat();
        for (host, &megabits) in rates.iter().enumerate() {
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
            megabits: rates,
            lan,
        }
    }

    pub fn join(&self) -> Result<Job> {
        Job::join(&self.ranks, &self.controllers, |options| {
            (options.embed, options.rendezvous) = (true, Some(Station::worker(0).ip.to_string()));
        })
    }

    /// Joins some of the ranks to some of the daemons, beside any other such job.
    pub fn join_some(&self, ranks: Range<usize>, daemons: &[usize], embed: bool) -> Result<Job> {
        let all: Vec<_> = self.controllers.split(',').collect();
        let controllers: Vec<_> = daemons.iter().map(|&daemon| all[daemon]).collect();
        let name = format!("bench{}", fastrand::u32(..));
        Job::join(&self.ranks[ranks], &controllers.join(","), |options| {
            (options.job, options.embed) = (Some(name.clone()), embed);
            options.rendezvous = Some(Station::worker(0).ip.to_string());
        })
    }

    pub fn shape(&mut self, host: usize, link: Link) {
        self.lan.shape(Some(host), link);
        self.megabits[host] = link.megabits;
    }

    /// Gives every link a bucket that lasts for only a millisecond.
    pub fn shorten_bursts(&mut self) {
        for host in 0..self.megabits.len() {
            self.shape(host, Link { megabits: self.megabits[host], burst_kib: 0, ..LINK });
        }
    }
}
