//! The simulated [`Transport`]: one thread's queues to the network, and its own share.

use std::{
    cell::RefCell,
    collections::VecDeque,
    net::{Ipv4Addr, SocketAddrV4},
    rc::Rc,
};

use swml_wire::{Datagram, switchml};
use swml_worker_core::{
    Append, Error, Transport,
    membership::{Agreement, Destination, Room, Server},
};

use super::{machine::Machine, network::Network, scheduler::Task, share::Share, sockets::Sockets};

/// A poll takes this many datagrams at most, and so may leave some for the next.
const BURST: usize = 16;

struct Way {
    to: SocketAddrV4,
    run: usize,
    first_slot: usize,
}

pub struct Queues {
    thread: usize,
    sockets: usize,
    ways: Vec<Way>,
    /// The rank's own share, and its place among the job's if it has one.
    own: Option<Rc<RefCell<Share>>>,
    own_place: Option<usize>,
    inbox: VecDeque<(Ipv4Addr, Vec<u8>)>,
    /// Each datagram comes with its share and its slot.
    outbox: Vec<(usize, usize, Vec<u8>)>,
    /// The datagrams that it has sent, and the bytes of those that went into frames.
    sent: (usize, usize),
    /// The agreement that it has been given since the owner last looked, if that was not the first.
    pub resumed: Option<Agreement>,
}

impl Queues {
    pub fn new(
        agreement: &Agreement,
        thread: usize,
        sockets: usize,
        machine: &Machine<'_>,
    ) -> Self {
        let (own, (ways, own_place, inbox, outbox, sent, resumed)) =
            (machine.shares.get(thread).cloned(), Default::default());
        let mut queues =
            Self { thread, sockets, ways, own, own_place, inbox, outbox, sent, resumed };
        queues.connect(agreement);
        queues
    }

    fn connect(&mut self, agreement: &Agreement) {
        let Self { thread, sockets, .. } = *self;
        let way =
            |&Destination { route, room: Room { slots, .. }, ref server, .. }: &Destination| {
                let (port, stripe) = match server {
                    Server::Daemon(it) if it.cores > 1 => {
                        (*switchml::PORTS.start(), it.stripe as usize)
                    }
                    Server::Daemon(_) => (*switchml::PORTS.start(), usize::MAX),
                    Server::Embedded { ports, .. } => (ports[thread], usize::MAX),
                };
                // A run keeps its order only if it has one socket and one core.
                let per_socket = slots.div_ceil(sockets);
                let run =
                    if slots <= stripe { per_socket } else { stripe.min(1 << per_socket.ilog2()) };
                Way {
                    to: SocketAddrV4::new(super::hosts::ipv4(route.to), port),
                    run,
                    first_slot: thread * slots,
                }
            };
        self.ways = agreement.shares.iter().map(way).collect();
        self.own_place = agreement.shares.iter().position(Destination::is_own);
    }

    pub fn deliver(&mut self, datagram: &Datagram<'_>) {
        self.inbox.push_back((datagram.source, datagram.payload.into()));
    }

    /// Gives the network what has been sent, and returns the counts since the last time.
    pub fn flush(&mut self, sockets: &mut Sockets, network: &mut Network) -> (usize, usize) {
        for (share, slot, datagram) in self.outbox.drain(..) {
            let Way { to, run, first_slot } = self.ways[share];
            let from = (Task::Thread(self.thread), (slot - first_slot) / run % self.sockets);
            self.sent.1 += sockets.send(from, to, &datagram, network);
        }
        if let Some(own) = &self.own {
            own.borrow_mut().flush(network);
        }
        std::mem::take(&mut self.sent)
    }
}

impl Transport for Queues {
    fn reconnect(&mut self, agreement: &Agreement) -> Result<(), Error> {
        assert!(self.own.iter().all(|own| !own.borrow().has_borrowed), "the halt left values lent");
        self.connect(agreement);
        self.resumed = Some(agreement.clone());
        Ok(())
    }

    fn run(&self, share: usize) -> usize {
        self.ways[share].run
    }

    fn receive(
        &mut self,
        mut take: impl FnMut(usize, &[u8]) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let mut count = 0;
        while count < BURST
            && let Some((from, datagram)) = self.inbox.pop_front()
        {
            count += 1;
            let share = self.ways.iter().position(|way| *way.to.ip() == from);
            // A rank has no socket for its own share.
            let share = share.filter(|&share| Some(share) != self.own_place);
            share.map_or(Ok(()), |share| take(share, &datagram))?;
        }
        while let (Some(share), Some(own)) = (self.own_place, &self.own)
            && let Some(datagram) = own.borrow_mut().for_leader.pop_front()
        {
            count += 1;
            take(share, &datagram)?;
        }
        Ok(count > 0)
    }

    fn send(
        &mut self,
        share: usize,
        write: impl FnOnce(Append<'_>) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let own = self.own.as_ref().filter(|_| self.own_place == Some(share));
        write(&mut |header, body| {
            self.sent.0 += 1;
            match own {
                Some(own) => own.borrow_mut().serve_leader(header, body),
                None => self.outbox.push((share, header.slot.into(), header.wrap(body.bytes()))),
            }
            Ok(())
        })?;
        Ok(own.is_some_and(|own| !own.borrow().for_leader.is_empty()))
    }

    fn recall(&mut self) {
        self.own.iter().for_each(|own| own.borrow_mut().recall());
    }

    /// Only the text of a timeout needs them, and no scenario judges that.
    fn missing_hosts(&self) -> Vec<usize> {
        Vec::new()
    }
}
