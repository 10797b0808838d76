//! The simulated [`System`] and [`Paths`], through which a rank's real membership acts.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    net::{IpAddr, SocketAddr, SocketAddrV4},
    rc::Rc,
};

use swml_proto::{Claim, DescribeResponse, Offer, Terms, join_step::Step};
use swml_switch::{JobSpec, Nanos};
use swml_wire::{Datagram, native, switchml};
use swml_worker_core::{
    Error,
    membership::{self, Agreement, Name, Path, Paths, Route, Stream, System},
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
    /// Where its probes go, by their paths' ids.
    paths: BTreeMap<usize, SocketAddrV4>,
    opened: usize,
    /// The host's memory, and the listener that only a rank which is joining keeps.
    pub host: Option<(Rc<Memory>, Option<Rc<Listener>>)>,
    /// There is one for each thread.
    pub shares: Vec<Rc<RefCell<Share>>>,
    /// How many threads it has made ready to replace those that run.
    pub recruits: Option<usize>,
    /// How often it has claimed a place with a controller that it had had a stream with.
    pub rejoins: usize,
    /// Whether it has said that it leaves the job.
    pub has_left: bool,
}

impl<'a> Machine<'a> {
    pub fn new(process: usize, launch: &'a Launch, rank: usize) -> Self {
        let (sockets, (streams, paths, opened, host, shares, rejoins, has_left)) =
            (Sockets::new(process, rank), Default::default());
        Self {
            process,
            launch,
            rank,
            sockets,
            streams,
            paths,
            opened,
            host,
            shares,
            recruits: None,
            rejoins,
            has_left,
        }
    }

    pub fn echo(&self, datagram: &Datagram<'_>) -> Option<membership::Event> {
        let (&path, _) = self.paths.iter().find(|(_, to)| *to.ip() == datagram.source)?;
        Some(membership::Event::Echo(path, datagram.payload.into()))
    }

    /// Frees all that an ended process had. The controllers learn of it after `delay`.
    pub fn close(&mut self, delay: Nanos, network: &mut Network) {
        self.streams.drain(..).for_each(|stream| network.send_step(stream, None, delay));
        self.sockets.close(network);
        (self.paths, self.host, self.shares) = Default::default();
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

impl System for Online<'_, '_> {
    fn resolve(&mut self, index: usize, name: &Name) {
        let address = SocketAddr::new(name.host.parse().unwrap(), name.port);
        self.answer(membership::Event::Resolved(index, Ok(vec![address])));
    }

    fn describe(&mut self, controller: SocketAddr) {
        let process = self.0.process;
        let arrival = self.1.control_arrival(process, switch::controller_at(controller));
        self.1.schedule(arrival, Event::Describe { process, address: controller });
    }

    fn claim(&mut self, controller: SocketAddr, claim: Claim) -> Stream {
        let switch = switch::controller_at(controller);
        self.0.rejoins +=
            usize::from(self.0.streams.iter().any(|&it| self.1.streams[it].switch == switch));
        let stream = self.1.connect(self.0.process, switch);
        self.0.streams.push(stream);
        self.send(stream, Step::Claim(claim));
        stream
    }

    fn hang_up(&mut self, _: SocketAddr) {}

    fn send(&mut self, stream: Stream, step: Step) {
        self.0.has_left |= matches!(&step, Step::Leave(leave) if !leave.moves);
        self.1.send_step(stream, Some(step), 0);
    }

    fn find_host(&mut self, key: u64, _: usize) {
        let Self(Machine { launch, rank, host, .. }, network) = self;
        let id =
            host.insert(network.listeners.find(launch.host_of(*rank), key, &mut network.rng)).0.id;
        self.answer(membership::Event::Host(Ok(id)));
    }

    fn reserve_ports(&mut self, _: IpAddr, threads: usize) -> Result<Vec<u32>, Error> {
        Ok((u32::from(*switchml::PORTS.start())..).take(threads).collect())
    }

    fn serve(&mut self, job: &JobSpec, threads: usize) -> Result<(), Error> {
        let switch = self.own_switch();
        let start = |_| Rc::new(RefCell::new(Share::new(switch, job)));
        self.0.shares.extend((self.0.shares.len()..threads).map(start));
        Ok(())
    }

    fn may_run(&mut self, _: &Agreement) -> Result<(), Error> {
        let Machine { launch, rank, .. } = *self.0;
        let cpus = launch.cpus.expect("a fixed count never changes");
        if rank == launch.victim && self.1.happens(cpus.declining) {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }

    fn recruit(&mut self, next: Agreement) -> Result<(), Error> {
        self.0.recruits = Some(next.threads);
        Ok(())
    }

    fn disband(&mut self) {
        self.0.recruits = None;
    }

    fn random(&mut self) -> u64 {
        self.1.rng.u64(..)
    }

    fn paths(&mut self) -> &mut dyn Paths {
        self
    }
}

impl Paths for Online<'_, '_> {
    fn route(&mut self, to: IpAddr, _: Option<&DescribeResponse>) -> Result<Route, Error> {
        // The network finds an embedded share by an address of its own, as it does a daemon.
        let from = match self.0.launch.embeds {
            true => switch::ip_of(self.own_switch()),
            false => hosts::ip_of(self.0.rank),
        };
        Ok(Route { to, from: from.into(), mac: 0, mtu: MTU })
    }

    fn open(&mut self, route: Route, port: u16, mtu: usize) -> Result<Path, Error> {
        let (from, to) = (SocketAddr::new(route.from, 0), SocketAddr::new(route.to, port));
        let (id, most) =
            (self.0.opened, mtu.min(self.0.launch.longest_payload() + native::OVERHEAD));
        self.0.opened += 1;
        self.0.paths.insert(id, SocketAddrV4::new(hosts::ipv4(route.to), port));
        Ok(Path { id, from, to, mtu: MTU, most, overhead: Datagram::HEADERS_LEN })
    }

    fn close(&mut self, path: usize) {
        self.0.paths.remove(&path);
    }

    fn probe(&mut self, path: usize, datagram: &[u8]) {
        self.0.sockets.send((Task::Control, 0), self.0.paths[&path], datagram, self.1);
    }

    fn offer(
        &mut self,
        _: &DescribeResponse,
        _: u64,
        _: Route,
        mtu: usize,
    ) -> Result<Offer, Error> {
        let Machine { launch, rank, .. } = *self.0;
        let payload = launch.longest_payload().min(native::payload_within(mtu));
        // The ranks differ, so that the job has something to settle.
        let [payload, window, threads] =
            [payload, launch.window + rank % 2, 1 + launch.more_threads].map(|it| it as u32);
        let slots = launch.slots as u32;
        let lone_window = launch.cpus.map(|_| window);
        let terms = Terms { payload, window, packets_per_message: 1, threads, lone_window, slots };
        Ok(Offer { terms: Some(terms), ..Offer::default() })
    }
}
