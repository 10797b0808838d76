//! Spreads a host's calls over its shares, as its [`Spans`] say.
//!
//! It has an [`Exchange`] for each share, and then the same again if the job has a second track.

mod cutting;
mod redo;

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use swml_wire::native::{self, Block, Kind, MAX_PAYLOAD, Operation};

use super::{
    Blocks, Exchange, Failure, Knowledge, Laggard, Placement, Plan, Transmit,
    cutter::Cutter,
    gaps::BlockId,
    in_step,
    kept::{Carried, Tail},
    meter::Load,
    pairing::Pairing,
    spans::Spans,
};
use crate::{Piece, Statistics};

/// One block of a call.
#[derive(Clone, Copy)]
pub struct Extent {
    /// How many unfinished calls are older. A call that has finished is only redone for other hosts.
    pub piece: Option<usize>,
    pub index: u32,
    /// The exchange that carries it, and its number there.
    pub exchange: usize,
    pub number: u64,
}

/// A block, and its result unless a receipt has stood for that.
pub type Delivery<'a> = (Extent, Option<&'a [u8]>);

pub enum Body<'a> {
    Ready(&'a [u8]),
    /// The result, which this host has from an earlier epoch.
    Final(&'a [u8]),
    Input(Extent),
}

/// This thread's piece of a call.
#[derive(Clone, Debug)]
struct Begun {
    call: u64,
    operation: Operation,
    blocks: Range<u32>,
    /// How many of those count towards spans.
    counted: u64,
    /// Whether all of them go to their owners' shares, and none to a daemon.
    stays_embedded: bool,
}

/// A piece that has been cut, or a gap that an earlier epoch has left in one.
#[derive(Debug)]
struct Running {
    call: u64,
    operation: Operation,
    load: Load,
    /// Each exchange's blocks, and the numbers that they have in it.
    blocks: Vec<Blocks>,
    numbers: Vec<Range<u64>>,
}

impl Running {
    fn is_done(&self, exchanges: &[Exchange]) -> bool {
        exchanges.iter().zip(&self.numbers).all(|(exchange, it)| it.end <= exchange.done())
    }

    /// Whether its embedded shares have their own hosts' blocks.
    fn are_owned(&self) -> bool {
        self.blocks.iter().any(|it| it.host.is_some())
    }

    #[inline]
    fn place(&self, exchange: usize, number: u64) -> u32 {
        self.blocks[exchange].places.start + (number - self.numbers[exchange].start) as u32
    }

    #[inline]
    fn id(&self, exchange: usize, number: u64) -> BlockId {
        (self.call, self.blocks[exchange].host.map(u32::from), self.place(exchange, number))
    }
}

/// A report that is on its way.
#[derive(Debug)]
struct Report {
    values: Vec<f32>,
    share: usize,
    end: u64,
}

/// It lasts for one epoch. After a [`Failure`] it must not be used again.
pub struct Shares {
    exchanges: Vec<Exchange>,
    shares: usize,
    daemons: usize,
    plan: Plan,
    placement: Arc<Placement>,
    pairing: Pairing,
    has_overlapped: bool,
    cutter: Cutter,
    spans: Spans,
    /// The unfinished pieces, how many of them have been cut, and the call after the last that was.
    pieces: VecDeque<Begun>,
    cut: usize,
    /// The blocks that remain of a piece whose first have been cut.
    rest: Option<Begun>,
    next_call: u64,
    running: VecDeque<Running>,
    report: Option<Report>,
    /// There is one for each exchange.
    tails: Vec<Tail>,
    /// It has blocks only of the calls before this one.
    carried: (Carried, u64),
}

impl Shares {
    /// The first `daemons` of the `shares` are daemons, and the rest are embedded. All hosts must
    /// have them in the same order.
    pub fn new(
        plans: impl Iterator<Item = Plan>,
        [daemons, shares]: [usize; 2],
        placement: Arc<Placement>,
    ) -> Self {
        let exchange = |plan| Exchange::new(plan).with_placement(placement.clone());
        let exchanges: Vec<_> = plans.map(exchange).collect();
        let plan = exchanges[0].plan();
        Self {
            tails: exchanges.iter().map(|_| Tail::new(plan.payload)).collect(),
            carried: Default::default(),
            exchanges,
            shares,
            daemons,
            plan,
            placement,
            pairing: Pairing::default(),
            has_overlapped: false,
            cutter: Cutter::new(shares),
            spans: Spans::new(daemons, shares, plan),
            pieces: VecDeque::new(),
            cut: 0,
            rest: None,
            next_call: 0,
            running: VecDeque::new(),
            report: None,
        }
    }

    pub fn knowledge(&self) -> Option<Knowledge> {
        self.spans.split().knowledge()
    }

    pub fn laggards(&self) -> impl Iterator<Item = Laggard> {
        self.spans.laggards()
    }

    /// Call it before anything has been cut.
    pub fn inherit(&mut self, knowledge: Knowledge) {
        self.spans.inherit(knowledge);
    }

    pub fn has_work(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn fractions(&self) -> &[f32] {
        self.spans.split().fractions()
    }

    /// See [`Exchange::supply`].
    pub fn supply(&mut self, exchange: usize, supplied: u64) -> bool {
        self.exchanges[exchange].supply(supplied)
    }

    /// The block that has this number in an exchange, unless it is a report's or is done.
    pub fn block(&self, exchange: usize, number: u64) -> Option<Block> {
        let running @ &Running { call, operation, .. } = self.running_at(exchange, number)?;
        let index = self.placement.index(
            operation,
            running.blocks[exchange].host,
            running.place(exchange, number),
        );
        Some(Block { call: call as u32, index, operation })
    }

    #[inline]
    fn running_at(&self, exchange: usize, number: u64) -> Option<&Running> {
        let index = self.running.partition_point(|it| it.numbers[exchange].end <= number);
        self.running.get(index).filter(|it| it.numbers[exchange].start <= number)
    }

    #[inline]
    fn piece_of(&self, call: u64) -> Option<usize> {
        self.pieces.binary_search_by_key(&call, |piece| piece.call).ok()
    }

    /// Forgets the oldest piece if that is done, and returns whether it was.
    pub fn finished(&mut self, piece: Option<&Piece>) -> bool {
        let oldest = piece.map_or(u64::MAX, |piece| piece.call);
        let is_due = |it: &mut Running| it.call <= oldest && it.is_done(&self.exchanges);
        while let Some(Running { call, blocks, numbers, .. }) = self.running.pop_front_if(is_due) {
            // An older call's results are carried, and a host that is alone has nobody to help.
            let is_needed = call == oldest && self.plan.workers > 1;
            let Some(piece) = piece.filter(|it| is_needed && !it.operation().pattern.has_owners())
            else {
                continue;
            };
            for ((tail, exchange), (blocks, numbers)) in
                self.tails.iter_mut().zip(&self.exchanges).zip(blocks.into_iter().zip(numbers))
            {
                let known = exchange.known_to_all();
                tail.forget_below(known);
                tail.keep_results(piece, known.max(numbers.start)..numbers.end, blocks.places.end);
            }
        }
        let is_done = self.cut > 0 && self.running.front().is_none_or(|it| it.call > oldest);
        let Some(piece) = self.pieces.pop_front_if(|_| is_done) else { return false };
        self.cut -= 1;
        self.spans.finish(piece.counted);
        true
    }

    #[inline]
    pub fn poll_transmit(&mut self, exchange: usize, now: Duration) -> Option<Transmit> {
        self.exchanges[exchange].poll_transmit(now)
    }

    /// Says where the body of a datagram is to be found.
    #[inline]
    pub fn body(
        &self,
        exchange: usize,
        &Transmit { header, number, len, .. }: &Transmit,
    ) -> Body<'_> {
        match header.kind {
            Kind::Data => {}
            Kind::Request => return Body::Ready(self.exchanges[exchange].ticket()),
            _ => return Body::Ready(&const { [0; MAX_PAYLOAD] }[..len]),
        }
        let Block { index, operation, .. } = header.block;
        let Some(running @ &Running { call, .. }) = self.running_at(exchange, number) else {
            let report = self.report.as_ref().expect("a block is a call's or a report's");
            let values = &report.values[operation.elements_of(index, self.plan.payload)];
            return Body::Ready(bytemuck::cast_slice(values));
        };
        let (carried, until) = &self.carried;
        match (call < *until).then(|| carried.get(running.id(exchange, number))).flatten() {
            Some((_, sent)) if operation.pattern.has_owners() => Body::Ready(sent),
            Some((_, result)) => Body::Final(result),
            None => Body::Input(Extent { piece: self.piece_of(call), index, exchange, number }),
        }
    }

    /// Takes in any datagram from a share. It returns each block of a call once.
    #[inline]
    pub fn handle_if<'a>(
        &mut self,
        is_intact: impl FnOnce(&[u8]) -> bool,
        share: usize,
        datagram: &'a [u8],
        now: Duration,
    ) -> Result<Option<Delivery<'a>>, Failure> {
        let is_its = |track: &Exchange| {
            native::slot_of(datagram).map(usize::from) >= Some(track.plan().first_slot)
        };
        let is_in_second = self.exchanges.get(self.shares + share).is_some_and(is_its);
        let exchange = if is_in_second { self.shares + share } else { share };
        let result = match self.exchanges[exchange].handle_if(is_intact, datagram, now) {
            // An earlier call can still end well on other shares. The next query finds this again.
            Err(Failure::Abandoned) if self.has_finished_oldest(exchange) => None,
            result => result?,
        };
        let Some((number, Block { index, operation, .. }, values)) = result else {
            return Ok(None);
        };
        if let Some(&Running { call, .. }) = self.running_at(exchange, number) {
            return Ok(Some((
                Extent { piece: self.piece_of(call), index, exchange, number },
                values,
            )));
        }
        if let Some((report, values)) = self.report.as_mut().zip(values) {
            let elements = operation.elements_of(index, self.plan.payload);
            bytemuck::cast_slice_mut(&mut report.values[elements]).copy_from_slice(values);
        }
        Ok(None)
    }

    fn has_finished_oldest(&self, exchange: usize) -> bool {
        let (done, oldest) =
            (self.exchanges[exchange].done(), self.running.front().map(|it| it.call));
        let mut of_oldest = self.running.iter().take_while(|it| Some(it.call) == oldest);
        oldest.is_some() && of_oldest.all(|it| it.numbers[exchange].end <= done)
    }

    /// Call it after datagrams have been handled or calls begun, and by [`Shares::next_tick`].
    pub fn tick(&mut self, now: Duration) {
        if let Some(report) = self.report.take_if(|it| self.exchanges[it.share].done() >= it.end) {
            self.spans.hear(report.values);
        }
        self.measure(now);
        while self.may_cut()
            && let Some(piece) = self.rest.take().or_else(|| self.pieces.get(self.cut).cloned())
        {
            self.cut(piece, now);
            self.measure(now);
        }
        for (track, exchanges) in self.exchanges.chunks_mut(self.shares).enumerate() {
            let own = track * self.shares..(track + 1) * self.shares;
            let calls = self
                .running
                .iter()
                .map(|call| (call.load, call.are_owned(), &call.numbers[own.clone()]));
            in_step::limit(exchanges, self.daemons, calls);
        }
        let (first, second) = self.exchanges.split_at_mut(self.shares);
        first.iter_mut().zip(second).for_each(|(one, other)| one.even_out(other));
        // The exchanges share a link, whose queue empties only if all of them pause.
        if self.exchanges.iter().any(Exchange::needs_drain) {
            self.exchanges.iter_mut().for_each(|exchange| exchange.drain(now));
        }
        self.exchanges.iter_mut().for_each(|exchange| exchange.tick(now));
    }

    fn measure(&mut self, now: Duration) {
        let oldest = self.running.front().map(|it| it.operation.pattern).unwrap_or_default();
        self.spans.measure(&self.exchanges, self.running.back().map(|it| it.load), oldest, now);
    }

    pub fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        self.exchanges.iter()
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.exchanges().filter_map(Exchange::next_tick).min()
    }

    /// From now on, a round that is found to be incomplete never will be.
    pub fn note_departure(&mut self, now: Duration) {
        self.exchanges.iter_mut().for_each(|exchange| exchange.note_departure(now));
    }

    pub fn statistics(&self) -> Statistics {
        self.exchanges().map(Exchange::statistics).fold(Statistics::default(), Statistics::plus)
    }
}

#[cfg(test)]
mod tests {
    use swml_wire::native::{Header, Op, ValueType};

    use super::{super::Thread, *};

    #[test]
    fn an_embedded_share_waits_for_one_that_has_fallen_behind() {
        let thread = Thread::ONLY;
        let plan = Plan {
            key: 1,
            rank: 0,
            workers: 2,
            first_slot: 0,
            slots: 8,
            buffer: 8,
            run: 8,
            is_own: false,
            payload: 64,
            thread,
            first_round: 0,
        };
        let mut shares = Shares::new([plan; 2].into_iter(), [0, 2], Arc::default());
        let now = Duration::ZERO;
        shares.begin(0, Operation::allreduce(ValueType::I32, Op::Sum, 16 * 256));
        let mut answer = |share| {
            shares.tick(now);
            let data = shares.poll_transmit(share, now)?;
            let result = Header { kind: Kind::Result, ..data.header }.wrap(&[0; 64]);
            shares.handle_if(|_| true, share, &result, now).unwrap().map(drop)
        };
        let mut run_alone = |share| std::iter::from_fn(|| answer(share)).count();
        // Each gets two windows past the other's progress.
        assert_eq!([0, 1, 0].map(&mut run_alone), [16, 32, 32]);
    }
}
