//! The simulated [`System`] and [`Paths`], through which a rank's real membership acts.

use std::{
    cell::RefCell,
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4},
    rc::Rc,
};

use swml_proto::{Claim, DescribeResponse, Offer, Terms, join_step::Step};
use swml_switch::{JobSpec, Nanos};
use swml_wire::{Datagram, native, switchml};
use swml_worker_core::{
    Error,
    membership::{self, Name, Path, Paths, Route, Stream, System},
};

use super::{
    hosts,
    memory::{Listener, Memory},
    network::{Event, Network},
    scenario::Launch,
    scheduler::Task,
    share::Share,
    sockets::Sockets,
    switch::{self, MTU},
};

/// What the kernel keeps for a process.
pub struct Machine<'a> {
    process: usize,
    launch: &'a Launch,
    rank: usize,
    pub sockets: Sockets,
    streams: Vec<Stream>,
    pub attempt: Attempt,
    /// There is one for each thread.
    pub shares: Vec<Rc<RefCell<Share>>>,
    /// How often it has started over.
    pub rejoins: usize,
    /// Whether its latest step said that it leaves.
    pub has_left: bool,
}

/// What is needed only while the rank joins.
#[derive(Default)]
pub struct Attempt {
    paths: Vec<SocketAddrV4>,
    pub memory: Option<Rc<Memory>>,
    _listener: Option<Rc<Listener>>,
}

impl<'a> Machine<'a> {
    pub fn new(process: usize, launch: &'a Launch, rank: usize) -> Self {
        let (sockets, (streams, attempt, shares, rejoins, has_left)) =
            (Sockets::new(process, rank), Default::default());
        Self { process, launch, rank, sockets, streams, attempt, shares, rejoins, has_left }
    }

    pub fn echo(&self, datagram: &Datagram<'_>) -> Option<membership::Event> {
        let path = self.attempt.paths.iter().position(|to| *to.ip() == datagram.source)?;
        Some(membership::Event::Echo(path, datagram.payload.into()))
    }

    /// Frees all that an ended process had. The controllers learn of it after `delay`.
    pub fn close(&mut self, delay: Nanos, network: &mut Network) {
        self.streams.drain(..).for_each(|stream| network.send_step(stream, None, delay));
        self.sockets.close(network);
        (self.attempt, self.shares) = Default::default();
    }
}

/// A machine, for the time of one turn.
pub struct Online<'a, 'b>(pub &'b mut Machine<'a>, pub &'b mut Network);

impl Online<'_, '_> {
    fn answer(&mut self, event: membership::Event) {
        let Self(Machine { process, .. }, network) = self;
        let time = network.now + network.rng.u64(..=network.faults.jitter);
        network.schedule(time, Event::Control(*process, event));
    }

    fn own_switch(&self) -> usize {
        self.1.controllers + self.0.process
    }
}

fn switch_of(controller: SocketAddr) -> usize {
    let IpAddr::V4(ip) = controller.ip() else { unreachable!("all switches have IPv4") };
    switch::at(ip)
}

impl System for Online<'_, '_> {
    fn resolve(&mut self, index: usize, name: &Name) {
        let address = SocketAddr::new(name.host.parse().unwrap(), name.port);
        self.answer(membership::Event::Resolved(index, Ok(vec![address])));
    }

    fn describe(&mut self, controller: SocketAddr) {
        let (process, switch) = (self.0.process, switch_of(controller));
        let arrival = self.1.control_arrival(process, switch);
        self.1.schedule(arrival, Event::Describe { process, switch });
    }

    fn claim(&mut self, controller: SocketAddr, claim: Claim) -> Stream {
        let stream = self.1.streams.len();
        self.1.streams.push((self.0.process, switch_of(controller)));
        self.0.streams.push(stream);
        self.send(stream, Step::Claim(claim));
        stream
    }

    fn send(&mut self, stream: Stream, step: Step) {
        self.0.has_left = matches!(step, Step::Leave(_));
        self.1.send_step(stream, Some(step), 0);
    }

    fn find_host(&mut self, key: u64, _: usize) {
        let Self(Machine { launch, rank, attempt, .. }, network) = self;
        let (memory, listener) =
            network.listeners.find(launch.host_of(*rank), key, &mut network.rng);
        let id = memory.id;
        (attempt.memory, attempt._listener) = (Some(memory), listener);
        self.answer(membership::Event::Host(Ok(id)));
    }

    fn reserve_ports(&mut self, _: Ipv4Addr, threads: usize) -> Result<Vec<u32>, Error> {
        Ok((u32::from(*switchml::PORTS.start())..).take(threads).collect())
    }

    fn serve(&mut self, job: &JobSpec, threads: usize) -> Result<(), Error> {
        let start = |_| Rc::new(RefCell::new(Share::new(self.own_switch(), job)));
        self.0.shares = (0..threads).map(start).collect();
        Ok(())
    }

    fn start_over(&mut self) {
        (self.0.attempt, self.0.shares) = Default::default();
        self.0.rejoins += 1;
    }

    fn random(&mut self) -> u64 {
        self.1.rng.u64(..)
    }

    fn paths(&mut self) -> &mut dyn Paths {
        self
    }
}

impl Paths for Online<'_, '_> {
    fn route(&mut self, to: Ipv4Addr, _: Option<&DescribeResponse>) -> Result<Route, Error> {
        // The network finds an embedded share by an address of its own, as it does a daemon.
        let from = match self.0.launch.embeds {
            true => switch::ip_of(self.own_switch()),
            false => hosts::ip_of(self.0.rank),
        };
        Ok(Route { to, from, mac: 0, mtu: MTU })
    }

    fn open(&mut self, route: Route, port: u16, mtu: usize) -> Result<Path, Error> {
        let (from, to) = (SocketAddrV4::new(route.from, 0), SocketAddrV4::new(route.to, port));
        let (id, most) =
            (self.0.attempt.paths.len(), mtu.min(self.0.launch.payload + native::OVERHEAD));
        self.0.attempt.paths.push(to);
        Ok(Path { id, from, to, mtu: MTU, most, overhead: Datagram::HEADERS_LEN })
    }

    fn probe(&mut self, path: usize, datagram: &[u8]) {
        self.0.sockets.send((Task::Control, 0), self.0.attempt.paths[path], datagram, self.1);
    }

    fn offer(
        &mut self,
        _: &DescribeResponse,
        _: u64,
        _: Route,
        mtu: usize,
    ) -> Result<Offer, Error> {
        let Machine { launch, rank, .. } = *self.0;
        let payload = launch.payload.min(native::payload_within(mtu));
        // The ranks differ, so that the job has something to settle.
        let [payload, window, threads] =
            [payload, launch.window + rank % 2, 1 + launch.more_threads].map(|it| it as u32);
        let terms = Terms { payload, window, packets_per_message: 1, threads };
        Ok(Offer { terms: Some(terms), ..Offer::default() })
    }
}
