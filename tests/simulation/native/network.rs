//! Links that lose, damage, repeat, reorder and hold frames, and the queue of what happens next.

use std::{collections::BTreeMap, net::SocketAddr};

use fastrand::Rng;
use swml_membership::Loss;
use swml_proto::{join_step::Step, keepalive};
use swml_switch::Nanos;
use swml_wire::{Datagram, native};
use swml_worker_core::membership::{self, Stream};

use super::{
    cuts::{Cut, Cuts, Node, Severity},
    hosts::Hosts,
    memory::Listeners,
    scenario::{Change, SECOND, Scenario},
    scheduler::Task,
};
use crate::{
    links::{End, Links},
    scenario::{MS, US, pick},
};

const HAND_OFF_LATENCY: Nanos = 10 * US;
/// The Ethernet, IP, UDP and native headers.
const HEADERS_LEN: usize = 14 + native::OVERHEAD;

/// The shares of frames that suffer each fault, in both directions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub damage: f64,
    pub reordering: f64,
    /// Such a frame has a copy that arrives any number of calls later, in whatever job runs then.
    pub holding: f64,
    /// If set, ranks are behind NAT, which forgets their mappings before this share of frames.
    pub remapping: Option<f64>,
    pub latency: Nanos,
    /// The longest random delay of a frame. It does not change the order of frames.
    pub jitter: Nanos,
    /// The same for a delay that does, and a share of frames that are late by so much.
    pub scatter: Nanos,
    pub lateness: (f64, Nanos),
}

/// Who has a socket: a process of a launch, or a rank of the job in the Tofino's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Process(usize),
    Stock(usize),
}

/// The daemons come first among the switches, and then each process's embedded shares, as its cores.
#[derive(Clone, Copy)]
pub enum Way {
    Up { switch: usize, core: usize },
    Down { switch: usize },
}

pub enum Event {
    Frame(Way, Vec<u8>),
    /// A frame reaches the queue of the first or second shaped link on its way.
    Queued {
        hop: usize,
        ends: [End; 2],
        way: Way,
        frame: Vec<u8>,
    },
    Describe {
        process: usize,
        address: SocketAddr,
    },
    /// `None` says that the process has closed the stream.
    Step(Stream, Option<Step>),
    /// A stream that has broken on the way ends for its controller, or for its process.
    LostByController(Stream, Loss),
    LostByProcess(Stream),
    /// Something reaches the control thread of a process.
    Control(usize, membership::Event),
    /// A switch's controller looks at its timers.
    Tick(usize),
    Start(usize),
    /// The meeting point of a process opens or closes.
    Open(usize),
    Close(usize),
    Turn(usize, Task),
    StockTurn(usize),
}

/// A `Join` stream.
#[derive(Clone, Copy)]
pub struct Connection {
    pub process: usize,
    pub switch: usize,
    /// Nothing arrives before TCP has sent it again, and nothing at all once it has broken.
    held_until: Nanos,
    is_broken: bool,
}

pub struct Network {
    pub now: Nanos,
    pub rng: Rng,
    pub hosts: Hosts,
    pub faults: Faults,
    pub listeners: Listeners,
    pub streams: Vec<Connection>,
    pub cuts: Cuts,
    /// The machine of each switch, and so of each process.
    pub nodes: Vec<Node>,
    pub controllers: usize,
    pub cores: usize,
    links: Option<Links>,
    changes: Vec<(usize, Change)>,
    /// Events are sorted by time, and then by the order in which they were made.
    events: BTreeMap<(Nanos, u64), Event>,
    made: u64,
    /// When the latest frame arrives, for each link and direction.
    last_arrivals: Vec<Nanos>,
    /// The calls that rank 0 has begun in all launches, and how many it can.
    calls: usize,
    most_calls: usize,
    /// The copies that are held, by the call in which they arrive.
    held: BTreeMap<usize, Vec<Event>>,
}

impl Network {
    pub fn new(scenario: &Scenario) -> Self {
        let first_host = Node::Host(scenario.launches[0].host_of(0));
        let node =
            |switch| if switch < scenario.daemons { Node::Daemon(switch) } else { first_host };
        Self {
            now: 0,
            rng: Rng::with_seed(scenario.seed).fork(),
            hosts: Hosts::default(),
            faults: scenario.faults,
            listeners: Listeners::default(),
            streams: Vec::new(),
            cuts: Cuts::default(),
            nodes: (0..scenario.controllers()).map(node).collect(),
            cores: scenario.cores,
            controllers: scenario.controllers(),
            links: scenario.shaping.map(Links::new),
            changes: scenario.changes.clone(),
            events: BTreeMap::new(),
            made: 0,
            last_arrivals: Vec::new(),
            calls: 0,
            most_calls: scenario.launches.iter().map(|launch| launch.calls).sum(),
            held: BTreeMap::new(),
        }
    }

    pub fn schedule(&mut self, time: Nanos, event: Event) {
        self.made += 1;
        self.events.insert((time, self.made), event);
    }

    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let ((time, _), event) = self.events.pop_first()?;
            self.now = time;
            let Some(event) = self.pass(event) else { continue };
            let Event::Queued { hop, ends, way, frame } = event else { return Some(event) };
            match self.links.as_mut().unwrap().cross(time, hop, ends[hop], frame.len()) {
                Some(time) if hop == 0 => {
                    self.schedule(time, Event::Queued { hop: 1, ends, way, frame });
                }
                Some(time) => self.deliver(time, way, frame),
                None => {}
            }
        }
    }

    /// Returns the event, unless it is on a stream that a cut holds up or has broken.
    fn pass(&mut self, event: Event) -> Option<Event> {
        use membership::Event::{Closed, News};
        let (Event::Step(stream, _) | Event::Control(_, News(stream, _) | Closed(stream, _))) =
            event
        else {
            return Some(event);
        };
        let Connection { process, switch, held_until, is_broken } = self.streams[stream];
        let blocked_until = self.cuts.blocks_tcp(self.ends(process, switch), self.now);
        let until = match blocked_until.filter(|_| held_until <= self.now) {
            _ if is_broken => return None,
            // TCP doubles its pause with each try.
            Some(end) => end + 1 + self.rng.u64(..end - self.now),
            None if held_until > self.now => held_until,
            None => return Some(event),
        };
        self.streams[stream].held_until = until;
        self.schedule(until, event);
        None
    }

    pub fn ends(&self, process: usize, switch: usize) -> [Node; 2] {
        [self.nodes[self.controllers + process], self.nodes[switch]]
    }

    pub fn cut(&mut self, cut: Cut) {
        self.cuts.0.push(cut);
        let [stale, given_up] = [keepalive::STALE_AFTER, keepalive::TIMEOUT]
            .map(|it| self.now + it.as_nanos() as Nanos);
        let is_long = cut.severity == Severity::Everything && cut.until > stale;
        // After a shorter cut, the controller's end lasts until the rank has replaced it.
        let loss =
            (if cut.until > given_up { given_up } else { given_up + 30 * SECOND }, Loss::Silent);
        for stream in (0..self.streams.len()).filter(|_| is_long) {
            let Connection { process, switch, .. } = self.streams[stream];
            if cut.parts(self.ends(process, switch)) {
                self.break_stream(stream, loss, stale);
            }
        }
    }

    /// The controller finds a `loss` at its time, and the process an end at `noticed`.
    pub fn break_stream(&mut self, stream: Stream, (time, loss): (Nanos, Loss), noticed: Nanos) {
        if !std::mem::replace(&mut self.streams[stream].is_broken, true) {
            self.schedule(time, Event::LostByController(stream, loss));
            self.schedule(noticed, Event::LostByProcess(stream));
        }
    }

    pub fn connect(&mut self, process: usize, switch: usize) -> Stream {
        self.streams.push(Connection { process, switch, held_until: 0, is_broken: false });
        self.streams.len() - 1
    }

    /// Makes the changes, and lets go of the frames, that were meant for this call.
    pub fn note_call(&mut self) {
        for &(_, change) in self.changes.iter().filter(|it| it.0 == self.calls) {
            match change {
                Change::Rate(end, rate) => self.links.as_mut().unwrap().set_rate(end, rate),
                Change::Latency(latency) => self.faults.latency = latency,
            }
        }
        self.calls += 1;
        for frame in self.held.remove(&self.calls).unwrap_or_default() {
            let time = self.now + self.rng.u64(..50 * US + 2 * self.faults.jitter);
            self.schedule(time, frame);
        }
    }

    /// TCP loses nothing and keeps order, but some connections are slower than others.
    pub fn control_arrival(&self, process: usize, switch: usize) -> Nanos {
        self.now
            + self.faults.latency
            + self.faults.jitter * ((process * (switch + 1) + switch) % 5) as Nanos
    }

    pub fn send_step(&mut self, stream: Stream, step: Option<Step>, delay: Nanos) {
        let Connection { process, switch, .. } = self.streams[stream];
        self.schedule(self.control_arrival(process, switch) + delay, Event::Step(stream, step));
    }

    /// Carries what a controller says on a stream.
    pub fn tell(&mut self, stream: Stream, event: membership::Event, delay: Nanos) {
        let Connection { process, switch, .. } = self.streams[stream];
        self.schedule(
            self.control_arrival(process, switch) + delay,
            Event::Control(process, event),
        );
    }

    /// Carries a frame from a switch, if anybody has its address.
    pub fn send_down(&mut self, switch: usize, frame: Vec<u8>) {
        if let Some(owner) = self.hosts.addressee(&frame) {
            self.send(owner, Way::Down { switch }, frame);
        }
    }

    /// Carries a frame over the link of `owner`.
    pub fn send(&mut self, owner: Owner, way: Way, frame: Vec<u8>) {
        if self.happens(self.faults.holding) {
            // The fixed delays are where a counter of 1, 8 or 10 bits would repeat.
            let any = self.rng.usize(1..=self.most_calls);
            let call = self.calls + pick(&mut self.rng, [1, 2, 256, 1024, any, any, any, any]);
            self.held.entry(call).or_default().push(Event::Frame(way, frame.clone()));
        }
        if self.happens(self.faults.duplication) {
            self.send_once(owner, way, frame.clone());
        }
        self.send_once(owner, way, frame);
    }

    fn send_once(&mut self, owner: Owner, way: Way, mut frame: Vec<u8>) {
        let (Way::Up { switch, .. } | Way::Down { switch }) = way;
        let is_cut = matches!(owner, Owner::Process(id) if self.cuts.drops(self.ends(id, switch), frame.len(), self.now));
        if is_cut || self.happens(self.faults.loss) {
            return;
        }
        // The Tofino's format has no check of its own.
        if self.happens(self.faults.damage) && is_native(&frame) {
            let within = pick(&mut self.rng, [HEADERS_LEN, frame.len()]);
            frame[self.rng.usize(..within)] ^= 1 << self.rng.u8(..8);
        }
        let arrival = self.now + self.faults.latency + self.rng.u64(..=self.faults.jitter);
        if self.happens(self.faults.reordering) {
            let most = pick(&mut self.rng, [100 * US, 5 * MS, 100 * MS]);
            let time = arrival + self.rng.u64(..most);
            return self.schedule(time, Event::Frame(way, frame));
        }

        let (Owner::Process(link) | Owner::Stock(link)) = owner;
        let direction = 2 * link + usize::from(matches!(way, Way::Down { .. }));
        if direction >= self.last_arrivals.len() {
            self.last_arrivals.resize(direction + 1, 0);
        }
        let time = arrival.max(self.last_arrivals[direction]);
        self.last_arrivals[direction] = time;
        let ends = match way {
            Way::Up { switch, .. } => [End::Host(link), self.end_of(switch)],
            Way::Down { switch } => [self.end_of(switch), End::Host(link)],
        };
        // A host probes its own share without its link.
        if self.links.is_some() && ends[0] != ends[1] {
            self.schedule(time, Event::Queued { hop: 0, ends, way, frame });
        } else {
            self.deliver(time, way, frame);
        }
    }

    fn deliver(&mut self, time: Nanos, way: Way, frame: Vec<u8>) {
        let Faults { scatter, lateness: (share, delay), .. } = self.faults;
        let scatter = if scatter > 0 { self.rng.u64(..scatter) } else { 0 };
        let delay = if self.happens(share) { delay } else { 0 };
        self.schedule(time + scatter + delay, Event::Frame(way, frame));
    }

    fn end_of(&self, switch: usize) -> End {
        switch.checked_sub(self.controllers).map_or(End::Port(switch), End::Host)
    }

    /// Carries a frame between cores, with delay and no other fault.
    pub fn hand_off(&mut self, switch: usize, core: usize, frame: Vec<u8>) {
        self.schedule(self.now + HAND_OFF_LATENCY, Event::Frame(Way::Up { switch, core }, frame));
    }

    pub fn happens(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.f64() < probability
    }
}

fn is_native(frame: &[u8]) -> bool {
    Datagram::in_frame(frame).is_ok_and(|datagram| native::is_native(datagram.payload))
}
