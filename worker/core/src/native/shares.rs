//! Spreads a host's calls over its shares, an [`Exchange`] each, and times them for the [`Split`].
//!
//! Each large call is preceded by a *report*, a short allreduce of what the hosts last measured.
//! The call after it is cut by the result, and so all hosts change their split at the same call.

use std::{collections::VecDeque, ops::Range, time::Duration};

use swml_wire::native::{Block, Kind, MAX_PAYLOAD, Op, Operation, ValueType};

use super::{
    Exchange, Failure, Thread, Transmit,
    split::{LARGE_CALL, Size, Split, Timing},
};
use crate::Statistics;

/// A report has its call's number with this bit flipped, so that no user's call can be taken for it.
const REPORT: u32 = 1 << 31;
/// Embedded shares may be ahead of the daemons by this part of a call.
const HEAD_START: f64 = 0.03;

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

#[derive(Debug)]
struct Share {
    exchange: Exchange,
    /// How many of the running calls it has finished, and when it last finished any blocks.
    finished: usize,
    free_since: Duration,
}

#[derive(Debug)]
struct Running {
    call: u32,
    operation: Operation,
    size: Size,
    /// Each share's blocks, and the numbers that they have in its exchange.
    blocks: Vec<Range<u32>>,
    numbers: Vec<Range<u64>>,
    /// When the whole host had made the call, or until then when it was cut.
    began: Duration,
    is_supplied: bool,
    timings: Vec<(u32, f32)>,
    /// Whether the embedded shares still keep to the daemons' pace.
    is_paced: bool,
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
    shares: Vec<Share>,
    daemons: usize,
    payload: usize,
    thread: Thread,
    split: Split,
    /// The calls that have yet to be cut, and before them those that have been.
    queued: VecDeque<(u32, Operation)>,
    running: VecDeque<Running>,
    report: Option<Report>,
    /// The latest large call, until it has been reported.
    unreported: Option<Running>,
}

impl Shares {
    /// The first `daemons` of `exchanges` lead to daemons, and the rest to embedded shares. All
    /// hosts must have them in the same order.
    pub fn new(mut exchanges: Vec<Exchange>, daemons: usize) -> Self {
        let count = exchanges.len();
        exchanges.iter_mut().for_each(|exchange| exchange.share_link(count));
        let plan = exchanges[0].plan();
        let share = |exchange| Share { exchange, finished: 0, free_since: Duration::ZERO };
        Self {
            split: Split::new(daemons, exchanges.len() - daemons, plan.workers),
            shares: exchanges.into_iter().map(share).collect(),
            daemons,
            payload: plan.payload,
            thread: plan.thread,
            queued: VecDeque::new(),
            running: VecDeque::new(),
            report: None,
            unreported: None,
        }
    }

    pub fn fractions(&self) -> &[f32] {
        self.split.fractions()
    }

    /// Queues this thread's blocks of a call of at most `u32::MAX`. The next [`Shares::tick`] may
    /// start it.
    pub fn begin(&mut self, call: u32, operation: Operation) {
        self.queued.push_back((call, operation));
    }

    /// See [`Exchange::supply`].
    pub fn supply(&mut self, share: usize, supplied: u64) -> bool {
        self.shares[share].exchange.supply(supplied)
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
        if self.shares.iter().any(|share| share.finished == 0) {
            return false;
        }
        self.shares.iter_mut().for_each(|share| share.finished -= 1);
        let call = self.running.pop_front().filter(|call| call.size != Size::Short);
        self.unreported = call.or(self.unreported.take());
        true
    }

    #[inline]
    pub fn poll_transmit(&mut self, share: usize, now: Duration) -> Option<Transmit> {
        self.shares[share].exchange.poll_transmit(now)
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
        let result = match self.shares[share].exchange.handle_if(is_intact, datagram, now) {
            // An earlier call can still end well on other shares. The next query finds this again.
            Err(Failure::Abandoned) if self.has_finished_oldest(share) => None,
            result => result.map_err(|failure| self.fail(failure, now))?,
        };
        let Some((block, values)) = result else { return Ok(None) };
        match &mut self.report {
            Some(report) if report.call == block.call => {
                let bytes = block.operation.bytes_of(block.index, self.payload);
                bytemuck::cast_slice_mut(&mut report.values)[bytes].copy_from_slice(values);
                Ok(None)
            }
            _ => Ok(Some((self.extent(share, block), values))),
        }
    }

    fn has_finished_oldest(&self, share: usize) -> bool {
        let done = self.shares[share].exchange.done();
        self.running.front().is_some_and(|call| call.numbers[share].end <= done)
    }

    #[cold]
    fn fail(&mut self, failure: Failure, now: Duration) -> Failure {
        // Calls whose last results came just before it still end well.
        self.note_finished(now);
        match failure {
            // A report that meets a user's call stands for a call that was larger.
            Failure::Mismatch { ours, theirs, .. } if ours.call ^ theirs.call == REPORT => {
                Failure::LengthsDiffer
            }
            failure => failure,
        }
    }

    #[inline]
    fn extent(&self, share: usize, Block { call, index, operation }: Block) -> Extent {
        let age = |call: u32| call.wrapping_sub(self.running[0].call);
        let call = self.running.partition_point(|running| age(running.call) < age(call));
        let Running { blocks, numbers, .. } = &self.running[call];
        let number = numbers[share].start + u64::from(index - blocks[share].start);
        Extent { call, bytes: operation.bytes_of(index, self.payload), share, number }
    }

    /// Call it after datagrams have been handled or calls begun, and by [`Shares::next_tick`].
    pub fn tick(&mut self, now: Duration) -> Result<(), Failure> {
        let shares = &self.shares;
        if let Some(report) = self.report.take_if(|it| shares[it.share].exchange.done() >= it.end) {
            self.split.learn(&report.values);
        }
        self.note_finished(now);
        while self.may_cut()
            && let Some((call, operation)) = self.queued.pop_front()
        {
            self.cut(call, operation, now);
        }
        self.note_supplied(now);
        self.hold_embedded_back(now);
        self.keep_embedded_together();
        self.shares.iter_mut().try_for_each(|share| share.exchange.tick(now))
    }

    fn note_finished(&mut self, now: Duration) {
        for (index, share) in self.shares.iter_mut().enumerate() {
            while let Some(call) = self.running.get_mut(share.finished)
                && call.numbers[index].end <= share.exchange.done()
            {
                share.finished += 1;
                if call.timings[index].0 > 0 {
                    let since = std::mem::replace(&mut share.free_since, now).max(call.began);
                    call.timings[index].1 = (now - since).as_secs_f32();
                }
            }
        }
    }

    /// The wait for a follower says nothing of a share's speed.
    fn note_supplied(&mut self, now: Duration) {
        for call in self.running.iter_mut().rev().take_while(|call| !call.is_supplied) {
            let mut pieces = self.shares.iter().zip(&call.numbers);
            call.is_supplied = pieces.any(|(share, it)| share.exchange.supplied() > it.start);
            call.began = now;
        }
    }

    /// A calibration has the links to itself.
    fn may_cut(&self) -> bool {
        let is_calibrating = self.running.back().is_some_and(|call| call.size == Size::Calibration)
            && self.shares.iter().any(|share| share.finished < self.running.len());
        self.report.is_none() && !is_calibrating
    }

    fn cut(&mut self, call: u32, operation: Operation, now: Duration) {
        // A thread that has the links to itself would measure another rate than with the others.
        let may_time =
            self.thread.all_take_part(operation) && operation.blocks(self.payload) >= LARGE_CALL;
        let (size, blocks) = self.split.cut(self.thread.blocks(operation, self.payload), may_time);
        if size != Size::Short {
            self.submit_report(call ^ REPORT);
        }
        let timings = blocks.iter().map(|range| (range.len() as u32, 0.0)).collect();
        let pieces = self.shares.iter_mut().zip(blocks.iter().cloned());
        let numbers =
            pieces.map(|(share, blocks)| share.exchange.submit(call, operation, blocks)).collect();
        let is_paced = size != Size::Short && self.daemons < self.shares.len();
        let (began, is_supplied) = (now, false);
        let call = Running {
            call,
            operation,
            size,
            blocks,
            numbers,
            began,
            is_supplied,
            timings,
            is_paced,
        };
        self.running.push_back(call);
    }

    fn submit_report(&mut self, call: u32) {
        let measured = self.unreported.take();
        let values = self.split.report(
            measured.as_ref().map(|call| Timing { shares: &call.timings, size: call.size }),
        );
        let operation =
            Operation { value_type: ValueType::F32, op: Op::Max, len: values.len() as u64 };
        let (share, blocks) = (self.split.lead(), 0..operation.blocks(self.payload) as u32);
        let end = self.shares[share].exchange.submit(call, operation, blocks).end;
        self.report = Some(Report { call, values, share, end });
    }

    /// Keeps the embedded shares in step with the daemons. Left alone they would take the hosts'
    /// links first, and the daemons would finish with those links half empty.
    fn hold_embedded_back(&mut self, now: Duration) {
        let (daemons, embedded) = self.shares.split_at_mut(self.daemons);
        for call in self.running.iter_mut().filter(|call| call.is_paced) {
            let (of_daemons, of_embedded) = call.numbers.split_at(self.daemons);
            let allowed = match call.size {
                Size::Calibration => progress(daemons, of_daemons, Exchange::done).floor(),
                _ => progress(daemons, of_daemons, Exchange::sent),
            };
            if allowed < 1.0 {
                let allowed =
                    if call.size == Size::Calibration { 0.0 } else { allowed + HEAD_START };
                for (share, numbers) in embedded.iter_mut().zip(of_embedded) {
                    let blocks = allowed.min(1.0) * (numbers.end - numbers.start) as f64;
                    share.exchange.set_limit(numbers.start + blocks.ceil() as u64);
                }
                return;
            }
            call.is_paced = false;
            if call.size == Size::Calibration {
                call.began = now;
            }
        }
        embedded.iter_mut().for_each(|share| share.exchange.set_limit(u64::MAX));
    }

    /// A share whose window a loss has shrunk would fall behind, and end the call alone with all
    /// hosts on its one link. When the others wait for it, their queues drain and it catches up.
    fn keep_embedded_together(&mut self) {
        let embedded = &mut self.shares[self.daemons..];
        for call in &self.running {
            let numbers = &call.numbers[self.daemons..];
            let each = embedded.chunks(1).zip(numbers.chunks(1));
            let slowest = each
                .map(|(share, numbers)| progress(share, numbers, Exchange::sent))
                .fold(1.0, f64::min);
            if slowest < 1.0 {
                for (share, numbers) in embedded.iter_mut().zip(numbers) {
                    let blocks = slowest * (numbers.end - numbers.start) as f64;
                    share.exchange.stay_near(numbers.start + blocks.ceil() as u64);
                }
                return;
            }
        }
    }

    pub fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        self.shares.iter().map(|share| &share.exchange)
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.shares.iter().filter_map(|share| share.exchange.next_tick()).min()
    }

    /// From now on, a round that is found to be incomplete never will be.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.shares.iter_mut().for_each(|share| share.exchange.set_timeout(timeout));
    }

    pub fn note_departure(&mut self, now: Duration) {
        self.shares.iter_mut().for_each(|share| share.exchange.note_departure(now));
    }

    pub fn statistics(&self) -> Statistics {
        self.exchanges().map(Exchange::statistics).fold(Statistics::default(), Statistics::plus)
    }
}

/// The part of some shares' blocks that `count` has got past, which is 1 if they have none.
fn progress(shares: &[Share], numbers: &[Range<u64>], count: fn(&Exchange) -> u64) -> f64 {
    let (mut past, mut all) = (0, 0);
    for (share, &Range { start, end }) in shares.iter().zip(numbers) {
        past += count(&share.exchange).clamp(start, end) - start;
        all += end - start;
    }
    if all == 0 { 1.0 } else { past as f64 / all as f64 }
}

#[cfg(test)]
mod tests {
    use swml_wire::native::Header;

    use super::{super::Plan, *};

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
        // Each gets two windows past the other's progress. The lead has 129 of the 256 blocks.
        assert_eq!([0, 1, 0].map(&mut run_alone), [16, 32, 33]);
    }
}
