//! Decides which block to send and which result counts. `recovery` deals with those that do not come.
//!
//! A rank numbers its blocks through all of its calls, and the number gives the slot and the round:
//!
//! ```text
//!        oldest        answered      next       answered + window
//! ─────────┼──────────────┼────────────┼───────────────┼──────────
//!   done     with holes     in flight     may be sent
//! ```

mod recovery;

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use swml_wire::native::{self, Block, Feedback, Header, Kind, Operation, Signal, Ticket};

pub use self::recovery::{DOUBT_AFTER, Symptom};
use super::{
    Blocks, Placement, Plan, query_timer::QueryTimer, reordering::Reordering, window::Window,
};
use crate::Statistics;

/// After any rank's loss, the path counts as lossy for this many blocks.
const LOSSY_BLOCKS: u64 = 4096;

/// A repair that all slots wait for is forgotten after this many blocks. This many call for more slots.
const BLOCKS_PER_STALL: u64 = 2048;
const STALLS: u64 = 3;

/// A batch is this part of the window, and at most this many blocks.
const BATCHES_PER_WINDOW: u64 = 3;
const MAX_BATCH: u64 = 8;

/// Why an exchange cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// In the same round, `rank` sent another block than this rank did.
    Mismatch { ours: Block, rank: u8, theirs: Block },
    /// The oldest round lacks a rank's data, and a rank has left.
    Abandoned,
    /// Another host has to redo a block that is in none of this one's calls.
    Diverged,
}

/// A datagram to send.
#[derive(Clone, Debug)]
pub struct Transmit {
    pub header: Header,
    /// For data or a request, this is the block's number, and whether it leaves for the first time.
    pub number: u64,
    pub is_new: bool,
    /// Data has this many bytes of values, and a query as many zeros. A request has the ticket.
    pub len: usize,
}

/// A block's number, the block, and its result unless a receipt has stood for that.
pub type Answer<'a> = (u64, Block, Option<&'a [u8]>);

/// The latest block that went to a slot.
#[derive(Clone, Copy, Debug, Default)]
struct Sent {
    block: Block,
    round: u64,
    is_owner: bool,
    is_awaited: bool,
    /// Its request has had a wrong ticket, which says nothing about the path.
    is_refused: bool,
    /// When it last left. If it `is_repeated`, either copy may be the one answered.
    left_at: Duration,
    is_repeated: bool,
    /// [`Exchange::order`] when it last left, or the greatest number while it waits to leave again.
    order: u64,
}

/// One thread's traffic with one share, in one track. After a [`Failure`] it must not be used again.
#[derive(Debug)]
pub struct Exchange {
    plan: Plan,
    placement: Arc<Placement>,
    ticket: Ticket,
    /// The blocks that have never been sent, with their calls.
    unsent: VecDeque<(u32, Operation, Blocks)>,
    submitted: u64,
    limit: u64,
    /// The blocks below this number have all of the host's values.
    supplied: u64,
    /// The blocks below this number are leaving now.
    batch_end: u64,
    sent: Vec<Sent>,
    /// The numbers in the diagram. `answered` is one past the highest that has its result.
    oldest: u64,
    answered: u64,
    next: u64,
    /// All hosts have the results below this number.
    known_to_all: u64,
    /// The blocks that must be sent again, each with the time until which its result may still come.
    lost: VecDeque<(u64, Duration)>,
    /// The blocks that have been, and still lack their results.
    repairs: u64,
    reordering: Reordering,
    lossy_until: u64,
    stalls_forgotten_at: u64,
    /// Counts datagrams. A status is evidence only about those that left before its query.
    order: u64,
    timer: QueryTimer,
    /// The blocks to ask about, as far as they lack their results.
    unasked: Range<u64>,
    /// A result has overtaken another since the last tick.
    has_new_hole: bool,
    window: Window,
    is_window_full: bool,
    /// [`Exchange::order`] when a rank was known to have left.
    abandoned_at: Option<u64>,
    /// When it last had a result or was told to wait for one, and its queries since then.
    last_good: Duration,
    vain_queries: u32,
    /// When the latest status came, and what that said of the oldest block.
    last_status: (Duration, Symptom),
    /// How many rounds each rank's data has completed.
    came_last: Vec<u64>,
    statistics: Statistics,
}

impl Exchange {
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            placement: Arc::default(),
            ticket: Ticket::default(),
            unsent: VecDeque::new(),
            limit: u64::MAX,
            supplied: u64::MAX,
            batch_end: 0,
            submitted: 0,
            sent: vec![Sent::default(); plan.slots],
            oldest: 0,
            answered: 0,
            next: 0,
            known_to_all: 0,
            lost: VecDeque::new(),
            repairs: 0,
            reordering: Reordering::default(),
            lossy_until: 0,
            stalls_forgotten_at: 0,
            order: 0,
            timer: QueryTimer::default(),
            unasked: 0..0,
            has_new_hole: false,
            window: Window::new(plan),
            is_window_full: false,
            abandoned_at: None,
            last_good: Duration::ZERO,
            vain_queries: 0,
            last_status: (Duration::ZERO, Symptom::Silence),
            came_last: vec![0; plan.workers],
            statistics: Statistics::default(),
        }
    }

    /// It needs this if any host has several ranks, or if it is to send the blocks that a host owns.
    pub fn with_placement(self, placement: Arc<Placement>) -> Self {
        Self { placement, ..self }
    }

    /// The body of its requests.
    pub fn ticket(&self) -> &Ticket {
        &self.ticket
    }

    pub fn plan(&self) -> Plan {
        self.plan
    }

    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    /// The recent round trip with its queues, or none until it has been measured.
    pub fn round_trip(&self) -> Duration {
        self.timer.round_trip()
    }

    pub fn came_last(&self) -> &[u64] {
        &self.came_last
    }

    /// Queues `blocks` of a call behind all earlier ones, and returns the numbers that they get.
    pub fn submit(
        &mut self,
        call: u32,
        operation: Operation,
        blocks: impl Into<Blocks>,
    ) -> Range<u64> {
        let blocks = blocks.into();
        let end = self.submitted + blocks.places.len() as u64;
        if end > self.submitted {
            self.unsent.push_back((call, operation, blocks));
        }
        std::mem::replace(&mut self.submitted, end)..end
    }

    /// All blocks below this number have their results.
    pub fn done(&self) -> u64 {
        self.oldest
    }

    /// No block from this number on has its result.
    pub fn answered(&self) -> u64 {
        self.answered
    }

    /// All hosts have the results below this number, as their data has said.
    pub fn known_to_all(&self) -> u64 {
        self.known_to_all
    }

    /// The numbers from [`Exchange::done`] on that have their results.
    pub fn answered_early(&self) -> impl Iterator<Item = u64> {
        (self.oldest..self.answered).filter(|&number| !self.is_awaited(number))
    }

    /// All blocks below this number have been sent.
    pub fn sent(&self) -> u64 {
        self.next
    }

    pub fn submitted(&self) -> u64 {
        self.submitted
    }

    /// It has used no round from this one on.
    pub fn next_round(&self) -> u64 {
        self.place(self.next).1 + 1
    }

    /// Whether any block lacks its result, apart from those that wait for a follower's values.
    pub fn has_work(&self) -> bool {
        self.oldest < self.submitted.min(self.supplied)
    }

    /// Says that only the blocks below this number can be sent. Returns whether that is more.
    pub fn supply(&mut self, supplied: u64) -> bool {
        std::mem::replace(&mut self.supplied, supplied) < supplied
    }

    /// Whether the path is too long for its slots, or they often wait for a repair.
    pub fn lacks_slots(&self) -> bool {
        self.window.lacks_slots()
            || self.stalls_forgotten_at > self.next + STALLS * BLOCKS_PER_STALL
    }

    /// See [`Window::needs_drain`].
    #[inline]
    pub fn needs_drain(&self) -> bool {
        self.is_window_full && !self.is_idle() && self.window.needs_drain()
    }

    pub fn drain(&mut self, now: Duration) {
        if !self.is_idle() {
            self.window.drain(self.next, now);
        }
    }

    /// Gives it the same window as the share's other track, while both have blocks in flight.
    pub fn even_out(&mut self, other: &mut Self) {
        if !self.is_idle() && !other.is_idle() {
            self.window.even_out(&mut other.window);
        }
    }

    /// Holds the blocks from this number on back.
    pub fn set_limit(&mut self, limit: u64) {
        self.limit = limit;
    }

    /// Lowers the limit to some `windows` past this number.
    pub fn stay_near(&mut self, number: u64, windows: f64) {
        self.limit =
            self.limit.min(number + (windows * self.window.packets() as f64).ceil() as u64);
    }

    /// From now on, a round that is found to be incomplete never will be.
    pub fn note_departure(&mut self, now: Duration) {
        self.abandoned_at.get_or_insert(self.order);
        self.timer.restart(now);
    }

    /// The next datagram to send, which from now on counts as sent.
    #[inline]
    pub fn poll_transmit(&mut self, now: Duration) -> Option<Transmit> {
        let is_lost = self.is_repair_due(now);
        if !is_lost && self.next == self.batch_end && !self.begin_batch() {
            self.window.pacer.rest(now);
            return self.query(now);
        }
        if !self.window.pacer.admit(now) {
            self.is_window_full = true;
            return self.query(now);
        }
        let number = if is_lost { self.next_lost() } else { self.next_new(now) }?;
        self.order += 1;
        self.statistics.packets_sent += 1;
        self.timer.on_data(now);
        let (slot, round) = self.place(number);
        let sent = &mut self.sent[slot];
        (sent.order, sent.left_at) = (self.order, now);
        let Sent { block, is_owner, .. } = *sent;
        let (kind, len) = match block.operation.pattern.sends_values(is_owner) {
            true => (Kind::Data, block.operation.block_len(block.index, self.plan.payload)),
            false => (Kind::Request, self.ticket.len()),
        };
        let feedback = Feedback::new(self.window.signal(), number - self.oldest);
        let header = Header { kind, feedback, is_owner, ..self.header(slot, round, block) };
        Some(Transmit { header, number, is_new: !is_lost, len })
    }

    #[inline]
    fn next_new(&mut self, now: Duration) -> Option<u64> {
        let &mut (call, operation, Blocks { host, ref mut places }) = self.unsent.front_mut()?;
        let block =
            Block { call, index: self.placement.index(operation, host, places.next()?), operation };
        if places.start == places.end {
            self.unsent.pop_front();
        }
        let is_owner = operation.pattern.has_owners()
            && self.placement.host_of(operation.segment_of(block.index)) == self.plan.rank;
        if self.is_idle() {
            (self.last_good, self.vain_queries) = (now, 0);
            self.timer.restart(now);
        }
        let (slot, round) = self.place(self.next);
        self.sent[slot] = Sent { block, round, is_owner, is_awaited: true, ..Sent::default() };
        self.next += 1;
        Some(self.next - 1)
    }

    /// Blocks wait until a few can leave together, which costs both ends far less than one by one.
    #[inline]
    fn begin_batch(&mut self) -> bool {
        let window = self.window.packets() as u64;
        let available = self.submitted.min(self.supplied);
        let (open, wanted) =
            (self.answered + window.saturating_sub(self.repairs), self.limit.min(available));
        let end = open.min(wanted).min(self.oldest + self.plan.slots as u64);
        self.is_window_full = open < wanted;
        let least = if self.is_idle() || end == available {
            1
        } else {
            (window / BATCHES_PER_WINDOW).clamp(1, MAX_BATCH.min(self.window.pacer.burst()))
        };
        self.batch_end = if end >= self.next + least { end } else { self.next };
        self.batch_end > self.next
    }

    /// Takes in any datagram from the switch. It returns each block's result once, which is empty
    /// for a receipt.
    #[inline]
    pub fn handle<'a>(
        &mut self,
        datagram: &'a [u8],
        now: Duration,
    ) -> Result<Option<(Block, &'a [u8])>, Failure> {
        let result = self.handle_if(native::is_intact, datagram, now)?;
        Ok(result.map(|(_, block, values)| (block, values.unwrap_or_default())))
    }

    /// As [`Exchange::handle`], with another check than the datagram's own.
    #[inline]
    pub fn handle_if<'a>(
        &mut self,
        is_intact: impl FnOnce(&[u8]) -> bool,
        datagram: &'a [u8],
        now: Duration,
    ) -> Result<Option<Answer<'a>>, Failure> {
        let is_ours = |(header, _): &(Header, _)| header.key == self.plan.key;
        if let Some((header, body)) = Header::parse(datagram).filter(is_ours)
            && let Some(slot) = usize::from(header.slot).checked_sub(self.plan.first_slot)
            && is_intact(datagram)
        {
            let (header, theirs) = (Header { slot: slot as u16, ..header }, header.block);
            let sent = self.awaited(slot, header.round).map(|sent| (sent.block, sent.is_owner));
            match (header.kind, sent) {
                (Kind::Result | Kind::Receipt, Some((ours, is_owner))) if ours == theirs => {
                    let len = ours.operation.block_len(ours.index, self.plan.payload);
                    let has_values = ours.operation.pattern.gets_values(is_owner);
                    let expected =
                        if has_values { (Kind::Result, len) } else { (Kind::Receipt, 0) };
                    if (header.kind, body.len()) == expected {
                        let number = self.take_result(&header, len, now);
                        return Ok(Some((number, ours, has_values.then_some(body))));
                    }
                }
                (Kind::Result | Kind::Receipt, None) => self.take_duplicate(slot, header.round),
                (Kind::Ticket, Some(_)) if let Ok(ticket) = body.try_into() => {
                    self.take_ticket(ticket, self.number(slot, header.round), now);
                    return Ok(None);
                }
                // Behind NAT, a reply that was meant for another rank can arrive here.
                (Kind::Mismatch, Some((ours, _))) if ours != theirs => {
                    return Err(Failure::Mismatch { ours, rank: header.rank, theirs });
                }
                (Kind::Status, _)
                    if header.rank == self.plan.rank && header.round >= self.plan.first_round =>
                {
                    return self.take_status(&header, body, now).map(|()| None);
                }
                _ => {}
            }
        }
        self.statistics.ignored_replies += 1;
        Ok(None)
    }

    #[inline]
    fn take_result(&mut self, header: &Header, len: usize, now: Duration) -> u64 {
        let sent = &mut self.sent[usize::from(header.slot)];
        sent.is_awaited = false;
        self.repairs -= u64::from(sent.is_repeated);
        let took = (!sent.is_repeated).then(|| now.saturating_sub(sent.left_at));
        self.timer.on_result(took, now);
        (self.last_good, self.vain_queries) = (now, 0);

        let (number, feedback) = (self.number(header.slot.into(), header.round), header.feedback);
        if took.is_none() && self.next + MAX_BATCH >= number + self.plan.slots as u64 {
            self.stalls_forgotten_at = self.stalls_forgotten_at.max(self.next) + BLOCKS_PER_STALL;
        }
        self.answered = self.answered.max(number + 1);
        self.known_to_all = self.known_to_all.max(number.saturating_sub(feedback.lead()));
        while self.oldest < self.answered && !self.is_awaited(self.oldest) {
            self.oldest += 1;
        }
        self.came_last.get_mut(usize::from(header.rank)).into_iter().for_each(|count| *count += 1);
        self.has_new_hole = self.oldest < self.answered;
        if feedback.signal >= Signal::Loss {
            self.lossy_until = self.next + LOSSY_BLOCKS;
        }
        self.window.on_result(feedback.signal, number, self.next, self.is_window_full);
        // A short block crosses each link sooner, and would make the others seem to have queued.
        let is_full = len + header.block.operation.value_type.wire_len(1) > self.plan.payload;
        if let Some(took) = took.filter(|_| is_full) {
            if header.kind == Kind::Receipt {
                self.window.note_receipt();
            }
            self.window.on_latency(took, number, self.next, now);
        }
        number
    }

    #[inline]
    fn is_awaited(&self, number: u64) -> bool {
        let (slot, round) = self.place(number);
        self.awaited(slot, round).is_some()
    }

    fn is_idle(&self) -> bool {
        self.oldest == self.next
    }

    #[inline]
    fn awaited(&self, slot: usize, round: u64) -> Option<&Sent> {
        self.sent.get(slot).filter(|sent| sent.is_awaited && sent.round == round)
    }

    /// The slot and the round of a block's number.
    #[inline]
    fn place(&self, number: u64) -> (usize, u64) {
        let slots = self.plan.slots as u64;
        ((number % slots) as usize, self.plan.first_round + number / slots)
    }

    #[inline]
    fn number(&self, slot: usize, round: u64) -> u64 {
        (round - self.plan.first_round) * self.plan.slots as u64 + slot as u64
    }

    #[inline]
    fn header(&self, slot: usize, round: u64, block: Block) -> Header {
        let (Plan { key, rank, .. }, slot) = (self.plan, (self.plan.first_slot + slot) as u16);
        Header { kind: Kind::Data, rank, key, slot, round, block, ..Header::default() }
    }
}
