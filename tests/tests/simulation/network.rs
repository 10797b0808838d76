//! Links that lose, damage, repeat, delay and reorder frames, and the queue of what happens next.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use fastrand::Rng;

use crate::scenario::pick;

const LATENCY: Duration = Duration::from_micros(10);
/// A reorder-safe job survives a frame that is this many calls late.
const MAX_LATENESS: usize = 100;

/// The shares of frames that suffer each fault.
#[derive(Clone, Copy, Debug)]
pub struct Faults {
    pub loss: f64,
    pub duplication: f64,
    pub corruption: f64,
    pub reordering: f64,
    /// The most that a frame waits behind others, which keeps their order.
    pub jitter: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Rank(usize),
    Core(usize),
}

pub enum Event {
    Frame { to: Node, bytes: Vec<u8>, sent_in_call: usize },
    Wake { rank: usize },
}

pub struct Network {
    pub now: Duration,
    /// The call that the foremost rank is in.
    pub call: usize,
    faults: Faults,
    rng: Rng,
    /// By time, and then by the order in which they were made.
    events: BTreeMap<(Duration, u64), Event>,
    made: u64,
    last_arrivals: HashMap<(Node, Node), Duration>,
}

impl Network {
    pub fn new(faults: Faults, rng: Rng) -> Self {
        let (events, last_arrivals) = Default::default();
        Self { now: Duration::ZERO, call: 0, faults, rng, events, made: 0, last_arrivals }
    }

    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let ((time, _), event) = self.events.pop_first()?;
            self.now = time;
            match event {
                Event::Frame { sent_in_call, .. } if self.call > sent_in_call + MAX_LATENESS => {}
                _ => return Some(event),
            }
        }
    }

    pub fn schedule(&mut self, time: Duration, event: Event) {
        self.made += 1;
        self.events.insert((time, self.made), event);
    }

    /// Over a cable.
    pub fn send(&mut self, from: Node, to: Node, frame: &[u8]) {
        for _ in 0..1 + usize::from(self.happens(self.faults.duplication)) {
            let mut bytes = frame.to_vec();
            if self.happens(self.faults.corruption) {
                // The ICRC does not cover the Ethernet header.
                bytes[self.rng.usize(14..frame.len())] ^= 1 << self.rng.u8(..8);
            }
            if self.happens(self.faults.loss) {
                continue;
            } else if self.happens(self.faults.reordering) {
                let most = Duration::from_micros(pick(&mut self.rng, [100, 5000, 100_000]));
                let time = self.now + LATENCY + most.mul_f64(self.rng.f64());
                self.schedule(time, Event::Frame { to, bytes, sent_in_call: self.call });
            } else {
                self.deliver_in_order(from, to, bytes);
            }
        }
    }

    /// With delay and no other fault, as between cores.
    pub fn deliver_in_order(&mut self, from: Node, to: Node, bytes: Vec<u8>) {
        let unhindered = self.now + LATENCY + self.faults.jitter.mul_f64(self.rng.f64());
        let last = self.last_arrivals.entry((from, to)).or_default();
        *last = unhindered.max(*last);
        let time = *last;
        self.schedule(time, Event::Frame { to, bytes, sent_in_call: self.call });
    }

    fn happens(&mut self, probability: f64) -> bool {
        self.rng.f64() < probability
    }
}
