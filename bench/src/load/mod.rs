//! The load generator: one thread that plays every worker of a job, and checks the sums.
//!
//! It keeps every slot busy. A *round* of a slot begins when all ranks send it a packet, and ends
//! when all have their replies. [`Generator`] does that over any [`DataPath`]: UDP [`Sockets`], or
//! [`Frames`] on a raw port.

mod format;
mod frames;
mod job;
mod named;
pub mod remote;
mod sockets;
mod values;

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use serde::Serialize;
use swml_wire::{MacAddr, Route};

pub use self::{
    format::Format,
    frames::{Frames, Framing},
    job::{Job, Peer},
    sockets::Sockets,
};
use self::{named::Streams, values::Values};

/// The route from the generator to the switch.
pub const ROUTE: Route = Route {
    source_mac: MacAddr::from_u64(0x0200_0000_0001),
    destination_mac: MacAddr::from_u64(0x0200_0000_00fe),
    vlan: None,
    source_ip: Ipv4Addr::new(198, 18, 0, 1),
    destination_ip: Ipv4Addr::new(198, 18, 0, 254),
    dscp: 0,
};

/// How many slots begin their rounds together. Each worker sends its packets for them in one go.
const GROUP: usize = 60;
const SHORTEST_TIMEOUT: Duration = Duration::from_micros(500);
/// Where no loss is planned, a late reply most likely means a peer that was not scheduled.
const LOSSLESS_TIMEOUT: Duration = Duration::from_millis(50);
const GIVE_UP_AFTER: Duration = Duration::from_secs(10);

/// Names one use of one slot by one worker.
#[derive(Clone, Copy)]
pub struct Packet {
    pub rank: u8,
    pub slot: u16,
    pub round: u32,
}

/// How packets reach the peer.
pub trait DataPath {
    /// Queues a packet, whose values `fill` writes. It may not leave until `flush`.
    fn send(&mut self, packet: Packet, fill: impl FnOnce(&mut [u8]));
    fn flush(&mut self) -> Result<()>;
    /// Calls `deliver` with each reply that has arrived, and returns how many packets it read.
    fn receive(&mut self, deliver: impl FnMut(Packet, &[u8])) -> usize;
}

#[derive(Clone, Debug, Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p99: f64,
    pub p99_9: f64,
}

/// Rates count each worker's packet once, when its slot has been answered.
#[derive(Clone, Debug, Serialize)]
pub struct Measurement {
    pub backend: &'static str,
    pub transport: swml_wire::Transport,
    pub payload: usize,
    pub workers: u8,
    pub in_flight: usize,
    pub loss: f64,
    pub mpps: f64,
    /// The rate of payload into the switch. As much comes out.
    pub gbit_per_second: f64,
    /// The rate at which each worker gets sums.
    pub elements_per_second: f64,
    pub ns_per_packet: f64,
    /// The time from a slot's first request to its last reply.
    pub latency_us: Latency,
    /// The share of its time that the generator waited. Near 0, it and not the peer sets the rate.
    pub generator_idle: f64,
}

#[derive(Clone, Copy)]
struct Slot {
    round: u32,
    /// A bit for each rank that has no reply yet.
    unanswered: u128,
    began: Instant,
    last_sent: Instant,
}

pub struct Generator<P> {
    pub path: P,
    job: Job,
    _streams: Option<Streams>,
    values: Values,
    slots: Vec<Slot>,
    /// Slots to begin the next round on.
    ready: Vec<u16>,
    random: fastrand::Rng,
    /// The smoothed time of rounds that needed no retransmission.
    round_trip: Duration,
    latencies: Histogram<u64>,
}

impl<P: DataPath> Generator<P> {
    pub fn new(path: P, job: Job) -> Self {
        let now = Instant::now();
        let unused = Slot { round: u32::MAX, unanswered: 0, began: now, last_sent: now };
        Self {
            path,
            job,
            _streams: None,
            values: Values::new(&job),
            slots: vec![unused; job.slots.into()],
            ready: (0..job.slots).collect(),
            random: fastrand::Rng::with_seed(1),
            round_trip: Duration::from_millis(5),
            latencies: Histogram::new_with_max(u64::MAX / 2, 2).expect("valid bounds"),
        }
    }

    /// Keeps every slot busy for `duration`, and then waits for the last replies.
    pub fn run(&mut self, duration: Duration) -> Result<Measurement> {
        self.latencies.reset();
        let start = Instant::now();
        let (mut now, mut next_check, mut last_result) = (start, start, (0, start));
        let (mut idle, mut counted) = (Duration::ZERO, (0, start));
        while now < start + duration || self.ready.len() < self.slots.len() {
            let is_on = now < start + duration;
            let sent = if is_on { self.begin_rounds(now) } else { 0 };
            if now >= next_check {
                self.retransmit(now);
                next_check = now + SHORTEST_TIMEOUT / 2;
            }
            self.path.flush()?;
            let received = self.receive()?;

            let began = std::mem::replace(&mut now, Instant::now());
            if self.latencies.len() > last_result.0 {
                last_result = (self.latencies.len(), now);
            }
            if is_on {
                idle += if sent + received == 0 { now - began } else { Duration::ZERO };
                counted = (self.latencies.len(), now);
            }
            ensure!(
                now - last_result.1 < GIVE_UP_AFTER,
                "no slot got all of its replies, with a right CRC where they have one, for {GIVE_UP_AFTER:?}: see `swml show drops`"
            );
        }
        Ok(self.measurement(counted.0, counted.1 - start, idle))
    }

    fn begin_rounds(&mut self, now: Instant) -> usize {
        // A small group comes back as a small group, so after one delay the rate would never
        // recover.
        if self.ready.len() < GROUP.min(self.slots.len() / 4) {
            return 0;
        }
        let mut group = [0; GROUP];
        let count = self.ready.len().min(GROUP);
        let group = &mut group[..count];
        group.iter_mut().zip(self.ready.drain(..count)).for_each(|(place, slot)| *place = slot);
        for &number in &*group {
            let slot = &mut self.slots[usize::from(number)];
            let unanswered = u128::MAX >> (128 - self.job.workers);
            *slot =
                Slot { round: slot.round.wrapping_add(1), unanswered, began: now, last_sent: now };
        }
        for rank in 0..self.job.workers {
            group.iter().for_each(|&slot| self.send(rank, slot));
        }
        group.len()
    }

    fn retransmit(&mut self, now: Instant) {
        let shortest = if self.job.loss > 0.0 { SHORTEST_TIMEOUT } else { LOSSLESS_TIMEOUT };
        let timeout = (3 * self.round_trip).max(shortest);
        let mut overdue = Vec::new();
        for (number, slot) in (0..).zip(&mut self.slots) {
            // Backing off keeps a peer that has paused from being buried in copies.
            let wait = timeout.max(slot.last_sent - slot.began);
            if slot.unanswered != 0 && now - slot.last_sent > wait {
                slot.last_sent = now;
                overdue.push((number, slot.unanswered));
            }
        }
        for rank in 0..self.job.workers {
            let owed = overdue.iter().filter(|(_, unanswered)| unanswered >> rank & 1 != 0);
            owed.for_each(|&(number, _)| self.send(rank, number));
        }
    }

    fn send(&mut self, rank: u8, slot: u16) {
        if self.job.loss > 0.0 && self.random.f64() < self.job.loss {
            return;
        }
        let packet = Packet { rank, slot, round: self.slots[usize::from(slot)].round };
        self.path.send(packet, |room| self.values.write(packet, u32::from(rank) + 1, room));
    }

    fn receive(&mut self) -> Result<usize> {
        let Self { path, job, values, slots, ready, random, .. } = self;
        let (already_ready, mut wrong) = (ready.len(), None);
        let received = path.receive(|packet, body| {
            let Some(slot) = slots.get_mut(usize::from(packet.slot)) else { return };
            let bit = 1 << (packet.rank % 128);
            let is_lost = job.loss > 0.0 && random.f64() < job.loss;
            // A RoCE reply has only 16 bits of its round.
            let packet = Packet { round: packet.round & 0xffff, ..packet };
            if is_lost || packet.round != slot.round & 0xffff || slot.unanswered & bit == 0 {
                return;
            }
            let factor = match job.peer {
                Peer::Switch => job.sum_factor(),
                Peer::Echo => u32::from(packet.rank) + 1,
            };
            if body.len() != job.format.payload() || !values.are_in(packet, factor, body) {
                wrong = Some(packet.slot);
            }
            slot.unanswered &= !bit;
            if slot.unanswered == 0 {
                ready.push(packet.slot);
            }
        });
        ensure!(wrong.is_none(), "a wrong sum came back for slot {}", wrong.unwrap_or_default());

        let now = Instant::now();
        for &number in &self.ready[already_ready..] {
            let slot = self.slots[usize::from(number)];
            self.latencies.saturating_record((now - slot.began).as_nanos() as u64);
            if slot.last_sent == slot.began {
                self.round_trip = (self.round_trip * 63 + (now - slot.began)) / 64;
            }
        }
        Ok(received)
    }

    fn measurement(&self, rounds: u64, elapsed: Duration, idle: Duration) -> Measurement {
        let job = &self.job;
        let round_rate = rounds as f64 / elapsed.as_secs_f64();
        let packet_rate = round_rate * f64::from(job.workers);
        let micros = |quantile| self.latencies.value_at_quantile(quantile) as f64 / 1e3;
        Measurement {
            backend: job.backend,
            transport: job.transport,
            payload: job.format.payload(),
            workers: job.workers,
            in_flight: usize::from(job.slots) * usize::from(job.workers),
            loss: job.loss,
            mpps: packet_rate / 1e6,
            gbit_per_second: packet_rate * job.format.payload() as f64 * 8.0 / 1e9,
            elements_per_second: round_rate * (job.format.payload() / 4) as f64,
            ns_per_packet: 1e9 / packet_rate,
            latency_us: Latency { p50: micros(0.5), p99: micros(0.99), p99_9: micros(0.999) },
            generator_idle: idle.as_secs_f64() / elapsed.as_secs_f64(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends every packet straight back.
    #[derive(Default)]
    struct Echo(Vec<(Packet, Vec<u8>)>);

    impl DataPath for Echo {
        fn send(&mut self, packet: Packet, fill: impl FnOnce(&mut [u8])) {
            let mut values = vec![0; 1024];
            fill(&mut values);
            self.0.push((packet, values));
        }

        fn flush(&mut self) -> Result<()> {
            Ok(())
        }

        fn receive(&mut self, mut deliver: impl FnMut(Packet, &[u8])) -> usize {
            self.0.drain(..).map(|(packet, values)| deliver(packet, &values)).count()
        }
    }

    #[test]
    fn an_echo_passes_as_an_echo_despite_loss_and_fails_as_a_switch() {
        let run = |peer| {
            let job = Job { peer, loss: 0.1, ..Job::new("memory", 4) };
            Generator::new(Echo::default(), job).run(Duration::from_millis(20))
        };
        assert!(run(Peer::Echo).unwrap().mpps > 0.0);
        assert!(run(Peer::Switch).unwrap_err().to_string().contains("wrong sum"));
    }
}
