//! Sorts rounds into allreduce calls, in the Tofino's format.
//!
//! The wire does not mark where a call begins. But the index in a slot's packets rises within a
//! call and starts again in the next, and over UDP the job number changes too. So a round continues
//! the call of its slot's last round if the index has risen. Otherwise it is the slot's first round
//! in an open call that the slot has had no part in yet, or else it begins a new call.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use swml_wire::Transport;
use swml_wire::native::Operation;

use super::rounds::Round;
use crate::sample::Nanos;

/// A call whose rounds are still coming in.
#[derive(Debug)]
pub struct OpenCall {
    pub id: u64,
    pub operation: Operation,
    /// The wire's job number, which is always 0 for RoCE.
    job_number: u16,
    /// The job's count of results when the call began.
    opened: u64,
    /// This is false if the recording began in the middle of the call.
    pub is_whole: bool,
    /// When the previous call ended, so that the ranks were free to begin this one.
    pub ready: Option<Nanos>,
    pub start: Nanos,
    pub first_result: Nanos,
    pub end: Nanos,
    pub bytes: u64,
    /// How many followed slots, or RoCE queues, take part.
    pub slots: u64,
    /// The bytes of the first window.
    pub window_bytes: u64,
    /// Slot time: the sum over its rounds, from when each could begin to its result.
    pub cycles: Nanos,
    pub ranks: Vec<RankInCall>,
}

impl OpenCall {
    /// The call that `round` begins. It has nothing of that round yet but its times.
    pub fn new(id: u64, round: &Round<'_>, is_whole: bool, ready: Option<Nanos>) -> Self {
        let rank = RankInCall {
            start: Nanos::MAX,
            sent_ahead: 0,
            window_sent: 0,
            waiting: 0,
            delaying: 0,
        };
        Self {
            id,
            operation: round.last.operation,
            job_number: round.last.call,
            opened: 0,
            is_whole,
            ready,
            start: round.first_arrival,
            first_result: round.last.time,
            end: round.last.time,
            bytes: 0,
            slots: 0,
            window_bytes: 0,
            cycles: 0,
            ranks: vec![rank; round.arrivals.len()],
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RankInCall {
    pub start: Nanos,
    /// When the last packet came that it sent before the call's first result.
    pub sent_ahead: Nanos,
    /// When the last packet of its first window came.
    pub window_sent: Nanos,
    /// The slot time that the rank waited for others.
    pub waiting: Nanos,
    /// The slot time that the median rank waited for this one.
    pub delaying: Nanos,
}

/// The last round of a slot. For RoCE, only the slot of a message's last packet has one.
#[derive(Clone, Copy, Debug)]
struct LastRound {
    call: u64,
    index: u32,
    /// By how much the index last rose.
    step: u32,
    completed: Nanos,
    order: u64,
}

/// Where a round belongs.
#[derive(Debug)]
pub struct Placement<'a> {
    pub call: &'a mut OpenCall,
    /// When the result came that freed the slot. The first window of a call has none.
    pub released: Option<Nanos>,
    /// Sorts the rounds in the order in which a worker sends them.
    pub send_order: (u64, u32),
    /// The oldest open call, if this round has begun a new one and so closed it.
    pub closed: Option<OpenCall>,
}

#[derive(Debug, Default)]
pub struct Calls {
    last_rounds: FxHashMap<u16, LastRound>,
    /// The newest call, and the one before it, whose last results may yet come from another core.
    open: VecDeque<OpenCall>,
    results: u64,
    last_result: Nanos,
}

impl Calls {
    pub fn place(&mut self, round: &Round<'_>, transport: Transport) -> Placement<'_> {
        let sample = round.last;
        let last = self.last_rounds.get(&sample.slot).copied();
        let step = last.map_or(0, |last| match transport {
            Transport::Udp => sample.index.saturating_sub(last.index),
            Transport::Roce => message_id_step(last, sample.index),
        });
        let is_same = |call: &OpenCall| call.job_number == sample.call;
        let continued = last.filter(|_| step > 0).and_then(|last| {
            let position = self.open.iter().position(|call| call.id == last.call && is_same(call));
            Some((position?, last))
        });

        let mut closed = None;
        let (position, mut released, send_order) = if let Some((position, last)) = continued {
            (position, Some(last.completed), (last.order, 0))
        } else {
            let is_new_to_slot = |call: &OpenCall| last.is_none_or(|last| last.call < call.id);
            let joined = self.open.iter().rposition(|call| is_same(call) && is_new_to_slot(call));
            let position = joined.unwrap_or_else(|| {
                closed = self.begin(round, last, transport);
                self.open.len() - 1
            });
            self.open[position].slots += 1;
            (position, None, (self.open[position].opened, sample.index))
        };

        let call = &mut self.open[position];
        // A worker with one packet in flight waits for the last result, whichever slot that had.
        let is_long = sample.time - round.first_arrival > crate::sample::MILLISECOND;
        if round.is_alone && is_long && call.bytes > 0 && self.last_result <= round.first_arrival {
            released = Some(self.last_result);
        }
        self.results += 1;
        self.last_result = sample.time;
        let (index, completed, order) = (sample.index, sample.time, self.results);
        self.last_rounds
            .insert(sample.slot, LastRound { call: call.id, index, step, completed, order });
        Placement { call, released, send_order, closed }
    }

    fn begin(
        &mut self,
        round: &Round<'_>,
        last: Option<LastRound>,
        transport: Transport,
    ) -> Option<OpenCall> {
        let previous = self.open.back();
        // A rank may have had its last result some time before the switch sent the very last.
        let ready = previous.map(|call| match last {
            Some(last) if last.call == call.id => last.completed,
            _ => call.end,
        });
        let first_index = match transport {
            Transport::Udp => 0,
            Transport::Roce => u32::from(round.last.slot),
        };
        let id = previous.map_or(0, |call| call.id + 1);
        let is_whole = previous.is_some() || round.last.index <= first_index;
        let call = OpenCall { opened: self.results, ..OpenCall::new(id, round, is_whole, ready) };
        self.open.push_back(call);
        if self.open.len() > 2 { self.open.pop_front() } else { None }
    }

    pub fn into_open(self) -> impl Iterator<Item = OpenCall> {
        self.open.into_iter()
    }
}

/// Returns how far a RoCE message id has risen, or 0 if the ids started again. They have 16 bits
/// and wrap in a long call, which shows in the step being the usual one.
fn message_id_step(last: LastRound, id: u32) -> u32 {
    let step = id.wrapping_sub(last.index) & 0xffff;
    if id > last.index || step == last.step { step } else { 0 }
}
