//! A port in memory whose receive ring is never empty. Like DPDK's, it lends its frames, and sends
//! one body behind several heads.

#![allow(unsafe_code)]

use std::{
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use arrayvec::ArrayVec;
use nix::sys::eventfd::EventFd;
use swml_cores::BURST;
use swml_io::{CREDIT, Head, Lender, Receiver, SHORTEST_BODY, Transmitter};
use swml_switch::{JobSpec, MemberSpec, QueuePairSpec};
use swml_wire::{Burst, PayloadSize, Transport, icrc, switchml};

use super::ROUTE;
use crate::load::{Framing, Packet};

pub const SLOTS: u16 = 512;
/// Each worker sends this many slots before the next does.
pub const GROUP: usize = 32;
/// The receive ring holds both sets of every slot from four workers.
pub const RX_RING: usize = 4096;
const TX_RING: usize = 512;

/// The kind of job that the traffic belongs to.
#[derive(Clone, Copy)]
pub struct Shape {
    pub transport: Transport,
    pub size: PayloadSize,
    /// The number of workers, which is a multiple of four.
    pub workers: u8,
}

impl Shape {
    pub fn new(transport: Transport, bytes: usize, workers: u8) -> Self {
        Self { transport, size: PayloadSize::from_bytes(bytes).expect("a payload size"), workers }
    }

    /// Each rank has an address of its own, as stock workers do.
    fn member(&self, rank: u8) -> MemberSpec {
        let queues = if self.transport == Transport::Roce { SLOTS.into() } else { 0 };
        let queue_pairs = vec![Some(QueuePairSpec { qpn: 0x100, psn: 0 }); queues];
        MemberSpec { queue_pairs, ..MemberSpec::udp([198, 18, 1, rank]) }
    }

    pub fn job(&self) -> (JobSpec, Vec<MemberSpec>) {
        let mut spec = match self.transport {
            Transport::Udp => JobSpec::udp(self.workers, Some(self.size), false),
            Transport::Roce => JobSpec::roce(self.workers, self.size, 1, SLOTS.into(), false),
        };
        // The daemon has this on for stock workers. Its filter of late copies would drop these
        // frames, which repeat.
        spec.filters_stale = true;
        (spec, (0..self.workers).map(|rank| self.member(rank)).collect())
    }

    fn framing(&self, rank: u8) -> Framing {
        let route = swml_wire::Route { source_ip: [198, 18, 1, rank].into(), ..ROUTE };
        Framing::new(&route, self.transport, self.size)
    }

    pub fn frame_len(&self) -> usize {
        self.framing(0).frame_len()
    }

    /// Where a frame has its values.
    pub fn values(&self) -> Range<usize> {
        let end = self.frame_len() - if self.transport == Transport::Roce { icrc::LEN } else { 0 };
        end - self.size.bytes()..end
    }

    pub fn sink(&self, control: Arc<Control>) -> Sink {
        let expected = self.multiple(u32::from(self.workers / 4) * (1 + 2 + 3 + 4));
        Sink::new(self.frame_len(), self.values().start, expected, control)
    }

    fn multiple(&self, factor: u32) -> Vec<u8> {
        let value = |index: u32| index.wrapping_mul(0x9e37_79b9).wrapping_mul(factor).to_be_bytes();
        (1..=self.size.elements() as u32).flat_map(value).collect()
    }
}

/// Two rounds of each of `slots`, after which the traffic repeats.
pub fn schedule(slots: &[u16], ranks: impl Iterator<Item = u8> + Clone) -> Vec<Packet> {
    let mut packets = Vec::new();
    for round in 0..2 {
        for group in slots.chunks(GROUP) {
            for rank in ranks.clone() {
                packets.extend(group.iter().map(|&slot| Packet { rank, slot, round }));
            }
        }
    }
    packets
}

/// Buffers that start on cache lines, used in turn.
pub struct Ring {
    bytes: Vec<u8>,
    start: usize,
    stride: usize,
    end: usize,
    next: usize,
}

impl Ring {
    pub fn new(buffers: usize, len: usize) -> Self {
        let stride = len.next_multiple_of(64);
        let bytes = vec![0; buffers * stride + 64];
        let start = bytes.as_ptr().align_offset(64);
        Self { bytes, start, stride, end: start + buffers * stride, next: start }
    }

    #[inline(always)]
    pub fn next(&mut self, len: usize) -> &mut [u8] {
        let at = self.next;
        self.next = if at + self.stride == self.end { self.start } else { at + self.stride };
        &mut self.bytes[at..at + len]
    }

    #[inline(always)]
    pub fn buffer(&mut self, index: usize, len: usize) -> &mut [u8] {
        &mut self.bytes[self.start + index * self.stride..][..len]
    }

    #[inline(always)]
    pub fn get(&self, index: usize, len: usize) -> &[u8] {
        &self.bytes[self.start + index * self.stride..][..len]
    }

    /// Delivers frames of a receive ring, as a back end does.
    pub fn deliver(&self, positions: Range<usize>, len: usize, deliver: &mut dyn FnMut(&[&[u8]])) {
        let mut frames = ArrayVec::<_, BURST>::new();
        frames.extend(positions.map(|position| self.get(position % RX_RING, len)));
        deliver(&frames);
    }

    fn latest(&self) -> &[u8] {
        let after = if self.next == self.start { self.end } else { self.next };
        &self.bytes[after - self.stride..after]
    }
}

/// What the measuring thread shares with the ports.
pub struct Control {
    pub is_on: AtomicBool,
    pub checked_sums: AtomicU64,
    pub wrong_sums: AtomicU64,
    silence: EventFd,
}

impl Default for Control {
    fn default() -> Self {
        let (is_on, checked_sums, wrong_sums) = Default::default();
        let silence = EventFd::new().expect("a free descriptor");
        Self { is_on, checked_sums, wrong_sums, silence }
    }
}

/// It repeats prepared requests.
pub struct Source {
    pub ring: Ring,
    frame_len: usize,
    pub schedule: Vec<Packet>,
    position: usize,
    is_readdressed: bool,
    control: Arc<Control>,
}

impl Source {
    /// With `is_readdressed`, UDP headers are rewritten as the ring goes round, so that it can
    /// serve a schedule longer than itself, whose length must be a power of two.
    pub fn new(
        shape: Shape,
        schedule: Vec<Packet>,
        is_readdressed: bool,
        control: Arc<Control>,
    ) -> Self {
        let frame_len = shape.frame_len();
        let mut ring = Ring::new(RX_RING, frame_len);
        for &packet in schedule.iter().cycle().take(RX_RING) {
            let values = shape.multiple(u32::from(packet.rank % 4) + 1);
            shape.framing(packet.rank).write(packet, packet.round, ring.next(frame_len), |room| {
                room.copy_from_slice(&values)
            });
        }
        Self { ring, frame_len, schedule, position: 0, is_readdressed, control }
    }

    fn readdress(&mut self, count: usize) {
        const RANK: usize = 29;
        const POOL_INDEX: usize = 14 + switchml::OVERHEAD - 4;
        for position in self.position..self.position + count {
            let Packet { rank, slot, round } = self.schedule[position & (self.schedule.len() - 1)];
            let frame = self.ring.buffer(position % RX_RING, self.frame_len);
            frame[RANK] = rank;
            frame[POOL_INDEX..][..2].copy_from_slice(&((round as u16) << 15 | slot).to_be_bytes());
        }
    }
}

// SAFETY: a frame is rewritten only a whole ring later, which is more than the credit.
unsafe impl Lender for Source {
    fn credit(&self) -> usize {
        CREDIT
    }

    fn lend(&mut self, limit: usize, deliver: &mut dyn FnMut(&[&[u8]])) -> usize {
        if !self.control.is_on.load(Relaxed) {
            return 0;
        }
        if self.is_readdressed {
            self.readdress(limit);
        }
        self.ring.deliver(self.position..self.position + limit, self.frame_len, deliver);
        self.position += limit;
        limit
    }

    fn take_back(&mut self, _: usize) {}
}

/// The receiver of a port whose frames come from `lender`.
pub struct Lending<L> {
    pub lender: L,
    pub control: Arc<Control>,
}

impl<L: Lender + Send> Receiver for Lending<L> {
    fn receive_bursts(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize {
        let count = self.lender.lend(limit, &mut |frames| deliver(Burst::Frames(frames)));
        self.lender.take_back(count);
        count
    }

    /// This is never signalled. Without it an idle core would keep waking, in the baseline's turn.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.control.silence.as_fd()]
    }

    fn lender(&mut self) -> Option<&mut dyn Lender> {
        Some(&mut self.lender)
    }
}

/// The port's transmitter, which checks the latest reply now and then.
pub struct Sink {
    pub ring: Ring,
    heads: Ring,
    /// They last for as many frames as `ring` does, if there are four workers.
    bodies: Ring,
    /// The length of the latest head, if there has been one.
    head_len: Option<usize>,
    start: usize,
    expected: Vec<u8>,
    unchecked: usize,
    control: Arc<Control>,
}

impl Sink {
    const CHECK_EVERY: usize = 4096;

    /// Each reply must have `expected` from the byte `start` on.
    pub fn new(frame_len: usize, start: usize, expected: Vec<u8>, control: Arc<Control>) -> Self {
        let ring = Ring::new(TX_RING, frame_len);
        let (heads, bodies) =
            (Ring::new(TX_RING, size_of::<Head>()), Ring::new(TX_RING / 4, frame_len));
        Self { ring, heads, bodies, head_len: None, start, expected, unchecked: 0, control }
    }
}

impl Transmitter for Sink {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        self.unchecked += 1;
        Some(self.ring.next(len))
    }

    fn shortest_body(&self) -> Option<usize> {
        Some(SHORTEST_BODY)
    }

    fn reserve_body(&mut self, len: usize) -> Option<&mut [u8]> {
        Some(self.bodies.next(len))
    }

    fn reserve_head(&mut self, len: usize) -> Option<&mut Head> {
        (self.unchecked, self.head_len) = (self.unchecked + 1, Some(len));
        self.heads.next(size_of::<Head>()).first_chunk_mut()
    }

    fn flush(&mut self) -> bool {
        if self.unchecked >= Self::CHECK_EVERY {
            self.unchecked = 0;
            let values = match self.head_len {
                Some(len) => &self.bodies.latest()[self.start - len..],
                None => &self.ring.latest()[self.start..],
            };
            let is_right = values.starts_with(&self.expected);
            let count =
                if is_right { &self.control.checked_sums } else { &self.control.wrong_sums };
            count.fetch_add(1, Relaxed);
        }
        false
    }
}
