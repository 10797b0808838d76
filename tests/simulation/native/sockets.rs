//! A process's UDP ports. The first is for probes, and each thread has a few after it.

use std::net::{Ipv4Addr, SocketAddrV4};

use swml_wire::{Datagram, switchml};

use super::{
    hosts,
    network::{Network, Owner, Way},
    scheduler::Task,
    switch,
};

/// The most sockets that a thread has.
const PER_THREAD: u16 = 3;

pub struct Sockets {
    process: usize,
    ip: Ipv4Addr,
    /// The first port, as the switches see it.
    address: Option<SocketAddrV4>,
}

impl Sockets {
    pub fn new(process: usize, rank: usize) -> Self {
        Self { process, ip: hosts::ip_of(rank), address: None }
    }

    /// Returns the frame's length.
    pub fn send(
        &mut self,
        (task, socket): (Task, usize),
        to: SocketAddrV4,
        datagram: &[u8],
        network: &mut Network,
    ) -> usize {
        if self.address.is_none() || network.happens(network.faults.remapping.unwrap_or(0.0)) {
            self.bind(network);
        }
        let (mut from, switch) = (self.address.unwrap(), switch::at(*to.ip()));
        if let Task::Thread(thread) = task {
            from.set_port(from.port() + 1 + PER_THREAD * thread as u16 + socket as u16);
        }
        // Like RSS, a daemon picks a core with no regard to who owns the slot.
        let core = match switch < network.controllers {
            true => usize::from(from.port()) % network.cores,
            false => usize::from(to.port() - switchml::PORTS.start()),
        };
        let frame = hosts::frame(from, switch, datagram);
        let len = frame.len();
        network.send(Owner::Process(self.process), Way::Up { switch, core }, frame);
        len
    }

    fn bind(&mut self, Network { hosts, faults, rng, .. }: &mut Network) {
        let new = match faults.remapping {
            Some(_) => hosts.map(Owner::Process(self.process), rng),
            None => hosts.bind(Owner::Process(self.process), self.ip),
        };
        self.address.replace(new).into_iter().for_each(|old| hosts.unbind(old));
    }

    pub fn close(&mut self, network: &mut Network) {
        self.address.take().into_iter().for_each(|address| network.hosts.unbind(address));
    }
}

/// Who reads a datagram. The sockets are connected, so only one from a switch's port counts.
pub fn reader(datagram: &Datagram<'_>) -> Option<Task> {
    let task = match hosts::place_of(datagram.ports.destination).checked_sub(1) {
        Some(place) => Task::Thread((place / PER_THREAD).into()),
        None => Task::Control,
    };
    (datagram.ports.source == *switchml::PORTS.start()).then_some(task)
}
