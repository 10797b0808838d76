//! The native protocol's pipeline in memory.

#![allow(unsafe_code)]

use std::{
    hint::black_box,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::{Result, ensure};
use swml_cores::BURST;
use swml_io::{CREDIT, Lane, Lender};
use swml_switch::{
    JobSpec, Layout, MemberSpec, job_key,
    reduce::{mxfp8, reduce},
};
use swml_wire::{
    Datagram, Ethernet, HeaderTemplate, Route, Transport, UdpPorts,
    native::{self, Block, HEADER_LEN, Header, Op, Operation, ValueType},
    switchml,
};

use super::{
    ROUTE, Testbed,
    memory::{Cores, TURN, TURNS, rate_of},
    on_cpu,
    traffic::{Control, GROUP, Lending, RX_RING, Ring, SLOTS, Sink, schedule},
};
use crate::turns::{Comparison, compare};

const WORKERS: u8 = 4;
const DATAGRAM: usize = Ethernet::HEADER_LEN + Datagram::HEADERS_LEN;
const VALUES: usize = DATAGRAM + HEADER_LEN;
/// The check, the key, the slot and the round, which are all that a lap of the ring changes.
const CHANGING: std::ops::Range<usize> = 4..24;

/// Full blocks of one type.
#[derive(Clone, Copy)]
struct Blocks {
    value_type: ValueType,
    payload: usize,
}

impl Blocks {
    fn new(value_type: ValueType, mtu: usize) -> Self {
        Self { value_type, payload: native::payload_within(mtu) }
    }

    fn count(self) -> usize {
        self.value_type.count_within(self.payload)
    }

    fn frame_len(self) -> usize {
        VALUES + self.value_type.wire_len(self.count())
    }

    /// A block whose sums are exact in every type.
    fn multiple(self, factor: u8) -> Vec<u8> {
        let value = |index: usize| f32::from(factor) * (1 << (index % 5)) as f32;
        let values: Vec<_> = (0..self.count()).map(value).collect();
        if self.value_type.is_mxfp8() {
            let mut body = vec![0; self.frame_len() - VALUES];
            mxfp8::encode_f32(&values, &mut body);
            return body;
        }
        let skipped = 4 - self.value_type.wire_size();
        values.iter().flat_map(|value| value.to_le_bytes().into_iter().skip(skipped)).collect()
    }

    fn sink(self, control: Arc<Control>) -> Sink {
        Sink::new(self.frame_len(), VALUES, self.multiple(1 + 2 + 3 + 4), control)
    }
}

/// Requests for two rounds of every slot. A round is never used twice, so each lap renumbers them.
struct Source {
    ring: Ring,
    frame_len: usize,
    /// The oldest frame that has not been renumbered, and how many from there on are lent.
    position: usize,
    lent: usize,
    /// What turns a datagram of this lap into that of the next. A CRC is linear, so that is the
    /// same for all of them.
    difference: [u8; CHANGING.end - CHANGING.start],
    control: Arc<Control>,
}

impl Source {
    fn new(blocks: Blocks, key: u64, control: Arc<Control>) -> Self {
        let frame_len = blocks.frame_len();
        let mut ring = Ring::new(RX_RING, frame_len);
        let operation = Operation::allreduce(blocks.value_type, Op::Sum, u32::MAX.into());
        let values = [1, 2, 3, 4].map(|factor| blocks.multiple(factor));
        for packet in schedule(&Vec::from_iter(0..SLOTS), 0..WORKERS) {
            let route = Route { source_ip: [198, 18, 1, packet.rank].into(), ..ROUTE };
            let ports = UdpPorts { source: 4000, destination: *switchml::PORTS.start() };
            let mut template = HeaderTemplate::new(&route, Transport::Udp);
            let datagram = template.write(ports, ring.next(frame_len));
            datagram[HEADER_LEN..].copy_from_slice(&values[usize::from(packet.rank)]);
            let (rank, slot, round) = (packet.rank, packet.slot, packet.round.into());
            let block = Block { call: 0, index: slot.into(), operation };
            Header { rank, key, slot, round, block, ..Header::default() }.seal(datagram);
        }
        Self { ring, frame_len, position: 0, lent: 0, difference: [0; _], control }
    }

    /// Moves past `count` frames, which will be of two rounds later when they come again.
    fn advance(&mut self, count: usize) {
        for position in self.position..self.position + count {
            if position.is_multiple_of(RX_RING) {
                let round = 2 * (position / RX_RING) as u64;
                let zeros = &[0; native::MAX_PAYLOAD][..self.frame_len - VALUES];
                let of = |round| Header { round, ..Header::default() }.wrap(zeros);
                let (old, new) = (of(round), of(round + 2));
                self.difference = std::array::from_fn(|at| old[CHANGING][at] ^ new[CHANGING][at]);
            }
            let datagram = &mut self.ring.buffer(position % RX_RING, self.frame_len)[DATAGRAM..];
            datagram[CHANGING].iter_mut().zip(self.difference).for_each(|(byte, by)| *byte ^= by);
        }
        self.position += count;
    }

    fn frame(&self, position: usize) -> &[u8] {
        self.ring.get(position % RX_RING, self.frame_len)
    }
}

// SAFETY: a frame is renumbered only when it is taken back.
unsafe impl Lender for Source {
    fn credit(&self) -> usize {
        CREDIT
    }

    fn lend(&mut self, limit: usize, deliver: &mut dyn FnMut(&[&[u8]])) -> usize {
        if !self.control.is_on.load(Relaxed) {
            return 0;
        }
        let first = self.position + self.lent;
        self.ring.deliver(first..first + limit, self.frame_len, deliver);
        self.lent += limit;
        limit
    }

    fn take_back(&mut self, count: usize) {
        self.lent -= count;
        self.advance(count);
    }
}

fn start(testbed: &Testbed, blocks: Blocks) -> Result<Cores> {
    let (key, layout) = (job_key(0, 1), Layout { payload: blocks.payload, slots: SLOTS.into() });
    let members = vec![MemberSpec::udp(ROUTE.source_ip); WORKERS.into()];
    let job = (JobSpec::native(WORKERS, key, layout), members);
    Cores::start(&testbed.cpus[1..], job, blocks.frame_len(), |_, control| {
        let lender = Source::new(blocks, key, control.clone());
        Lane::new(Lending { lender, control: control.clone() }, blocks.sink(control))
    })
}

/// Compares the values a second that the engine sums in each.
pub fn mxfp8_versus_bf16(testbed: &Testbed) -> Result<Comparison> {
    let side = |value_type: ValueType| -> Result<_> {
        let blocks = Blocks::new(value_type, 1500);
        let cores = start(testbed, blocks)?;
        Ok(move || Ok(cores.turn()? * blocks.count() as f64))
    };
    compare(testbed.turns(TURNS), side(ValueType::F32AsMxfp8)?, side(ValueType::Bf16)?)
}

/// Compares the engine with a loop that checks each packet, reduces and seals each slot, and
/// copies each reply. The loop parks nothing, but reads the ranks' values in the ring.
pub fn pipeline(testbed: &Testbed, value_type: ValueType, mtu: usize) -> Result<Comparison> {
    let blocks = Blocks::new(value_type, mtu);
    let (cores, frame_len) = (start(testbed, blocks)?, blocks.frame_len());
    let mut source = Source::new(blocks, job_key(0, 1), Arc::default());
    let mut sink = blocks.sink(Arc::default());
    let (mut result, mut is_intact) = (Ring::new(1, frame_len), true);
    let mut bare_burst = || {
        for position in source.position..source.position + BURST {
            is_intact &= native::is_intact(&source.frame(position)[DATAGRAM..]);
            if position / GROUP % usize::from(WORKERS) + 1 < WORKERS.into() {
                continue;
            }
            let inputs = [3, 2, 1, 0].map(|back| &source.frame(position - back * GROUP)[VALUES..]);
            let result = &mut result.buffer(0, frame_len)[DATAGRAM..];
            reduce(value_type, Op::Sum, &inputs, &mut result[HEADER_LEN..]);
            Header::default().seal(result);
            for _ in 0..WORKERS {
                black_box(&mut sink.ring.next(frame_len)[DATAGRAM..]).copy_from_slice(result);
            }
        }
        source.advance(BURST);
    };
    let mut comparison = compare(
        testbed.turns(TURNS),
        || cores.turn(),
        || on_cpu(testbed.cpus[1], || Ok(rate_of(TURN, &mut bare_burst))),
    )?;
    ensure!(is_intact, "a request failed its check");
    let gigabits = comparison.ours.median * (8 * (frame_len - VALUES)) as f64 / 1e9;
    comparison.note = Some(format!("ours sums {gigabits:.0} Gbit/s of values"));
    Ok(comparison)
}
