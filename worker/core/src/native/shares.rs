//! Spreads a host's calls over its shares, an [`Exchange`] each, as its [`Spans`] say.

use std::{collections::VecDeque, mem::take, ops::Range, time::Duration};

use swml_proto::{Gap, Gaps};
use swml_wire::native::{Block, Kind, MAX_PAYLOAD, OVERHEAD, Op, Operation, ValueType};

use super::{
    Exchange, Failure, Knowledge, Laggard, Plan, Transmit,
    cutter::Cutter,
    gaps, in_step,
    kept::{Carried, Tail},
    meter::Load,
    spans::Spans,
};
use crate::{Piece, Statistics};

/// A report has its call's number with this bit flipped, so that no user's call can be taken for it.
const REPORT: u32 = 1 << 31;
/// A call goes whole to one share if it has no more than this many blocks and bytes.
const SMALL_BLOCKS: u64 = 4;
const SMALL_BYTES: u64 = 16 << 10;

/// Some bytes of a call, as it is on the wire.
pub struct Extent {
    pub call: u64,
    /// How many unfinished calls are older. A call that has finished is only redone for other hosts.
    pub piece: Option<usize>,
    pub bytes: Range<usize>,
    /// The share that they go to, and their block's number in its exchange.
    pub share: usize,
    pub number: u64,
}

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
}

/// A piece that has been cut, or a gap that an earlier epoch has left in one.
#[derive(Debug)]
struct Running {
    call: u64,
    operation: Operation,
    load: Load,
    /// Each share's blocks, and the numbers that they have in its exchange.
    blocks: Vec<Range<u32>>,
    numbers: Vec<Range<u64>>,
}

impl Running {
    fn is_done(&self, exchanges: &[Exchange]) -> bool {
        exchanges.iter().zip(&self.numbers).all(|(exchange, it)| it.end <= exchange.done())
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
    daemons: usize,
    plan: Plan,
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
    /// There is one for each share.
    tails: Vec<Tail>,
    /// It has blocks only of the calls before this one.
    carried: (Carried, u64),
}

impl Shares {
    /// The first `daemons` of `exchanges` lead to daemons, and the rest to embedded shares. All
    /// hosts must have them in the same order.
    pub fn new(exchanges: Vec<Exchange>, daemons: usize) -> Self {
        let (count, plan) = (exchanges.len(), exchanges[0].plan());
        Self {
            tails: exchanges.iter().map(|_| Tail::new(plan.payload)).collect(),
            carried: Default::default(),
            exchanges,
            daemons,
            plan,
            cutter: Cutter::new(count),
            spans: Spans::new(daemons, count, plan),
            pieces: VecDeque::new(),
            cut: 0,
            rest: None,
            next_call: 0,
            running: VecDeque::new(),
            report: None,
        }
    }

    /// The blocks that may lack their results. Any host that has those results still keeps them.
    pub fn gaps(&self) -> Gaps {
        let each = self.running.iter().flat_map(|Running { call, blocks, numbers, .. }| {
            let shares = self.exchanges.iter().zip(blocks).zip(numbers);
            shares.map(|((exchange, blocks), numbers)| {
                let done = exchange.done().clamp(numbers.start, numbers.end) - numbers.start;
                Gap { call: *call, start: blocks.start + done as u32, end: blocks.end }
            })
        });
        let rest = |it: &Begun| Gap { call: it.call, start: it.blocks.start, end: it.blocks.end };
        gaps::collect(self.next_call, each.chain(self.rest.as_ref().map(rest)))
    }

    /// Takes over the pieces of the epoch before, and starts on the gaps of all hosts.
    pub fn resume(
        &mut self,
        before: &mut Self,
        all: &Gaps,
        pieces: &[Piece],
    ) -> Result<(), Failure> {
        let carried = before.carry(all, pieces);
        let (own, weights) =
            (before.gaps(), Vec::from_iter(self.fractions().iter().map(|&it| it.into())));
        for piece in &before.pieces {
            if piece.call < all.from_call {
                self.pieces.push_back(Begun { counted: 0, ..piece.clone() });
                self.cut += 1;
            } else {
                self.begin(piece.call, piece.operation);
            }
        }
        self.next_call = all.from_call;
        for &gap @ Gap { call, start, end } in &all.earlier {
            let operation = match self.piece_of(call).map(|piece| &self.pieces[piece]) {
                Some(it) => {
                    (it.blocks.start <= start && end <= it.blocks.end).then_some(it.operation)
                }
                None => carried.get((call, start)).map(|&(operation, _)| operation),
            };
            // Wherever this host has had a result, its input is gone.
            let kept = carried.within(gap).filter(|&id| !gaps::contains(&own, id)).count();
            let is_whole = kept + gaps::overlap(&own, gap) == (start..end).len();
            let operation = operation.filter(|_| is_whole).ok_or(Failure::Diverged)?;
            let blocks =
                self.cutter.cut(start..end, self.cutter.lead(self.spans.favourite()), &weights);
            self.run(call, operation, Load::Light, blocks);
        }
        self.carried = (carried, all.from_call);
        Ok(())
    }

    /// Returns all results that this host has of the blocks in `gaps`.
    fn carry(&mut self, gaps: &Gaps, pieces: &[Piece]) -> Carried {
        let mut tails = take(&mut self.tails);
        for (share, (exchange, tail)) in self.exchanges.iter().zip(&mut tails).enumerate() {
            for number in
                (exchange.known_to_all()..exchange.done()).chain(exchange.answered_early())
            {
                if let Some(Block { index, .. }) = self.block(share, number)
                    && let Some(piece) =
                        self.running_at(share, number).and_then(|it| self.piece_of(it.call))
                {
                    tail.keep(&pieces[piece], index..index + 1, number..number + 1, 0);
                }
            }
        }
        let (mut carried, _) = take(&mut self.carried);
        carried.take_over(tails, gaps);
        carried
    }

    /// How many of each share's first blocks belong to calls that have finished here.
    pub fn finished_blocks(&self) -> Vec<u64> {
        let last = self.running.iter().rfind(|it| self.piece_of(it.call).is_none());
        let end = |share: usize| last.map_or(0, |it| it.numbers[share].end);
        (0..self.exchanges.len()).map(end).collect()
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

    /// Queues this thread's blocks of a call of at most `u32::MAX`. The next [`Shares::tick`] may
    /// start it.
    pub fn begin(&mut self, call: u64, operation: Operation) {
        let Plan { thread, payload, .. } = self.plan;
        let blocks = thread.blocks(call as u32, operation, payload).expect("the thread takes part");
        // A thread that has the links to itself would measure another rate than with the others.
        let is_alone = thread.count > 1 && thread.helpers(operation) == 0;
        let counted = if is_alone || self.is_small(operation) { 0 } else { blocks.len() as u64 };
        self.spans.begin(counted);
        self.pieces.push_back(Begun { call, operation, blocks, counted });
    }

    fn is_small(&self, operation: Operation) -> bool {
        operation.blocks(self.plan.payload) <= SMALL_BLOCKS && operation.wire_len() <= SMALL_BYTES
    }

    /// See [`Exchange::supply`].
    pub fn supply(&mut self, share: usize, supplied: u64) -> bool {
        self.exchanges[share].supply(supplied)
    }

    /// The block that has this number in a share's exchange, unless it is a report's or is done.
    pub fn block(&self, share: usize, number: u64) -> Option<Block> {
        let Running { call, operation, blocks, numbers, .. } = self.running_at(share, number)?;
        let index = blocks[share].start + (number - numbers[share].start) as u32;
        Some(Block { call: *call as u32, index, operation: *operation })
    }

    #[inline]
    fn running_at(&self, share: usize, number: u64) -> Option<&Running> {
        let index = self.running.partition_point(|it| it.numbers[share].end <= number);
        self.running.get(index).filter(|it| it.numbers[share].start <= number)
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
            let Some(piece) = piece.filter(|_| call == oldest && self.plan.workers > 1) else {
                continue;
            };
            for ((tail, exchange), (blocks, numbers)) in
                self.tails.iter_mut().zip(&self.exchanges).zip(blocks.into_iter().zip(numbers))
            {
                tail.keep(piece, blocks, numbers, exchange.known_to_all());
            }
        }
        let is_done = self.cut > 0 && self.running.front().is_none_or(|it| it.call > oldest);
        let Some(piece) = self.pieces.pop_front_if(|_| is_done) else { return false };
        self.cut -= 1;
        self.spans.finish(piece.counted);
        true
    }

    #[inline]
    pub fn poll_transmit(&mut self, share: usize, now: Duration) -> Option<Transmit> {
        self.exchanges[share].poll_transmit(now)
    }

    /// Says where the body of a datagram is to be found.
    #[inline]
    pub fn body(&self, share: usize, Transmit { header, number, body }: &Transmit) -> Body<'_> {
        if header.kind != Kind::Data {
            return Body::Ready(&const { [0; MAX_PAYLOAD] }[body.clone()]);
        }
        let Some(extent) = self.extent(share, *number, header.block) else {
            let report = self.report.as_ref().expect("a block is a call's or a report's");
            return Body::Ready(&bytemuck::cast_slice(&report.values)[body.clone()]);
        };
        let (carried, until) = &self.carried;
        match (extent.call < *until).then(|| carried.get((extent.call, header.block.index))) {
            Some(Some((_, result))) => Body::Final(result),
            _ => Body::Input(extent),
        }
    }

    /// Takes in any datagram from a share. It returns each extent of a call's output, once.
    #[inline]
    pub fn handle_if<'a>(
        &mut self,
        is_intact: impl FnOnce(&[u8]) -> bool,
        share: usize,
        datagram: &'a [u8],
        now: Duration,
    ) -> Result<Option<(Extent, &'a [u8])>, Failure> {
        let result = match self.exchanges[share].handle_if(is_intact, datagram, now) {
            // An earlier call can still end well on other shares. The next query finds this again.
            Err(Failure::Abandoned) if self.has_finished_oldest(share) => None,
            result => result?,
        };
        let Some((number, block, values)) = result else { return Ok(None) };
        let extent = self.extent(share, number, block);
        if let (None, Some(report)) = (&extent, &mut self.report) {
            let bytes = block.operation.bytes_of(block.index, self.plan.payload);
            bytemuck::cast_slice_mut(&mut report.values)[bytes].copy_from_slice(values);
        }
        Ok(extent.map(|extent| (extent, values)))
    }

    fn has_finished_oldest(&self, share: usize) -> bool {
        let done = self.exchanges[share].done();
        self.running.front().is_some_and(|call| call.numbers[share].end <= done)
    }

    /// A report's block has none.
    #[inline]
    fn extent(&self, share: usize, number: u64, block: Block) -> Option<Extent> {
        let call = self.running_at(share, number)?.call;
        let bytes = block.operation.bytes_of(block.index, self.plan.payload);
        Some(Extent { call, piece: self.piece_of(call), bytes, share, number })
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
        let calls = self.running.iter().map(|call| (call.load, &call.numbers[..]));
        in_step::limit(&mut self.exchanges, self.daemons, calls);
        // The exchanges share a link, whose queue empties only if all of them pause.
        if self.exchanges.iter().any(Exchange::needs_drain) {
            self.exchanges.iter_mut().for_each(|exchange| exchange.drain(now));
        }
        self.exchanges.iter_mut().for_each(|exchange| exchange.tick(now));
    }

    fn measure(&mut self, now: Duration) {
        self.spans.measure(&self.exchanges, self.running.back().map(|call| call.load), now);
    }

    /// A calibration has the links to itself, so the calls before it end first, as do its own.
    fn may_cut(&mut self) -> bool {
        let Self { exchanges, spans, pieces, cut, running, .. } = self;
        spans.make_room() && {
            let begins = pieces.get(*cut).is_some_and(|next| spans.is_calibration(next.counted));
            let ends = spans.is_sampling()
                || running.back().is_some_and(|last| last.load == Load::Calibration);
            spans.is_open() || !(begins || ends) || running.iter().all(|it| it.is_done(exchanges))
        }
    }

    fn cut(&mut self, Begun { call, operation, mut blocks, counted }: Begun, now: Duration) {
        let lead = self.cutter.lead(self.spans.favourite());
        if let Some(values) = self.spans.open(&self.exchanges) {
            self.submit_report(call as u32 ^ REPORT, values, lead);
        }
        let part = self.spans.next_part(counted);
        if part < counted {
            let rest = blocks.start + part as u32..blocks.end;
            blocks.end = rest.start;
            self.rest = Some(Begun { call, operation, blocks: rest, counted: counted - part });
        }
        let (load, weights) = self.spans.add(part);
        let is_small = self.is_small(operation);
        let blocks = match is_small {
            true => self.cutter.whole(blocks, lead),
            false => self.cutter.cut(blocks, lead, &weights),
        };
        self.run(call, operation, load, blocks);
        if is_small {
            let bytes = operation.wire_len() as usize + OVERHEAD;
            self.spans.note_small_call((lead, &self.exchanges[lead]), bytes, now);
        }
        (self.cut, self.next_call) = (self.cut + usize::from(self.rest.is_none()), call + 1);
    }

    fn run(&mut self, call: u64, operation: Operation, load: Load, blocks: Vec<Range<u32>>) {
        let each = self.exchanges.iter_mut().zip(blocks.iter().cloned());
        let numbers = each.map(|(it, blocks)| it.submit(call as u32, operation, blocks)).collect();
        self.running.push_back(Running { call, operation, load, blocks, numbers });
    }

    fn submit_report(&mut self, call: u32, values: Vec<f32>, share: usize) {
        let operation =
            Operation { value_type: ValueType::F32, op: Op::Max, len: values.len() as u64 };
        let blocks = 0..operation.blocks(self.plan.payload) as u32;
        let end = self.exchanges[share].submit(call, operation, blocks).end;
        self.report = Some(Report { values, share, end });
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
    use swml_wire::native::Header;

    use super::{super::Thread, *};

    #[test]
    fn an_embedded_share_waits_for_one_that_has_fallen_behind() {
        let thread = Thread::ONLY;
        let plan = Plan {
            key: 1,
            rank: 0,
            workers: 2,
            slots: 8,
            buffer: 8,
            run: 8,
            is_own: false,
            payload: 64,
            thread,
            first_round: 0,
        };
        let exchange = || Exchange::new(plan);
        let (mut shares, now) = (Shares::new(vec![exchange(), exchange()], 0), Duration::ZERO);
        shares.begin(0, Operation { value_type: ValueType::I32, op: Op::Sum, len: 16 * 256 });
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
