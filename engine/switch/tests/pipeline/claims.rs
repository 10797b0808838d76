//! Every short order of events at a slot that holds lent packets, some of which are damaged.
//!
//! A second pipeline gets copies of only the intact ones. Both must send the very same replies.

#![allow(unsafe_code)]

use swml_switch::{
    Change, JobSpec, Layout, MemberSpec, Pipeline, Settings, Steering, Verdict, job_key,
    observe::Observer,
};
use swml_wire::{
    Burst, Transport, UdpPorts,
    native::{self, Block, Feedback, Header, Kind, Op, Operation, Pattern, Signal, ValueType},
};

use crate::{
    outbox::Outbox,
    rig::{SWITCH_IP, SWITCH_MAC, ip, template},
};

const LAYOUT: Layout = Layout { payload: 264, slots: 1024 };
/// Damaged packets come from a port of their own, which must get no reply.
const PORTS: [u16; 2] = [4000, 4001];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Lent,
    Copied,
    OtherCall,
    LastRoundAgain,
    Query,
    Recall,
    Damaged(Damage),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    Value,
    Block,
    Feedback,
    Owner,
    /// The last round's data has become this one's.
    Round,
    Length,
}

fn events(workers: u8) -> Vec<(u8, Event)> {
    use {Damage::*, Event::*};
    let damaged = [Value, Block, Feedback, Owner, Round, Length].map(Damaged);
    let all = [Lent, Copied, OtherCall, LastRoundAgain, Query].into_iter().chain(damaged);
    let by_rank = all.flat_map(|event| (0..workers).map(move |rank| (rank, event)));
    by_rank.chain([(0, Recall)]).collect()
}

struct Pair {
    workers: u8,
    pattern: Pattern,
    lending: Pipeline,
    reference: Pipeline,
    /// The frame of each loan, which is wiped once the pipeline no longer needs it.
    loans: Vec<Vec<u8>>,
    wiped: usize,
    damaged: u64,
    has_held_damage: bool,
    slot: u16,
}

impl Pair {
    fn new(workers: u8, pattern: Pattern) -> Self {
        let pipeline = || {
            let mut pipeline = Pipeline::new(Settings::new(SWITCH_MAC, SWITCH_IP));
            let members = Vec::from_iter((0..workers).map(|rank| MemberSpec::udp(ip(rank))));
            for change in
                Change::whole_job(&JobSpec::native(workers, job_key(0, 7), LAYOUT), &members)
            {
                pipeline.apply(&mut change.prepare(Steering::ONE_CORE).unwrap());
            }
            pipeline.observer = Some(Observer::new(32 * LAYOUT.slots, 1));
            pipeline
        };
        let (lending, reference, loans) = (pipeline(), pipeline(), Vec::new());
        let mut pair = Self {
            workers,
            pattern,
            lending,
            reference,
            loans,
            wiped: 0,
            damaged: 0,
            has_held_damage: false,
            slot: 0,
        };
        // Only the packets of a known flow are held, and each length is a flow of its own.
        for rank in 0..workers {
            let header = Header { slot: u16::MAX, ..pair.header(rank, 0) };
            for (port, cut) in [(PORTS[0], 0), (PORTS[1], 0), (PORTS[1], 4)] {
                let datagram = header.wrap(&[0; LAYOUT.payload][cut..]);
                pair.deliver(&frame(rank, port, &datagram), false, true, &[]);
            }
        }
        pair
    }

    fn header(&self, rank: u8, round: u64) -> Header {
        let operation = Operation {
            pattern: self.pattern,
            ..Operation::allreduce(ValueType::F32, Op::Sum, 999)
        };
        let (block, feedback) = (
            Block { call: round as u32, index: 0, operation },
            Feedback::new(Signal::Clear, 1 << rank),
        );
        let is_owner = self.pattern.has_owners() && rank == 1;
        Header {
            rank,
            key: job_key(0, 7),
            slot: self.slot,
            round,
            block,
            feedback,
            is_owner,
            ..Header::default()
        }
    }

    fn deliver(&mut self, frame: &[u8], is_lent: bool, is_intact: bool, history: &[(u8, Event)]) {
        let (mut got, mut expected) = (Outbox::default(), Outbox::default());
        let loan = is_lent.then_some(self.loans.len() as u64);
        let lent = &self.loans.push_mut(frame.to_vec())[..];
        // SAFETY: `wipe` asks before it changes a frame.
        unsafe { self.lending.process_lent(0, Burst::Frames(&[lent]), loan, &mut got) };
        if is_intact {
            self.reference.process(0, frame, &mut expected);
        }
        self.damaged += u64::from(!is_intact);
        assert!(got.sent == expected.sent, "the replies differ after {history:?}");
        self.wipe();
    }

    fn wipe(&mut self) {
        let needed = self.lending.oldest_loan().map_or(self.loans.len(), |loan| loan as usize);
        self.loans[self.wiped..needed].iter_mut().for_each(|frame| frame.fill(0xdd));
        self.wiped = needed;
    }

    fn play(&mut self, rank: u8, event: Event, history: &[(u8, Event)]) {
        let intact = self.header(rank, 1);
        let other_call = Header { block: Block { call: 9, ..intact.block }, ..intact };
        let data = |header: Header| {
            let value = |at: usize| (at + (1000 << (2 * rank + header.round as u8))) as f32;
            let values: [f32; LAYOUT.payload / 4] = std::array::from_fn(value);
            header.wrap(bytemuck::cast_slice(&values))
        };
        let mut datagram = match event {
            Event::Recall => {
                self.lending.recall(&mut Outbox::default());
                return self.wipe();
            }
            Event::OtherCall => data(other_call),
            Event::LastRoundAgain | Event::Damaged(Damage::Round) => data(self.header(rank, 0)),
            Event::Query => Header { kind: Kind::Query, ..intact }.wrap(&[0]),
            _ => data(intact),
        };
        let Event::Damaged(damage) = event else {
            let frame = frame(rank, PORTS[0], &datagram);
            return self.deliver(&frame, event != Event::Copied, true, history);
        };
        let (check, feedback) = (native::check_of(&datagram), Feedback::new(Signal::Overflow, 999));
        match damage {
            Damage::Value => datagram[200] ^= 1,
            Damage::Block => other_call.write_unsealed(&mut datagram),
            Damage::Feedback => Header { feedback, ..intact }.write_unsealed(&mut datagram),
            Damage::Owner => {
                Header { is_owner: !intact.is_owner, ..intact }.write_unsealed(&mut datagram)
            }
            Damage::Round => intact.write_unsealed(&mut datagram),
            Damage::Length => datagram.truncate(datagram.len() - 4),
        }
        native::set_check(&mut datagram, check);
        let held = self.lending.claims.held;
        self.deliver(&frame(rank, PORTS[1], &datagram), true, false, history);
        self.has_held_damage |= self.lending.claims.held > held;
    }

    /// Plays `history` in a fresh slot's second round, and then has all ranks finish that.
    fn try_out(&mut self, history: &[(u8, Event)]) {
        let workers = self.workers;
        let all = |event| (0..workers).map(move |rank| (rank, event));
        let events = all(Event::LastRoundAgain).chain(history.iter().copied());
        for (rank, event) in events.chain(all(Event::Lent)).chain(all(Event::Query)) {
            self.play(rank, event, history);
        }
        assert_eq!(self.lending.oldest_loan(), None, "after {history:?}");
        let mut expected = self.reference.verdicts.clone();
        (0..self.damaged).for_each(|_| expected.count(Verdict::BadChecksum));
        assert_eq!(self.lending.verdicts, expected, "after {history:?}");
        let [got, expected] = [&mut self.lending, &mut self.reference].map(|pipeline| {
            Vec::from_iter(pipeline.observer.as_mut().unwrap().observations.drain(..))
        });
        assert_eq!(got, expected, "after {history:?}");
        (self.damaged, self.slot) = (0, self.slot + 1);
        (self.lending.verdicts, self.reference.verdicts) = Default::default();
    }
}

fn frame(rank: u8, port: u16, datagram: &[u8]) -> Vec<u8> {
    template(rank, Transport::Udp).wrap(UdpPorts { source: port, destination: 0xbee0 }, datagram)
}

fn try_all(workers: u8, histories: impl Iterator<Item = Vec<(u8, Event)>>) {
    let histories = Vec::from_iter(histories);
    for pattern in [Pattern::Allreduce, Pattern::ReduceScatter(4)] {
        for histories in histories.chunks(LAYOUT.slots) {
            let mut pair = Pair::new(workers, pattern);
            histories.iter().for_each(|history| pair.try_out(history));
            assert!(pair.has_held_damage);
        }
    }
}

#[test]
fn a_damaged_packet_is_a_lost_one_in_every_order_of_three_events() {
    for workers in 2..=3 {
        let events = events(workers);
        let count = events.len();
        let history =
            |number: usize| [1, count, count * count].map(|it| events[number / it % count]).into();
        try_all(workers, (0..count.pow(3)).map(history));
    }
}

#[test]
fn and_in_long_random_orders() {
    let (mut random, events) = (fastrand::Rng::with_seed(1), events(3));
    // A mismatch ends a slot's story, and so is kept rare.
    let mut event = || {
        let [first, second] = [(); 2].map(|()| events[random.usize(..events.len())]);
        if first.1 == Event::OtherCall { second } else { first }
    };
    try_all(3, (0..20 * LAYOUT.slots).map(|_| (0..12).map(|_| event()).collect()));
}
