//! The native protocol's slots. They know nothing of frames.
//!
//! A slot *parks* each rank's values until the last arrives, and then reduces all of them in rank
//! order. The result stays as a finished datagram while the next round is parked. Every rank has
//! sent to that round by the time that it completes, so nobody still needs what it replaces.
//! `claims` is a short cut through the same states, for data that has not been checked.
//!
//! A block that has an *owner* is the same but for who has values: all ranks still send to each
//! round, and all are answered.
//!
//! Only a job's new epoch skips rounds, so a slot that gets a later round gives its own up. A
//! rank may then send the result itself, for the ranks that lack it.

mod borrowed;
mod claims;
mod memory;

use std::{cmp::Ordering, io, ops::Range};

use arrayvec::ArrayVec;
use swml_wire::{
    MAX_WORKERS,
    native::{
        Block, Feedback, HEADER_LEN, Header, Kind, Operation, Pattern, RoundState, marks_len,
    },
};

use self::memory::{Results, Rooms};
use crate::{
    Latencies, Nanos, Ranks, SetReading, Verdict,
    per_rank::PerRank,
    reduce::{reduce, reduce_parts},
};

/// The size of a native job's slots, which is nothing until the job has formed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub payload: usize,
    pub slots: usize,
}

impl Layout {
    /// The memory that one slot takes for values.
    pub fn bytes_per_slot(payload: usize, workers: u8) -> usize {
        memory::stride(payload) * (usize::from(workers) + 1)
    }
}

/// A rank, and what it says that a round is for.
pub(crate) type Statement = (u8, Block);

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    /// The round that is being parked.
    round: u64,
    seen: Ranks,
    /// Those of them whose packets are only claims.
    held: Ranks,
    /// One of them whose values are still in its own memory.
    borrowed: Option<u8>,
    /// The ranks whose parked values are followed by marks.
    marked: Ranks,
    /// A rank whose parked values are the result already.
    final_rank: Option<u8>,
    /// The rank that owns this round's block, and the one that owned the last result's.
    owner: Option<u8>,
    result_owner: Option<(Pattern, u8)>,
    arrived: u8,
    /// The parking room that it has while `arrived` is above 0.
    room: u16,
    /// What the checked packets say, and what the claims do.
    feedback: Feedback,
    claimed_feedback: Feedback,
    /// When the round's first values came or, while it has none, when the last round completed.
    stamp: Nanos,
    /// The round's first rank, and the first that differed from it.
    first: Statement,
    dissenter: Option<Statement>,
    /// The bytes of each rank's values in this round, and of the last round's datagram.
    len: usize,
    result_len: usize,
    /// The buffer that has that datagram.
    result: u32,
    resends: u32,
}

impl Slot {
    /// The slot at the start of another round.
    #[inline(always)]
    fn in_round(&self, round: u64) -> Self {
        Self { round, result: self.result, resends: self.resends, ..Self::default() }
    }

    /// Whether the block still gets exactly one owner, if the next packet says this.
    #[inline(always)]
    fn may_be_owner(&self, is_owner: bool, workers: u8) -> bool {
        match self.owner {
            Some(_) => !is_owner,
            None => is_owner || self.arrived + 1 < workers,
        }
    }

    /// Notes a rank's packet with `len` bytes of values, which is not the round's last.
    #[inline(always)]
    fn enter(&mut self, header: &Header, len: usize, rooms: &mut Rooms, now: Nanos) {
        if self.arrived == 0 {
            (self.first, self.len, self.stamp) = ((header.rank, header.block), len, now);
            self.room = rooms.take();
        }
        if header.is_owner {
            (self.owner, self.len) = (Some(header.rank), len);
        }
        self.seen.insert(header.rank);
        self.arrived += 1;
    }
}

pub(crate) struct NativeSlots {
    workers: u8,
    payload: usize,
    slots: Box<[Slot]>,
    rooms: Rooms,
    /// For each room and rank, the address of the datagram that is held or the values that are borrowed.
    held: PerRank<usize>,
    is_borrowing: bool,
    results: Results,
    ranks_in_parts: Option<usize>,
    /// The latest round that a slot has skipped to. Nobody waits for a slot that is behind it.
    first_round: u64,
    pub latencies: Latencies,
}

impl NativeSlots {
    pub fn new(Layout { payload, slots }: Layout, workers: u8) -> io::Result<Self> {
        Ok(Self {
            workers,
            payload,
            slots: (0..slots as u32).map(|result| Slot { result, ..Slot::default() }).collect(),
            rooms: Rooms::new(slots, workers, payload)?,
            held: PerRank::new(slots, workers)?,
            is_borrowing: false,
            results: Results::new(slots, payload)?,
            ranks_in_parts: None,
            first_round: 0,
            latencies: Latencies::default(),
        })
    }

    pub fn for_parts(self, ranks_in_parts: Option<usize>) -> Self {
        Self { ranks_in_parts, ..self }
    }

    /// Takes the intact data of one of the job's ranks, or its request with no body, for a slot that
    /// is [settled](Self::settle). After `Completed` every rank is owed the [result](Self::result)
    /// or a receipt, and after `Resent` the sender is.
    #[inline(always)]
    pub fn contribute(&mut self, header: &Header, body: &[u8], now: Nanos) -> Verdict {
        let Header { rank, block, .. } = *header;
        let Some(slot) = self.slots.get_mut(usize::from(header.slot)) else {
            return Verdict::BadHeader;
        };
        assert!(slot.held.is_empty(), "the slot is not settled");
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
                if slot.arrived > 0 {
                    self.rooms.free(slot.room);
                }
                *slot = slot.in_round(header.round);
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

        if slot.arrived > 0 && (block != slot.first.1 || slot.dissenter.is_some()) {
            slot.dissenter.get_or_insert((rank, block));
            return Verdict::CallMismatch;
        }
        if slot.arrived > 0 && len != slot.len && !pattern.is_gather() {
            return Verdict::WrongSize;
        }
        slot.feedback = slot.feedback.merge(header.feedback);
        if slot.seen.contains(rank) {
            return Verdict::Repeated;
        }
        if pattern.has_owners() && !slot.may_be_owner(header.is_owner, self.workers) {
            return Verdict::BadHeader;
        }
        if slot.arrived + 1 == self.workers {
            self.complete(header, body, len, now);
            return Verdict::Completed;
        }
        slot.enter(header, len, &mut self.rooms, now);
        if header.is_marked {
            slot.marked.insert(rank);
        }
        if header.is_final {
            slot.final_rank = Some(rank);
        }
        self.keep(header, body);
        Verdict::Added
    }

    /// The last rank's `len` bytes of values are read where they are, in its packet.
    #[inline(never)]
    fn complete(&mut self, header: &Header, body: &[u8], len: usize, now: Nanos) {
        let slot = &self.slots[usize::from(header.slot)];
        let Operation { pattern, value_type, op, .. } = header.block.operation;
        let len = if pattern.is_gather() && !header.is_owner { slot.len } else { len };
        let input = |rank| match slot.marked.contains(rank) {
            _ if rank == header.rank => body,
            _ if let Some(values) = slot.borrowed_from(rank, &self.held) => values,
            true => {
                self.rooms.parked(slot.room, rank, len + marks_len(len / value_type.wire_size()))
            }
            false => self.rooms.parked(slot.room, rank, len),
        };
        let (result, sealer) =
            (self.results.spare(HEADER_LEN + len), header.of_result(slot.feedback));
        let only_giver = match pattern.is_gather() {
            true => slot.owner.or(Some(header.rank)),
            false => slot.final_rank.or(header.is_final.then_some(header.rank)),
        };
        if let Some(rank) = only_giver {
            sealer.write(&input(rank)[..len], result);
        } else {
            let mut inputs = ArrayVec::<_, MAX_WORKERS>::new();
            inputs.extend((0..self.workers).map(input));
            let values = &mut result[HEADER_LEN..];
            match self.ranks_in_parts {
                Some(ranks) => reduce_parts(value_type, op, &inputs, ranks, values),
                None => reduce(value_type, op, &inputs, values),
            }
            sealer.seal(result);
        }
        self.close_round(header, HEADER_LEN + len, now);
    }

    /// Makes the spare buffer the result of the round that `last` has completed.
    #[inline(always)]
    fn close_round(&mut self, last: &Header, result_len: usize, now: Nanos) {
        let slot = &mut self.slots[usize::from(last.slot)];
        // A lone rank's round has no room, and takes no time.
        let began = if slot.arrived > 0 { slot.stamp } else { now };
        if slot.arrived > 0 {
            self.rooms.free(slot.room);
        }
        self.latencies.record(now.saturating_sub(began));
        let owner = slot.owner.or(last.is_owner.then_some(last.rank));
        *slot = Slot {
            result: self.results.exchange(slot.result),
            result_len,
            result_owner: owner.map(|owner| (last.block.operation.pattern, owner)),
            stamp: now,
            ..slot.in_round(slot.round + 1)
        };
    }

    /// The datagram with the slot's latest result, which is the same for all ranks.
    #[inline(always)]
    pub fn result(&self, slot: usize) -> &[u8] {
        let Slot { result, result_len, .. } = self.slots[slot];
        self.results.get(result, result_len)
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
    pub fn disagreement(&self, slot: usize) -> Option<[Statement; 2]> {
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
        let is_used = |slot: &Slot| slot.round + u64::from(slot.arrived > 0) > self.first_round;
        let slots = slots.filter(move |(_, slot)| is_used(slot));
        slots.map(|(number, slot)| {
            let is_filling = slot.arrived > 0;
            SetReading {
                slot: number,
                set: (slot.round - u64::from(!is_filling)) as u8 & 1,
                seen: if is_filling { slot.seen } else { Ranks::first(self.workers) },
                missing: if is_filling { self.workers - slot.arrived } else { 0 },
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
