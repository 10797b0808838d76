//! A job in the Tofino's format, which shares the first switch and the hosts with the named ones.

use std::time::Duration;

use swml_membership::Switch as _;
use swml_switch::{Change, JobSpec, Nanos};

use super::{
    network::{Network, Owner, Way},
    switch::Switch,
};
use crate::{Scenario, call::Call, rank::Rank};

pub struct StockJob {
    /// Each rank, and how many calls it has begun.
    ranks: Vec<(Rank, usize)>,
    calls: Vec<Call>,
    cores: usize,
}

impl StockJob {
    pub fn register(scenario: &Scenario, switch: &mut Switch, network: &mut Network) -> Self {
        let workers = scenario.hosts.len();
        let (ranks, members): (Vec<_>, Vec<_>) =
            (0..workers).map(|rank| Rank::new(scenario, rank, &mut network.rng)).unzip();
        for (rank, member) in members.iter().enumerate() {
            for &port in &member.source_ports {
                network.hosts.bind_port(Owner::Stock(rank), super::hosts::ipv4(member.ip), port);
            }
        }
        let spec = JobSpec::udp(workers as u8, Some(scenario.plan().payload), true);
        switch.cores.apply(&Change::whole_job(&spec, &members)).unwrap();
        Self {
            ranks: ranks.into_iter().map(|rank| (rank, 0)).collect(),
            calls: (0..scenario.calls).map(|_| Call::random(scenario, &mut network.rng)).collect(),
            cores: scenario.cores,
        }
    }

    pub fn workers(&self) -> usize {
        self.ranks.len()
    }

    pub fn receive(&mut self, rank: usize, frame: &[u8], now: Nanos) {
        self.ranks[rank].0.receive(frame, Duration::from_nanos(now)).unwrap();
    }

    /// Does all that is due, and returns when it next has something to do. It panics on any error.
    pub fn work(&mut self, number: usize, network: &mut Network) -> Nanos {
        let ((rank, begun), now) = (&mut self.ranks[number], Duration::from_nanos(network.now));
        while *begun == 0 || rank.exchange.is_done() {
            if *begun > 0 {
                self.calls[*begun - 1].check(&rank.slice);
            }
            let Some(call) = self.calls.get(*begun) else { return Nanos::MAX };
            rank.begin(&call.inputs[number], now);
            *begun += 1;
        }
        rank.exchange.tick(now).unwrap();
        for (flow, frame) in rank.due_frames(now) {
            let way = Way::Up { switch: 0, core: flow % self.cores };
            network.send(Owner::Stock(number), way, frame);
        }
        rank.exchange.next_tick().as_nanos() as Nanos
    }

    pub fn has_finished(&self) -> bool {
        self.ranks.iter().all(|(rank, begun)| *begun == self.calls.len() && rank.exchange.is_done())
    }
}
