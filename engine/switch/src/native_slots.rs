//! The native protocol's slots. They know nothing of frames.
//!
//! A slot *parks* each rank's values until the last arrives, and then reduces all of them in rank
//! order. The result stays as a finished datagram while the next round is parked. Every rank has
//! sent to that round by the time that it completes, so nobody still needs what it overwrites.
//!
//! A block that has an *owner* is the same but for who has values: all ranks still send to each
//! round, and all are answered.
//!
//! Only a job's new epoch skips rounds, so a slot that gets a later round gives its own up. A
//! rank may then send the result itself, for the ranks that lack it.

use std::{cmp::Ordering, io, ops::Range};

use arrayvec::ArrayVec;
use swml_wire::{
    MAX_WORKERS,
    native::{
        Block, Feedback, HEADER_LEN, Header, Kind, Operation, Pattern, RoundState, marks_len,
    },
};

use crate::{
    Latencies, Nanos, Ranks, SetReading, Verdict,
    reduce::{reduce, reduce_parts},
    zeroed::Zeroed,
};

const CACHE_LINE: usize = 64;
/// A result's header starts this far into a cache line, so that its values start the next.
const RESULT_START: usize = CACHE_LINE - HEADER_LEN;

/// The size of a native job's slots, which is nothing until the job has formed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub payload: usize,
    pub slots: usize,
}

impl Layout {
    /// The memory that one slot takes for values.
    pub fn bytes_per_slot(payload: usize, workers: u8) -> usize {
        payload.next_multiple_of(CACHE_LINE) * (usize::from(workers) + 1) + CACHE_LINE
    }
}

/// A rank, and what it says that a round is for.
pub(crate) type Claim = (u8, Block);

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    /// The round that is being parked.
    round: u64,
    seen: Ranks,
    /// The ranks whose parked values are followed by marks.
    marked: Ranks,
    /// A rank whose parked values are the result already.
    final_rank: Option<u8>,
    /// The rank that owns this round's block, and the one that owned the last result's.
    owner: Option<u8>,
    result_owner: Option<(Pattern, u8)>,
    parked: u8,
    /// The parking room that it holds while `parked` is above 0.
    room: u16,
    feedback: Feedback,
    /// When the round's first values came or, while it has none, when the last round completed.
    stamp: Nanos,
    /// The round's first rank, and the first that differed from it.
    first: Claim,
    dissenter: Option<Claim>,
    /// The bytes of each rank's values in this round, and of the last round's datagram.
    len: usize,
    result_len: usize,
    resends: u32,
}

pub(crate) struct NativeSlots {
    workers: u8,
    payload: usize,
    /// The distance between two ranks' parked values.
    stride: usize,
    slots: Box<[Slot]>,
    /// Each room holds all ranks' values. There are as many as slots, but the one that was freed
    /// last is used next, so that few of them pass through the cache.
    rooms: Zeroed<u8>,
    free_rooms: Vec<u16>,
    results: Zeroed<u8>,
    ranks_in_parts: Option<usize>,
    /// The latest round that a slot has skipped to. Nobody waits for a slot that is behind it.
    first_round: u64,
    pub latencies: Latencies,
}

impl NativeSlots {
    pub fn new(Layout { payload, slots }: Layout, workers: u8) -> io::Result<Self> {
        let stride = payload.next_multiple_of(CACHE_LINE);
        Ok(Self {
            workers,
            payload,
            stride,
            slots: vec![Slot::default(); slots].into(),
            rooms: Zeroed::new(slots * usize::from(workers) * stride)?,
            free_rooms: (0..slots).rev().map(|room| room as u16).collect(),
            results: Zeroed::new(slots * (CACHE_LINE + stride))?,
            ranks_in_parts: None,
            first_round: 0,
            latencies: Latencies::default(),
        })
    }

    pub fn for_parts(self, ranks_in_parts: Option<usize>) -> Self {
        Self { ranks_in_parts, ..self }
    }

    /// Takes the data of one of the job's ranks, or its request with no body. After `Completed` every
    /// rank is owed the [result](Self::result) or a receipt, and after `Resent` the sender is.
    #[inline(always)]
    pub fn contribute(&mut self, header: &Header, body: &[u8], now: Nanos) -> Verdict {
        let Header { rank, block, .. } = *header;
        let Some(slot) = self.slots.get_mut(usize::from(header.slot)) else {
            return Verdict::BadHeader;
        };
        // The ranks may have agreed on less than the payload that there is room for.
        let Some(len) = header.values_len(body.len()).filter(|_| body.len() <= self.payload) else {
            return Verdict::WrongSize;
        };
        let (pattern, has_values) = (block.operation.pattern, header.kind == Kind::Data);
        let has_stray_flag = if pattern.has_owners() { header.is_final } else { header.is_owner };
        if has_stray_flag
            || (header.is_marked && self.ranks_in_parts.is_none())
            || has_values != pattern.sends_values(header.is_owner)
        {
            return Verdict::BadHeader;
        }
        match header.round.cmp(&slot.round) {
            Ordering::Equal if block.operation.is_defined() => {}
            Ordering::Greater if block.operation.is_defined() => {
                self.free_rooms.extend((slot.parked > 0).then_some(slot.room));
                *slot = Slot { round: header.round, resends: slot.resends, ..Slot::default() };
                self.first_round = self.first_round.max(header.round);
            }
            Ordering::Less if header.round + 1 == slot.round => {
                // Short data must not fetch a long result. A request has shown a ticket for that.
                let was_gather = slot.result_owner.is_some_and(|(pattern, _)| pattern.is_gather());
                let fits =
                    if has_values { HEADER_LEN + len == slot.result_len } else { was_gather };
                if !fits {
                    return Verdict::WrongSize;
                }
                slot.resends = slot.resends.wrapping_add(1);
                return Verdict::Resent;
            }
            Ordering::Less => return Verdict::LateDuplicate,
            _ => return Verdict::BadHeader,
        }

        if slot.parked == 0 {
            (slot.first, slot.len, slot.stamp) = ((rank, block), len, now);
            slot.room = self.free_rooms.pop().expect("there is a room for each slot");
        } else if block != slot.first.1 || slot.dissenter.is_some() {
            slot.dissenter.get_or_insert((rank, block));
            return Verdict::CallMismatch;
        } else if len != slot.len && !pattern.is_gather() {
            return Verdict::WrongSize;
        }
        slot.feedback = slot.feedback.merge(header.feedback);
        if slot.seen.contains(rank) {
            return Verdict::Repeated;
        }
        let is_last = slot.parked + 1 == self.workers;
        if pattern.has_owners() {
            match (slot.owner, header.is_owner) {
                (None, true) => (slot.owner, slot.len) = (Some(rank), len),
                (Some(_), false) => {}
                (None, false) if !is_last => {}
                // The block would have two owners, or none.
                _ => {
                    self.free_rooms.extend((slot.parked == 0).then_some(slot.room));
                    return Verdict::BadHeader;
                }
            }
        }
        if is_last {
            self.complete(header, body, now);
            return Verdict::Completed;
        }
        slot.seen.insert(rank);
        if header.is_marked {
            slot.marked.insert(rank);
        }
        if header.is_final {
            slot.final_rank = Some(rank);
        }
        slot.parked += 1;
        let place = usize::from(slot.room) * usize::from(self.workers) + usize::from(rank);
        self.rooms[place * self.stride..][..body.len()].copy_from_slice(body);
        Verdict::Added
    }

    /// The last rank's values are read where they are, in its packet.
    #[inline(never)]
    fn complete(&mut self, header: &Header, body: &[u8], now: Nanos) {
        let (index, workers) = (usize::from(header.slot), usize::from(self.workers));
        let Slot { room, len, marked, final_rank, owner, .. } = self.slots[index];
        let Operation { pattern, value_type, op, .. } = header.block.operation;
        let parked =
            &self.rooms[usize::from(room) * workers * self.stride..][..workers * self.stride];
        let mut inputs = ArrayVec::<_, MAX_WORKERS>::new();
        inputs.extend(parked.chunks_exact(self.stride).map(|room| &room[..len]));
        if !marked.is_empty() {
            let len = len + marks_len(len / value_type.wire_size());
            for rank in (0..self.workers).filter(|&rank| marked.contains(rank)).map(usize::from) {
                inputs[rank] = &parked[rank * self.stride..][..len];
            }
        }
        inputs[usize::from(header.rank)] = body;

        let start = self.result_start(index);
        let result = &mut self.results[start..][..HEADER_LEN + len];
        let values = &mut result[HEADER_LEN..];
        let final_rank = final_rank.or(header.is_final.then_some(header.rank));
        match (if pattern.is_gather() { owner } else { final_rank }, self.ranks_in_parts) {
            (Some(rank), _) => values.copy_from_slice(&inputs[usize::from(rank)][..len]),
            (None, Some(ranks)) => reduce_parts(value_type, op, &inputs, ranks, values),
            (None, None) => reduce(value_type, op, &inputs, values),
        }
        let slot = &mut self.slots[index];
        let feedback = slot.feedback;
        let (kind, is_marked, is_final, is_owner) = (Kind::Result, false, false, false);
        Header { kind, feedback, is_marked, is_final, is_owner, ..*header }.seal(result);

        self.latencies.record(now.saturating_sub(slot.stamp));
        let (round, resends, result_len) = (slot.round + 1, slot.resends, result.len());
        let result_owner = owner.map(|owner| (pattern, owner));
        *slot = Slot { round, resends, result_len, result_owner, stamp: now, ..Slot::default() };
        self.free_rooms.push(room);
    }

    #[inline(always)]
    fn result_start(&self, slot: usize) -> usize {
        slot * (CACHE_LINE + self.stride) + RESULT_START
    }

    /// The datagram with the slot's latest result, which is the same for all ranks.
    #[inline(always)]
    pub fn result(&self, slot: usize) -> &[u8] {
        &self.results[self.result_start(slot)..][..self.slots[slot].result_len]
    }

    /// That result's pattern and owner, unless it is an allreduce's.
    #[inline(always)]
    pub fn result_owner(&self, slot: usize) -> Option<(Pattern, u8)> {
        self.slots[slot].result_owner
    }

    /// The datagram for the ranks that do not need that result's values.
    pub fn receipt(&self, slot: usize) -> [u8; HEADER_LEN] {
        let (header, _) = Header::parse(self.result(slot)).expect("the slot has a result");
        let mut receipt = [0; HEADER_LEN];
        Header { kind: Kind::Receipt, ..header }.seal(&mut receipt);
        receipt
    }

    /// The two ranks that were first found to differ in the slot's current round.
    pub fn disagreement(&self, slot: usize) -> Option<[Claim; 2]> {
        Some([self.slots[slot].first, self.slots[slot].dissenter?])
    }

    pub fn state(&self, slot: usize, round: u64, rank: u8) -> RoundState {
        match self.slots.get(slot) {
            Some(slot) if round < slot.round => RoundState::Complete,
            Some(slot) if round > slot.round => RoundState::Missing,
            Some(Slot { dissenter: Some(_), .. }) => RoundState::Mismatched,
            Some(slot) if slot.seen.contains(rank) => RoundState::Waiting,
            _ => RoundState::Missing,
        }
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// Describes each slot in `range` that has been used, as the set that the Tofino would be using.
    pub fn readings(&self, range: Range<usize>) -> impl Iterator<Item = SetReading> {
        let slots = (range.start as u16..).zip(&self.slots[range]);
        let is_used = |slot: &Slot| slot.round + u64::from(slot.parked > 0) > self.first_round;
        let slots = slots.filter(move |(_, slot)| is_used(slot));
        slots.map(|(number, slot)| {
            let is_filling = slot.parked > 0;
            SetReading {
                slot: number,
                set: (slot.round - u64::from(!is_filling)) as u8 & 1,
                seen: if is_filling { slot.seen } else { Ranks::first(self.workers) },
                missing: if is_filling { self.workers - slot.parked } else { 0 },
                exponents: [0; 2],
                since: slot.stamp,
                completions: slot.round as u32,
                resends: slot.resends,
            }
        })
    }
}

#[cfg(test)]
mod search;
