//! Spreads a host's calls over its shares, as its [`Spans`] say.
//!
//! It has an [`Exchange`] for each share, and then the same again if the job has a second track.

use std::{collections::VecDeque, mem::take, ops::Range, sync::Arc, time::Duration};

use swml_proto::{Gap, Gaps};
use swml_wire::native::{self, Block, Kind, MAX_PAYLOAD, OVERHEAD, Op, Operation, ValueType};

use super::{
    Blocks, Exchange, Failure, Knowledge, Laggard, Placement, Plan, Transmit,
    cutter::{self, Cutter},
    gaps::{self, BlockId},
    in_step,
    kept::{Carried, Tail},
    meter::Load,
    pairing::Pairing,
    spans::Spans,
};
use crate::{Piece, Statistics};

/// A report has its call's number with this bit flipped, so that no user's call can be taken for it.
const REPORT: u32 = 1 << 31;
/// A call goes whole to one share if it has no more than this many blocks and bytes.
const SMALL_BLOCKS: u64 = 4;
const SMALL_BYTES: u64 = 16 << 10;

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

    /// The blocks that may lack their results. Any host that has those results still keeps them.
    pub fn gaps(&self) -> Gaps {
        let each = self.running.iter().flat_map(|running| {
            let exchanges = self.exchanges.iter().zip(&running.numbers).enumerate();
            exchanges.map(|(at, (exchange, numbers))| {
                let (call, host, start) =
                    running.id(at, exchange.done().clamp(numbers.start, numbers.end));
                Gap { call, host, start, end: running.blocks[at].places.end }
            })
        });
        let rest = |it: &Begun| Gap {
            call: it.call,
            host: None,
            start: it.blocks.start,
            end: it.blocks.end,
        };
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
        for &gap in &all.earlier {
            let operation = self.redoable(gap, &own, &carried).ok_or(Failure::Diverged)?;
            let (host, places) = (gap.host.map(|host| host as u8), gap.start..gap.end);
            if let Some(host) = host.filter(|_| self.has_all_hosts()) {
                self.redo_at_owner((gap.call, operation), host, places);
                continue;
            }
            let ranges =
                self.cutter.cut(places, self.cutter.lead(self.spans.favourite()), &weights);
            let blocks = ranges.into_iter().map(|places| Blocks { host, places });
            self.run((gap.call, operation), Load::Light, 0, blocks);
        }
        self.carried = (carried, all.from_call);
        Ok(())
    }

    /// The hosts' gaps in a call run together, since each alone would fill only its owner's link.
    fn redo_at_owner(&mut self, (call, operation): (u64, Operation), host: u8, places: Range<u32>) {
        let share = self.daemons + usize::from(host);
        let has_room =
            |it: &Running| it.call == call && it.are_owned() && it.numbers[share].is_empty();
        if !self.running.back().is_some_and(has_room) {
            self.run((call, operation), Load::Light, 0, None::<Blocks>);
        }
        let running = self.running.back_mut().expect("there is one by now");
        running.blocks[share] = Blocks { host: Some(host), places };
        running.numbers[share] =
            self.exchanges[share].submit(call as u32, operation, running.blocks[share].clone());
    }

    /// Returns the operation of a gap's call, if this host has something to send for each block.
    fn redoable(&self, gap: Gap, own: &Gaps, carried: &Carried) -> Option<Operation> {
        let Gap { call, host, start, end } = gap;
        let Some(Begun { operation, blocks, .. }) = self.piece_of(call).map(|it| &self.pieces[it])
        else {
            let is_whole = carried.within(gap).count() == (start..end).len();
            return carried.get((call, host, start)).map(|it| it.0).filter(|_| is_whole);
        };
        let places =
            host.map_or(blocks.clone(), |it| self.placement.owned(it as u8, blocks).places);
        // Wherever this host has had an allreduce's result, its input is gone.
        let kept = carried.within(gap).filter(|&id| !gaps::contains(own, id)).count();
        let is_whole =
            operation.pattern.has_owners() || kept + gaps::overlap(own, gap) == (start..end).len();
        (places.start <= start && end <= places.end && is_whole).then_some(*operation)
    }

    /// Returns all that this host has kept of the blocks in `gaps`, and their results in its outputs.
    fn carry(&mut self, gaps: &Gaps, pieces: &[Piece]) -> Carried {
        let mut tails = take(&mut self.tails);
        for (at, (exchange, tail)) in self.exchanges.iter().zip(&mut tails).enumerate() {
            for number in
                (exchange.known_to_all()..exchange.done()).chain(exchange.answered_early())
            {
                if let Some(running) = self.running_at(at, number)
                    && !running.operation.pattern.has_owners()
                    && let Some(piece) = self.piece_of(running.call)
                {
                    tail.keep_results(
                        &pieces[piece],
                        number..number + 1,
                        running.place(at, number) + 1,
                    );
                }
            }
        }
        let (mut carried, _) = take(&mut self.carried);
        carried.take_over(tails, gaps);
        carried
    }

    /// How many of each exchange's first blocks belong to calls that have finished here.
    pub fn finished_blocks(&self) -> Vec<u64> {
        let last = self.running.iter().rfind(|it| self.piece_of(it.call).is_none());
        let end = |exchange: usize| last.map_or(0, |it| it.numbers[exchange].end);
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
        let (is_small, len) = (self.is_small(operation), blocks.len() as u64);
        let mut stays_embedded = false;
        if operation.pattern.has_owners() && !is_small {
            let is_gather = operation.pattern.is_gather();
            let is_opposite = |it: &Begun| {
                it.operation.pattern.has_owners()
                    && it.operation.pattern.is_gather() != is_gather
                    && !self.is_small(it.operation)
            };
            self.has_overlapped =
                self.has_overlapped || self.pieces.back().is_some_and(is_opposite);
            let is_paired = self.pairing.pairs(is_gather, len) && self.has_tracks();
            stays_embedded = self.has_all_hosts() && !is_paired;
        }
        let counted = if is_alone || is_small || stays_embedded { 0 } else { len };
        self.spans.begin(counted);
        self.pieces.push_back(Begun { call, operation, blocks, counted, stays_embedded });
    }

    /// Whether it has had a reduce-scatter and an all-gather at the same time.
    pub fn has_overlapped(&self) -> bool {
        self.has_overlapped
    }

    fn has_tracks(&self) -> bool {
        self.exchanges.len() > self.shares
    }

    /// Whether every owner has an embedded share.
    fn has_all_hosts(&self) -> bool {
        self.shares - self.daemons == self.plan.workers
    }

    fn is_small(&self, operation: Operation) -> bool {
        operation.blocks(self.plan.payload) <= SMALL_BLOCKS && operation.wire_len() <= SMALL_BYTES
    }

    /// See [`Exchange::supply`].
    pub fn supply(&mut self, exchange: usize, supplied: u64) -> bool {
        self.exchanges[exchange].supply(supplied)
    }

    /// The block that has this number in an exchange, unless it is a report's or is done.
    pub fn block(&self, exchange: usize, number: u64) -> Option<Block> {
        let running @ &Running { call, operation, .. } = self.running_at(exchange, number)?;
        let index =
            self.placement.index(running.blocks[exchange].host, running.place(exchange, number));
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

    /// Call it for each datagram with a [`Body::Input`], and for each request. It keeps the `values`
    /// of a block with an owner, if they may be gone before another host has its result.
    #[inline]
    pub fn note_sent(
        &mut self,
        at: usize,
        &Transmit { header, number, is_new, .. }: &Transmit,
        values: &[u8],
    ) {
        let operation = header.block.operation;
        if operation.pattern.has_owners() && is_new && self.plan.workers > 1 {
            let running = self.running_at(at, number).expect("a report has no owners");
            let (id, exchange) = (running.id(at, number), &self.exchanges[at]);
            let may_outlive_call = number + exchange.plan().slots as u64 >= running.numbers[at].end;
            let may_be_overwritten = header.is_owner && !operation.pattern.is_gather();
            if may_outlive_call || may_be_overwritten {
                self.tails[at].forget_below(exchange.known_to_all());
                self.tails[at].keep_sent(id, operation, number, values);
            }
        }
    }

    /// Takes in any datagram from a share. It returns each block of a call once, with its result
    /// unless a receipt has stood for that.
    #[inline]
    pub fn handle_if<'a>(
        &mut self,
        is_intact: impl FnOnce(&[u8]) -> bool,
        share: usize,
        datagram: &'a [u8],
        now: Duration,
    ) -> Result<Option<(Extent, Option<&'a [u8]>)>, Failure> {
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

    fn cut(&mut self, mut piece: Begun, now: Duration) {
        let Begun { call, operation, counted, .. } = piece;
        let lead = self.cutter.lead(self.spans.favourite());
        if let Some(values) = self.spans.open(&self.exchanges) {
            self.submit_report(call as u32 ^ REPORT, values, lead);
        }
        let part = self.spans.next_part(counted);
        if part < counted {
            let rest = piece.blocks.start + part as u32..piece.blocks.end;
            piece.blocks.end = rest.start;
            self.rest = Some(Begun { blocks: rest, counted: counted - part, ..piece });
        }
        let (load, weights) = self.spans.add(part);
        let is_small = self.is_small(operation);
        if is_small {
            self.run((call, operation), load, 0, self.cutter.whole(piece.blocks, lead));
        } else if operation.pattern.has_owners() {
            self.cut_with_owners(piece, (load, weights), lead);
        } else {
            let ranges = self.cutter.cut(piece.blocks, lead, &weights);
            self.run((call, operation), load, 0, ranges);
        }
        if is_small {
            let bytes = operation.wire_len() as usize + OVERHEAD;
            self.spans.note_small_call((lead, &self.exchanges[lead]), bytes, now);
        }
        (self.cut, self.next_call) = (self.cut + usize::from(self.rest.is_none()), call + 1);
    }

    /// A block costs the links half as much if its embedded share is on its owner's host.
    fn cut_with_owners(
        &mut self,
        piece: Begun,
        (load, mut weights): (Load, Vec<f64>),
        lead: usize,
    ) {
        let Begun { call, operation, blocks: Range { start, end }, stays_embedded, .. } = piece;
        // Every kind of call begins alike, so that the lead sees any difference between the ranks.
        self.run((call, operation), load, 0, self.cutter.whole(start..start + 1, lead));
        // A calibration's calls must follow each other.
        let is_in_second =
            operation.pattern.is_gather() && self.has_tracks() && load != Load::Calibration;
        let (rest, track) = (start + 1..end, usize::from(is_in_second));
        if rest.is_empty() {
            return;
        }
        if !self.has_all_hosts() {
            let ranges = self.cutter.cut(rest, lead, &weights);
            return self.run((call, operation), load, track, ranges);
        }
        let (of_daemons, embedded) = weights.split_at_mut(self.daemons);
        if stays_embedded {
            of_daemons.fill(0.0);
        } else if load != Load::Calibration {
            // The call may run alone after all, and the daemons must not be late even then.
            let cost = f64::from(self.spans.split().embedded_cost());
            embedded.iter_mut().for_each(|weight| *weight *= cost);
        }
        let (mut blocks, owned) = cutter::for_daemons(rest, &weights, self.daemons);
        blocks.extend((0..self.plan.workers as u8).map(|host| self.placement.owned(host, &owned)));
        self.run((call, operation), load, track, blocks);
    }

    /// `of_shares` has the blocks for each share's exchange in `track`.
    fn run(
        &mut self,
        (call, operation): (u64, Operation),
        load: Load,
        track: usize,
        of_shares: impl IntoIterator<Item = impl Into<Blocks>>,
    ) {
        let mut blocks = vec![Blocks::default(); self.exchanges.len()];
        blocks[track * self.shares..]
            .iter_mut()
            .zip(of_shares)
            .for_each(|(it, own)| *it = own.into());
        let each = self.exchanges.iter_mut().zip(blocks.iter().cloned());
        let numbers = each.map(|(it, blocks)| it.submit(call as u32, operation, blocks)).collect();
        self.running.push_back(Running { call, operation, load, blocks, numbers });
    }

    fn submit_report(&mut self, call: u32, values: Vec<f32>, share: usize) {
        let operation = Operation::allreduce(ValueType::F32, Op::Max, values.len() as u64);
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
