//! Spreads a host's calls over its shares, an [`Exchange`] each, as its [`Spans`] say.

use std::{collections::VecDeque, ops::Range, time::Duration};

use swml_wire::native::{Block, Kind, MAX_PAYLOAD, Op, Operation, ValueType};

use super::{Exchange, Failure, Plan, Transmit, cutter::Cutter, meter::Load, pace, spans::Spans};
use crate::Statistics;

/// A report has its call's number with this bit flipped, so that no user's call can be taken for it.
const REPORT: u32 = 1 << 31;
/// A call goes whole to one share if it has no more than this many blocks and bytes.
const SMALL_BLOCKS: u64 = 4;
const SMALL_BYTES: u64 = 16 << 10;

/// Some bytes of a call, as it is on the wire.
pub struct Extent {
    /// How many unfinished calls are older.
    pub call: usize,
    pub bytes: Range<usize>,
    /// The share that they go to, and their block's number in its exchange.
    pub share: usize,
    pub number: u64,
}

pub enum Body<'a> {
    Ready(&'a [u8]),
    Input(Extent),
}

/// This thread's piece of a call.
#[derive(Debug)]
struct Queued {
    call: u32,
    operation: Operation,
    blocks: Range<u32>,
    /// How many of those count towards spans.
    counted: u64,
}

#[derive(Debug)]
struct Running {
    call: u32,
    operation: Operation,
    counted: u64,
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
    call: u32,
    values: Vec<f32>,
    share: usize,
    end: u64,
}

/// After a [`Failure`] it must not be used again.
#[derive(Debug)]
pub struct Shares {
    exchanges: Vec<Exchange>,
    daemons: usize,
    plan: Plan,
    cutter: Cutter,
    spans: Spans,
    /// The calls that have yet to be cut, and before them those that have been.
    queued: VecDeque<Queued>,
    running: VecDeque<Running>,
    report: Option<Report>,
}

impl Shares {
    /// The first `daemons` of `exchanges` lead to daemons, and the rest to embedded shares. All
    /// hosts must have them in the same order.
    pub fn new(mut exchanges: Vec<Exchange>, daemons: usize) -> Self {
        let (count, plan) = (exchanges.len(), exchanges[0].plan());
        exchanges.iter_mut().for_each(|exchange| exchange.share_link(count));
        Self {
            exchanges,
            daemons,
            plan,
            cutter: Cutter::new(count),
            spans: Spans::new(daemons, count, plan),
            queued: VecDeque::new(),
            running: VecDeque::new(),
            report: None,
        }
    }

    pub fn fractions(&self) -> &[f32] {
        self.spans.split().fractions()
    }

    /// Queues this thread's blocks of a call of at most `u32::MAX`. The next [`Shares::tick`] may
    /// start it.
    pub fn begin(&mut self, call: u32, operation: Operation) {
        let Plan { thread, payload, .. } = self.plan;
        let blocks = thread.blocks(call, operation, payload).expect("the thread takes part");
        // A thread that has the links to itself would measure another rate than with the others.
        let is_alone = thread.count > 1 && thread.helpers(operation) == 0;
        let counted = if is_alone || self.is_small(operation) { 0 } else { blocks.len() as u64 };
        self.spans.begin(counted);
        self.queued.push_back(Queued { call, operation, blocks, counted });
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
        let index = self.running.partition_point(|call| call.numbers[share].end <= number);
        let Running { call, operation, blocks, numbers, .. } = self.running.get(index)?;
        let index = blocks[share].start + number.checked_sub(numbers[share].start)? as u32;
        Some(Block { call: *call, index, operation: *operation })
    }

    /// Forgets the oldest call if that is done, and returns whether it was.
    pub fn finished(&mut self) -> bool {
        let call = self.running.pop_front_if(|call| call.is_done(&self.exchanges));
        call.inspect(|call| self.spans.finish(call.counted)).is_some()
    }

    #[inline]
    pub fn poll_transmit(&mut self, share: usize, now: Duration) -> Option<Transmit> {
        self.exchanges[share].poll_transmit(now)
    }

    /// Says where the body of a datagram is to be found.
    #[inline]
    pub fn body(&self, share: usize, transmit: &Transmit) -> Body<'_> {
        let (block, bytes) = (transmit.header.block, transmit.body.clone());
        match &self.report {
            _ if transmit.header.kind != Kind::Data => {
                Body::Ready(&const { [0; MAX_PAYLOAD] }[bytes])
            }
            Some(report) if report.call == block.call => {
                Body::Ready(&bytemuck::cast_slice(&report.values)[bytes])
            }
            _ => Body::Input(self.extent(share, block)),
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
        let Some((block, values)) = result else { return Ok(None) };
        match &mut self.report {
            Some(report) if report.call == block.call => {
                let bytes = block.operation.bytes_of(block.index, self.plan.payload);
                bytemuck::cast_slice_mut(&mut report.values)[bytes].copy_from_slice(values);
                Ok(None)
            }
            _ => Ok(Some((self.extent(share, block), values))),
        }
    }

    fn has_finished_oldest(&self, share: usize) -> bool {
        let done = self.exchanges[share].done();
        self.running.front().is_some_and(|call| call.numbers[share].end <= done)
    }

    #[inline]
    fn extent(&self, share: usize, Block { call, index, operation }: Block) -> Extent {
        let age = |call: u32| call.wrapping_sub(self.running[0].call);
        let call = self.running.partition_point(|running| age(running.call) < age(call));
        let Running { blocks, numbers, .. } = &self.running[call];
        let number = numbers[share].start + u64::from(index - blocks[share].start);
        Extent { call, bytes: operation.bytes_of(index, self.plan.payload), share, number }
    }

    /// Call it after datagrams have been handled or calls begun, and by [`Shares::next_tick`].
    pub fn tick(&mut self, now: Duration) -> Result<(), Failure> {
        if let Some(report) = self.report.take_if(|it| self.exchanges[it.share].done() >= it.end) {
            self.spans.hear(report.values);
        }
        self.measure(now);
        while self.may_cut()
            && let Some(call) = self.queued.pop_front()
        {
            self.cut(call);
            self.measure(now);
        }
        let calls = self.running.iter().map(|call| (call.load, &call.numbers[..]));
        pace::limit(&mut self.exchanges, self.daemons, calls);
        self.exchanges.iter_mut().try_for_each(|exchange| exchange.tick(now))
    }

    fn measure(&mut self, now: Duration) {
        self.spans.measure(&self.exchanges, self.running.back().map(|call| call.load), now);
    }

    /// A calibration has the links to itself, so the calls before it end first, as do its own.
    fn may_cut(&mut self) -> bool {
        let Self { exchanges, spans, queued, running, .. } = self;
        spans.make_room() && {
            let begins = queued.front().is_some_and(|next| spans.is_calibration(next.counted));
            let ends = running.back().is_some_and(|last| last.load == Load::Calibration);
            spans.is_open() || !(begins || ends) || running.iter().all(|it| it.is_done(exchanges))
        }
    }

    fn cut(&mut self, Queued { call, operation, blocks, counted }: Queued) {
        let lead = self.cutter.lead(self.spans.split().favourite());
        if let Some(values) = self.spans.open() {
            self.submit_report(call ^ REPORT, values, lead);
        }
        let (load, weights) = self.spans.add(counted);
        let blocks = match self.is_small(operation) {
            true => self.cutter.whole(blocks, lead),
            false => self.cutter.cut(blocks, lead, &weights),
        };
        let pieces = self.exchanges.iter_mut().zip(blocks.iter().cloned());
        let numbers = pieces.map(|(it, blocks)| it.submit(call, operation, blocks)).collect();
        self.running.push_back(Running { call, operation, counted, load, blocks, numbers });
    }

    fn submit_report(&mut self, call: u32, values: Vec<f32>, share: usize) {
        let operation =
            Operation { value_type: ValueType::F32, op: Op::Max, len: values.len() as u64 };
        let blocks = 0..operation.blocks(self.plan.payload) as u32;
        let end = self.exchanges[share].submit(call, operation, blocks).end;
        self.report = Some(Report { call, values, share, end });
    }

    pub fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        self.exchanges.iter()
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.exchanges().filter_map(Exchange::next_tick).min()
    }

    /// From now on, a round that is found to be incomplete never will be.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.exchanges.iter_mut().for_each(|exchange| exchange.set_timeout(timeout));
    }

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
        let plan = Plan { key: 1, rank: 0, workers: 2, slots: 8, run: 8, payload: 64, thread };
        let exchange = || Exchange::new(plan, Duration::from_secs(1));
        let (mut shares, now) = (Shares::new(vec![exchange(), exchange()], 0), Duration::ZERO);
        shares.begin(0, Operation { value_type: ValueType::I32, op: Op::Sum, len: 16 * 256 });
        let mut answer = |share| {
            shares.tick(now).unwrap();
            let data = shares.poll_transmit(share, now)?;
            let result = Header { kind: Kind::Result, ..data.header }.wrap(&[0; 64]);
            shares.handle_if(|_| true, share, &result, now).unwrap().map(drop)
        };
        let mut run_alone = |share| std::iter::from_fn(|| answer(share)).count();
        // Each gets two windows past the other's progress.
        assert_eq!([0, 1, 0].map(&mut run_alone), [16, 32, 32]);
    }
}
