//! Links that lose, damage, repeat, delay and reorder frames, and the queue of what happens next.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use swml_switch::Nanos;

use crate::{
    links::{Links, Shaping},
    scenario::{Host, MS, US, pick},
};

const HAND_OFF_LATENCY: Nanos = 10 * US;
/// A reorder-safe job survives a frame that is 254 calls late. This is one less, since the sender
/// can be a call behind the foremost rank.
const MAX_LATENESS: usize = 253;

/// The shares of frames that suffer each fault. Loss is set for each [`Host`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub duplication: f64,
    pub corruption: f64,
    pub reordering: f64,
    /// Such a frame has a copy that arrives up to [`MAX_LATENESS`] calls later.
    pub straggling: f64,
    /// The longest random delay of a frame. It does not change the order of frames.
    pub jitter: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Rank(usize),
    Core(usize),
}

pub enum Event {
    Frame {
        to: Node,
        bytes: Vec<u8>,
        sent_in_call: usize,
    },
    /// A frame reaches the queue of the first or second shaped link on its way.
    Queued {
        hop: usize,
        from: Node,
        to: Node,
        bytes: Vec<u8>,
    },
    /// A rank or a core gets to run.
    Turn(Node),
}

pub struct Network {
    pub now: Nanos,
    /// The call that the foremost rank is in.
    call: usize,
    faults: Faults,
    links: Option<Links>,
    rng: Rng,
    /// Events are sorted by time, and then by the order in which they were made.
    events: BTreeMap<(Nanos, u64), Event>,
    made: u64,
    last_arrivals: HashMap<(Node, Node), Nanos>,
    /// The copies that straggle, by the call in which they arrive.
    stragglers: HashMap<usize, Vec<Event>>,
}

impl Network {
    pub fn new(faults: Faults, shaping: Option<Shaping>, rng: Rng) -> Self {
        let links = shaping.map(Links::new);
        let (events, last_arrivals, stragglers) = Default::default();
        Self { now: 0, call: 0, faults, links, rng, events, made: 0, last_arrivals, stragglers }
    }

    /// Notes that a rank begins `call`.
    pub fn reach(&mut self, call: usize) {
        self.call = self.call.max(call);
        for frame in self.stragglers.remove(&call).unwrap_or_default() {
            let time = self.now + self.rng.u64(..50 * US + 2 * self.faults.jitter);
            self.schedule(time, frame);
        }
    }

    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let ((time, _), event) = self.events.pop_first()?;
            self.now = time;
            match event {
                Event::Frame { sent_in_call, .. } if self.call > sent_in_call + MAX_LATENESS => {}
                Event::Queued { hop, from, to, bytes } => self.forward(hop, from, to, bytes),
                _ => return Some(event),
            }
        }
    }

    fn forward(&mut self, hop: usize, from: Node, to: Node, bytes: Vec<u8>) {
        let links = self.links.as_mut().unwrap();
        match links.enqueue(self.now, hop, from, to, bytes.len()) {
            Some(time) if hop == 0 => {
                self.schedule(time, Event::Queued { hop: 1, from, to, bytes })
            }
            Some(time) => self.deliver_in_order(time, from, to, bytes),
            None => {}
        }
    }

    pub fn schedule(&mut self, time: Nanos, event: Event) {
        self.made += 1;
        self.events.insert((time, self.made), event);
    }

    /// Carries a frame that leaves at `time` over the link of `host`, in either direction.
    pub fn send(&mut self, time: Nanos, host: &Host, from: Node, to: Node, frame: &[u8]) {
        let loss = if matches!(from, Node::Rank(_)) { host.loss_up } else { host.loss_down };
        let arrival = time + host.latency;
        if self.happens(self.faults.straggling) {
            let any = self.rng.usize(1..MAX_LATENESS);
            let call = self.call + pick(&mut self.rng, [any, MAX_LATENESS]);
            let copy = Event::Frame { to, bytes: frame.to_vec(), sent_in_call: self.call };
            self.stragglers.entry(call).or_default().push(copy);
        }
        for _ in 0..1 + usize::from(self.happens(self.faults.duplication)) {
            let mut bytes = frame.to_vec();
            if self.happens(self.faults.corruption) {
                // The ICRC does not cover the Ethernet header.
                bytes[self.rng.usize(14..frame.len())] ^= 1 << self.rng.u8(..8);
            }
            if self.happens(loss) {
                continue;
            } else if self.happens(self.faults.reordering) {
                let most = pick(&mut self.rng, [100 * US, 5 * MS, 100 * MS]);
                let time = arrival + self.rng.u64(..most);
                self.schedule(time, Event::Frame { to, bytes, sent_in_call: self.call });
            } else if self.links.is_some() {
                self.schedule(arrival, Event::Queued { hop: 0, from, to, bytes });
            } else {
                self.deliver_in_order(arrival, from, to, bytes);
            }
        }
    }

    /// Carries a frame between cores, with delay and no other fault.
    pub fn hand_off(&mut self, time: Nanos, from: usize, to: usize, frame: Vec<u8>) {
        self.deliver_in_order(time + HAND_OFF_LATENCY, Node::Core(from), Node::Core(to), frame);
    }

    fn deliver_in_order(&mut self, earliest: Nanos, from: Node, to: Node, bytes: Vec<u8>) {
        let last = self.last_arrivals.entry((from, to)).or_default();
        *last = (earliest + self.rng.u64(..=self.faults.jitter)).max(*last);
        let time = *last;
        self.schedule(time, Event::Frame { to, bytes, sent_in_call: self.call });
    }

    fn happens(&mut self, probability: f64) -> bool {
        self.rng.f64() < probability
    }
}
