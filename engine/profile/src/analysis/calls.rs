//! Sorts rounds into allreduce calls, which the wire marks only by numbers that start again.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use swml_wire::Transport;

use super::rounds::Round;
use crate::sample::Nanos;

/// A call whose rounds are still coming in.
#[derive(Debug)]
pub struct OpenCall {
    id: u64,
    number: u8,
    /// The job's count of results when it began.
    opened: u64,
    /// False if the recording began in its middle.
    pub is_whole: bool,
    /// When the call before it let the ranks go.
    pub ready: Option<Nanos>,
    pub start: Nanos,
    pub end: Nanos,
    pub bytes: u64,
    /// How many followed slots, or RoCE queues, take part.
    pub lanes: u64,
    /// The bytes of the first window.
    pub window_bytes: u64,
    /// Slot time: the sum over its rounds, from when each could begin to its result.
    pub cycles: Nanos,
    pub ranks: Vec<RankInCall>,
}

#[derive(Clone, Copy, Debug)]
pub struct RankInCall {
    pub start: Nanos,
    /// When the last packet of its first window came.
    pub window_sent: Nanos,
    /// Slot time that it waited for others, and that the median rank waited for it.
    pub waiting: Nanos,
    pub holding: Nanos,
}

/// The last round of a slot. For RoCE, only the slot of a message's last packet has one.
#[derive(Clone, Copy, Debug)]
struct Lane {
    call: u64,
    index: u32,
    /// By how much the index last rose.
    step: u32,
    completed: Nanos,
    order: u64,
}

/// Where a round belongs.
#[derive(Debug)]
pub struct Place<'a> {
    pub call: &'a mut OpenCall,
    /// When the result came that freed the slot. The first window of a call has none.
    pub released: Option<Nanos>,
    /// Sorts the rounds in the order in which a worker sends them.
    pub turn: (u64, u32),
    /// A call that this round has pushed out.
    pub closed: Option<OpenCall>,
}

#[derive(Debug, Default)]
pub struct Calls {
    lanes: FxHashMap<u16, Lane>,
    /// The newest, and the one before it, whose last results may yet come from another core.
    open: VecDeque<OpenCall>,
    results: u64,
    last_result: Nanos,
}

impl Calls {
    pub fn place(&mut self, round: &Round<'_>, transport: Transport) -> Place<'_> {
        let sample = round.last;
        let lane = self.lanes.get(&sample.slot).copied();
        let step = lane.map_or(0, |lane| match transport {
            Transport::Udp => sample.index.saturating_sub(lane.index),
            Transport::Roce => message_id_step(lane, sample.index),
        });
        let is_same = |call: &OpenCall| call.number == sample.call_number;
        let continued = lane.filter(|_| step > 0).and_then(|lane| {
            let position = self.open.iter().position(|call| call.id == lane.call && is_same(call));
            Some((position?, lane))
        });

        let mut closed = None;
        let (position, mut released, turn) = if let Some((position, lane)) = continued {
            (position, Some(lane.completed), (lane.order, 0))
        } else {
            let is_new_to_lane = |call: &OpenCall| lane.is_none_or(|lane| lane.call < call.id);
            let joined = self.open.iter().rposition(|call| is_same(call) && is_new_to_lane(call));
            let position = joined.unwrap_or_else(|| {
                closed = self.begin(round, lane, transport);
                self.open.len() - 1
            });
            self.open[position].lanes += 1;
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
        self.lanes.insert(sample.slot, Lane { call: call.id, index, step, completed, order });
        Place { call, released, turn, closed }
    }

    fn begin(
        &mut self,
        round: &Round<'_>,
        lane: Option<Lane>,
        transport: Transport,
    ) -> Option<OpenCall> {
        let previous = self.open.back();
        // A rank may have had its last result some time before the switch sent the very last.
        let ready = previous.map(|call| match lane {
            Some(lane) if lane.call == call.id => lane.completed,
            _ => call.end,
        });
        let first_index = match transport {
            Transport::Udp => 0,
            Transport::Roce => u32::from(round.last.slot),
        };
        let rank = RankInCall { start: Nanos::MAX, window_sent: 0, waiting: 0, holding: 0 };
        let call = OpenCall {
            id: previous.map_or(0, |call| call.id + 1),
            number: round.last.call_number,
            opened: self.results,
            is_whole: previous.is_some() || round.last.index <= first_index,
            ready,
            start: round.first_arrival,
            end: round.last.time,
            bytes: 0,
            lanes: 0,
            window_bytes: 0,
            cycles: 0,
            ranks: vec![rank; round.arrivals.len()],
        };
        self.open.push_back(call);
        if self.open.len() > 2 { self.open.pop_front() } else { None }
    }

    pub fn into_open(self) -> impl Iterator<Item = OpenCall> {
        self.open.into_iter()
    }
}

/// 0 if the ids started again. They have 16 bits, so a long call wraps, by its usual step.
fn message_id_step(lane: Lane, id: u32) -> u32 {
    let step = id.wrapping_sub(lane.index) & 0xffff;
    if id > lane.index || step == lane.step { step } else { 0 }
}
