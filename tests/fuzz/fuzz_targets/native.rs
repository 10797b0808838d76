//! Real exchanges and two cores, with a network that the input runs: it picks which packet arrives
//! next, how often, and with what damage. Most damaged packets get a good check again.
//!
//! Until such a forgery has been let in, every result must be right and no rank may fail. With
//! forgeries too, a rank gets each block once, at its length. No reply is longer than its request,
//! but for an all-gather's result to an address that has shown its ticket.
#![no_main]

#[path = "../../../engine/switch/tests/pipeline/outbox.rs"]
mod outbox;

use std::{cell::RefCell, collections::BTreeSet, net::Ipv4Addr, time::Duration};

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use outbox::Outbox;
use swml_switch::{
    Change, JobSpec, Layout, MemberSpec, Pipeline, Settings, Steering, Verdict, reduce::reduce,
};
use swml_wire::{
    Datagram, HeaderTemplate, MacAddr, Route, Transport, UdpPorts,
    native::{self, Block, HEADER_LEN, Header, Kind, Op, Operation, Pattern, ValueType},
    roce, switchml,
};
use swml_worker_core::native::{Exchange, Plan, Thread};

const MAC: MacAddr = MacAddr::from_u64(0x0200_0000_00fe);
const IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 254);
const WORKERS: u8 = 2;
const LAYOUT: Layout = Layout { payload: native::MIN_PAYLOAD, slots: 3 };
const STRIPE: usize = 2;
/// Its low bits are those of job 0.
const KEY: u64 = 7 << 16;
const CHECK: std::ops::Range<usize> = 4..8;

#[derive(Arbitrary, Debug)]
enum Step {
    Call {
        pattern: u8,
        value_type: u8,
        op: u8,
        len: u8,
    },
    Wait {
        micros: u16,
    },
    Depart {
        rank: u8,
    },
    /// `age` counts back from the newest packet. A packet stays, so that it can arrive again.
    Deliver {
        age: u8,
        damage: Option<Damage>,
    },
}

#[derive(Arbitrary, Debug)]
struct Damage {
    /// Offsets into the header or just past it, and their new bytes.
    bytes: [Option<(u8, u8)>; 3],
    resize: Option<u8>,
    /// Gives the body the length that the damaged header asks for.
    fits_body: bool,
    keeps_bad_check: bool,
    in_roce_send: bool,
}

impl Damage {
    fn apply(&self, datagram: &mut Vec<u8>) {
        datagram.resize(self.resize.map_or(datagram.len(), usize::from), 0);
        for &(at, value) in self.bytes.iter().flatten() {
            datagram
                .get_mut(usize::from(at) % (HEADER_LEN + 8))
                .into_iter()
                .for_each(|byte| *byte = value);
        }
        if let Some((header, _)) = Header::parse(datagram).filter(|_| self.fits_body) {
            let Block { index, operation, .. } = header.block;
            let len = match header.kind {
                Kind::Request | Kind::Ticket => size_of::<native::Ticket>(),
                Kind::Receipt => 0,
                _ => operation.block_len(index, LAYOUT.payload),
            };
            datagram.resize(HEADER_LEN + len, 0);
        }
        // `Header::seal` could not write a header that does not parse.
        if !self.keeps_bad_check && datagram.len() >= CHECK.end {
            datagram[CHECK].fill(0);
            let check = crc32fast::hash(datagram);
            datagram[CHECK].copy_from_slice(&check.to_le_bytes());
        }
    }
}

#[derive(Clone)]
struct Packet {
    rank: u8,
    is_for_switch: bool,
    datagram: Vec<u8>,
}

struct World<'a> {
    cores: &'a mut [Pipeline; 2],
    /// An exchange that has failed must not be used again.
    ranks: Vec<Option<Exchange>>,
    calls: Vec<Operation>,
    packets: Vec<Packet>,
    /// The rank, the call and the block of each result so far.
    results: BTreeSet<(u8, u32, u32)>,
    /// The tickets that each address has been sent, and the addresses that have sent one back.
    tickets: BTreeSet<(u8, Vec<u8>)>,
    proven: BTreeSet<u8>,
    now: Duration,
    has_forgery: bool,
    has_departure: bool,
}

/// Every byte of a rank's block is the same, and makes a finite value of any type.
fn byte(rank: u8, block: Block) -> u8 {
    (block.call + 5 * block.index) as u8 % 32 + 32 * rank
}

fn worker_ip(rank: u8) -> Ipv4Addr {
    Ipv4Addr::new(198, 18, 0, rank)
}

fn steering(core: usize) -> Steering {
    Steering { core, cores: 2, stripe: STRIPE }
}

thread_local! {
    /// Making a pipeline takes longer than most runs, so each run only replaces the job.
    static CORES: RefCell<[Pipeline; 2]> = RefCell::new([0, 1].map(|core| {
        Pipeline::new(Settings { steering: steering(core), ..Settings::new(MAC, IP) })
    }));
}

impl<'a> World<'a> {
    fn new(cores: &'a mut [Pipeline; 2]) -> Self {
        let members: Vec<_> = (0..WORKERS).map(|rank| MemberSpec::udp(worker_ip(rank))).collect();
        let spec = JobSpec::native(WORKERS, KEY, LAYOUT);
        for change in Change::whole_job(&spec, &members) {
            for (core, pipeline) in cores.iter_mut().enumerate() {
                pipeline.apply(&mut change.prepare(steering(core)).unwrap());
            }
        }
        let exchange = |rank| {
            let (Layout { payload, slots }, workers) = (LAYOUT, WORKERS.into());
            let plan = Plan {
                key: KEY,
                rank,
                workers,
                payload,
                slots,
                buffer: slots,
                run: STRIPE,
                is_own: false,
                thread: Thread::ONLY,
                first_round: 0,
                first_slot: 0,
            };
            Some(Exchange::new(plan))
        };
        let ranks = (0..WORKERS).map(exchange).collect();
        let (calls, packets, results, tickets, proven, now, has_forgery, has_departure) =
            Default::default();
        Self {
            cores,
            ranks,
            calls,
            packets,
            results,
            tickets,
            proven,
            now,
            has_forgery,
            has_departure,
        }
    }

    fn take(&mut self, step: &Step) {
        match *step {
            Step::Call { pattern, value_type, op, len } => {
                let ranks = WORKERS.into();
                let patterns =
                    [Pattern::Allreduce, Pattern::ReduceScatter(ranks), Pattern::AllGather(ranks)];
                let pattern = patterns[usize::from(pattern) % patterns.len()];
                let value_type = ValueType::ALL[usize::from(value_type) % ValueType::ALL.len()];
                let op = Op::ALL[usize::from(op) % Op::ALL.len()];
                let operation = Operation { pattern, value_type, op, len: len.into() };
                if operation.is_defined() {
                    let blocks = 0..operation.blocks(LAYOUT.payload) as u32;
                    for exchange in self.ranks.iter_mut().flatten() {
                        exchange.submit(self.calls.len() as u32, operation, blocks.clone());
                    }
                    self.calls.push(operation);
                }
            }
            Step::Wait { micros } => self.now += Duration::from_micros(micros.into()),
            Step::Depart { rank } => {
                self.has_departure = true;
                let exchange = &mut self.ranks[usize::from(rank % WORKERS)];
                exchange.iter_mut().for_each(|exchange| exchange.note_departure(self.now));
            }
            Step::Deliver { age, ref damage } => {
                let Some(age) = usize::from(age).checked_rem(self.packets.len()) else { return };
                let sound = &self.packets[self.packets.len() - 1 - age];
                let mut packet = sound.clone();
                damage.iter().for_each(|damage| damage.apply(&mut packet.datagram));
                self.has_forgery |=
                    packet.datagram != sound.datagram && native::is_intact(&packet.datagram);
                if packet.is_for_switch {
                    self.switch_receives(
                        &packet,
                        damage.as_ref().is_some_and(|it| it.in_roce_send),
                    );
                } else {
                    self.rank_receives(&packet);
                }
            }
        }
    }

    fn transmit(&mut self) {
        for (rank, exchange) in (0..).zip(&mut self.ranks) {
            let Some(exchange) = exchange else { continue };
            exchange.tick(self.now);
            while let Some(transmit) = exchange.poll_transmit(self.now) {
                let body = match transmit.header.kind {
                    Kind::Data => vec![byte(rank, transmit.header.block); transmit.len],
                    Kind::Request => exchange.ticket().to_vec(),
                    _ => vec![0; transmit.len],
                };
                let datagram = transmit.header.wrap(&body);
                self.packets.push(Packet { rank, is_for_switch: true, datagram });
            }
        }
    }

    fn switch_receives(&mut self, packet: &Packet, in_roce_send: bool) {
        let (frame, mut outbox) = (frame_of(packet, in_roce_send), Outbox::default());
        let mut verdict = self.cores[0].process(0, &frame, &mut outbox);
        if let Some(owner) = outbox.handed_to {
            verdict = self.cores[owner].process(0, &frame, &mut outbox);
        }
        let may_be_answered = !verdict.is_drop() || verdict == Verdict::CallMismatch;
        assert!(may_be_answered || outbox.sent.is_empty(), "{verdict:?} was answered");
        assert!(verdict.is_drop() || native::is_intact(&packet.datagram), "damage was let in");
        if let Some((Header { kind: Kind::Request, .. }, body)) = Header::parse(&packet.datagram)
            && self.tickets.contains(&(packet.rank, body.into()))
        {
            self.proven.insert(packet.rank);
        }
        for (_, reply) in &outbox.sent {
            if in_roce_send {
                assert!(reply.len() <= frame.len(), "{verdict:?}");
                continue;
            }
            let Datagram { destination, payload, .. } = Datagram::in_frame(reply).unwrap();
            assert!(native::is_intact(payload));
            let (rank, (header, body)) = (destination.octets()[3], Header::parse(payload).unwrap());
            let is_earned = header.kind == Kind::Result
                && header.block.operation.pattern.is_gather()
                && self.proven.contains(&rank);
            assert!(is_earned || reply.len() <= frame.len(), "{verdict:?}");
            if header.kind == Kind::Ticket {
                self.tickets.insert((rank, body.into()));
            }
            self.packets.push(Packet { rank, is_for_switch: false, datagram: payload.into() });
        }
    }

    fn rank_receives(&mut self, &Packet { rank, ref datagram, .. }: &Packet) {
        let Some(exchange) = &mut self.ranks[usize::from(rank)] else { return };
        let outcome = exchange.handle(datagram, self.now);
        assert!(outcome == Ok(None) || native::is_intact(datagram), "damage was let in");
        match outcome {
            Ok(None) => {}
            Ok(Some((block, values))) => {
                let operation = self.calls[block.call as usize];
                assert!(self.results.insert((rank, block.call, block.index)), "a second result");
                let Operation { pattern, value_type, op, .. } = operation;
                let owner = operation.segment_of(block.index);
                let len = match pattern.gets_values(owner == rank.into()) {
                    true => operation.block_len(block.index, LAYOUT.payload),
                    false => 0,
                };
                assert_eq!(values.len(), len);
                let inputs = [0, 1].map(|rank| vec![byte(rank, block); len]);
                let mut expected = inputs[owner].clone();
                if !pattern.is_gather() {
                    reduce(value_type, op, &[&inputs[0], &inputs[1]], &mut expected);
                }
                assert!(self.has_forgery || values == expected, "a wrong result");
            }
            Err(failure) => {
                assert!(self.has_forgery || self.has_departure, "{failure:?}");
                self.ranks[usize::from(rank)] = None;
            }
        }
    }
}

fn frame_of(Packet { rank, datagram, .. }: &Packet, in_roce_send: bool) -> Vec<u8> {
    let route = Route {
        source_mac: MacAddr::from_u64(0x0200_0000_0000 | u64::from(*rank)),
        destination_mac: MAC,
        vlan: None,
        source_ip: worker_ip(*rank),
        destination_ip: IP,
        dscp: 0,
    };
    let mut template = HeaderTemplate::new(&route, Transport::Roce);
    if !in_roce_send {
        // A template needs four bytes of payload.
        let mut payload = datagram.clone();
        payload.resize(payload.len().max(4), 0);
        return template
            .wrap(UdpPorts { source: 1, destination: *switchml::PORTS.start() }, &payload);
    }
    let mut frame = vec![0; template.frame_len(roce::send::OVERHEAD + datagram.len())];
    let ports = UdpPorts { source: 1, destination: roce::PORT };
    roce::send::write(&mut template, ports, 0, &mut frame, |body| body.copy_from_slice(datagram));
    frame
}

fuzz_target!(|steps: Vec<Step>| {
    CORES.with_borrow_mut(|cores| {
        let mut world = World::new(cores);
        for step in &steps {
            world.take(step);
            world.transmit();
        }
    });
});
