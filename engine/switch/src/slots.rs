//! The slot state machine. It knows nothing of frames.
//!
//! A slot sums one packet from each rank, again and again. It has two *sets*, which workers use in
//! turn, so that one can collect the next sum while the other keeps the last result as a *shadow
//! copy*, for a rank that has lost it. A set has a bit for each rank, which tells a retransmission
//! from new data. The bit is cleared when that rank sends to the other set, since it does so only
//! once it has this set's result. `docs/tofino/protocol.md` has a diagram of the states.
//!
//! That rule fails if a copy of a packet arrives after its sender's next. A reorder-safe job has a
//! [`Round`] in each packet, and a set is then cleared by the first packet of a later round. In
//! other jobs, `late` keeps such copies away.

use std::{io, ops::Range};

use bytemuck::{Pod, Zeroable};
use swml_wire::{MAX_WORKERS, PayloadSize};

use crate::{Latencies, Nanos, SetReading, Verdict, sum, zeroed::Zeroed};

/// A set of ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Ranks([u64; MAX_WORKERS / 64]);

impl Ranks {
    /// The ranks below `count`, which is at least 1.
    pub(crate) fn first(count: u8) -> Self {
        let bits = u128::MAX >> (MAX_WORKERS - usize::from(count));
        Self([bits as u64, (bits >> 64) as u64])
    }

    #[inline(always)]
    fn place(rank: u8) -> (usize, u64) {
        (usize::from(rank) % MAX_WORKERS / 64, 1 << (rank % 64))
    }

    #[inline(always)]
    pub fn contains(&self, rank: u8) -> bool {
        let (word, bit) = Self::place(rank);
        self.0[word] & bit != 0
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0[0] | self.0[1] == 0
    }

    /// Bit `r` is rank `r`.
    pub fn bits(&self) -> u128 {
        u128::from(self.0[1]) << 64 | u128::from(self.0[0])
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = u8> {
        let mut bits = self.bits();
        std::iter::from_fn(move || {
            let rank = (bits != 0).then(|| bits.trailing_zeros() as u8)?;
            bits &= bits - 1;
            Some(rank)
        })
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, rank: u8) {
        let (word, bit) = Self::place(rank);
        self.0[word] |= bit;
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, rank: u8) {
        let (word, bit) = Self::place(rank);
        self.0[word] &= !bit;
    }
}

/// Orders the uses of a set, in a reorder-safe job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Round {
    /// The job number, widened so that it never wraps. It is above 0.
    pub call: u64,
    pub tsi: u32,
}

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Position(u8);

impl Position {
    /// A UDP packet is a message by itself.
    pub const ONLY: Self = Self::new(true, true);

    #[inline(always)]
    pub const fn new(is_first: bool, is_last: bool) -> Self {
        Self((is_first as u8) << 1 | is_last as u8)
    }

    #[inline(always)]
    pub fn is_first(self) -> bool {
        self.0 & 2 != 0
    }

    #[inline(always)]
    pub fn is_last(self) -> bool {
        self.0 & 1 != 0
    }
}

/// One worker's packet for one slot.
pub struct Contribution<'a> {
    pub rank: u8,
    pub slot: usize,
    pub set: u8,
    /// Only a reorder-safe UDP job has one.
    pub round: Option<Round>,
    /// All ranks must agree on this.
    pub position: Position,
    pub exponents: [i8; 2],
    pub values: &'a [u8],
}

/// Half of a slot, without its values.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Set {
    pub seen: Ranks,
    /// When the first contribution came or, once none is missing, the last.
    pub stamp: Nanos,
    call: u64,
    tsi: u32,
    /// How many ranks have yet to contribute. It is 0 in a shadow copy.
    pub missing: u8,
    position: Position,
    pub exponents: [i8; 2],
    /// These two counts wrap around.
    pub completions: u32,
    pub resends: u32,
}

impl Set {
    #[inline(always)]
    fn round(&self) -> Round {
        Round { call: self.call, tsi: self.tsi }
    }

    /// Whether `round` can be the slot's next, and this the set whose turn it is.
    ///
    /// A set that is filling gives way even to an earlier round. One of the two is then a late
    /// packet whose job number has wrapped, and the other wins because its ranks retransmit.
    #[inline(always)]
    fn may_begin(&self, round: Round, other: &Self) -> bool {
        let has_turn = other.missing == 0 && (self.missing > 0 || self.round() <= other.round());
        has_turn && round > other.round()
    }
}

/// A job's slots.
pub struct Slots {
    workers: u8,
    sets: Zeroed<[Set; 2]>,
    /// The sums stay big-endian, so that a result is sent by copying it.
    values: Zeroed<u8>,
    /// No slot from here on has been used.
    used: usize,
    pub(crate) latencies: Latencies,
}

impl Slots {
    pub fn new(count: usize, largest: PayloadSize, workers: u8) -> io::Result<Self> {
        Ok(Self {
            workers,
            sets: Zeroed::new(count)?,
            values: Zeroed::new(count * 2 * largest.bytes())?,
            used: 0,
            latencies: Latencies::default(),
        })
    }

    /// Sums a contribution unless it has been summed before. After `Completed` every rank is owed
    /// the result, and after `Resent` the sender is.
    #[inline(always)]
    pub fn contribute(&mut self, packet: &Contribution<'_>, now: Nanos) -> Verdict {
        self.contribute_with(packet, now, sum::add)
    }

    /// As [`Slots::contribute`]. `add` is one of those in [`sum`].
    #[inline(always)]
    pub(crate) fn contribute_with(
        &mut self,
        packet: &Contribution<'_>,
        now: Nanos,
        add: impl FnOnce(&mut [u8], &[u8]),
    ) -> Verdict {
        let offset = self.offset(packet);
        let [even, odd] = &mut self.sets[packet.slot];
        let (set, other) = if packet.set == 0 { (even, odd) } else { (odd, even) };

        if let Some(round) = packet.round.filter(|&round| round != set.round()) {
            if !set.may_begin(round, other) {
                return Verdict::LateDuplicate;
            }
            (set.seen, set.call, set.tsi) = (Ranks::default(), round.call, round.tsi);
        }

        let is_first = set.seen.is_empty();
        if !is_first {
            if set.position != packet.position {
                return Verdict::MessageMismatch;
            }
            if set.seen.contains(packet.rank) {
                if set.missing > 0 {
                    return Verdict::Repeated;
                }
                set.resends = set.resends.wrapping_add(1);
                return Verdict::Resent;
            }
            // New data cannot come before the other set's round has emptied this one.
            if set.missing == 0 {
                return Verdict::LateDuplicate;
            }
        }
        set.seen.insert(packet.rank);
        if packet.round.is_none() {
            // A worker moves on only once it has the other set's result.
            other.seen.remove(packet.rank);
        }

        let len = packet.values.len();
        let sums = &mut self.values[offset..][..len];
        if is_first {
            sums.copy_from_slice(packet.values);
            set.exponents = packet.exponents;
            set.position = packet.position;
            set.missing = self.workers;
            set.stamp = now;
            self.used = self.used.max(packet.slot + 1);
        } else {
            add(sums, packet.values);
            let ([a, b], [c, d]) = (set.exponents, packet.exponents);
            set.exponents = [a.max(c), b.max(d)];
        }

        set.missing -= 1;
        if set.missing > 0 {
            return Verdict::Added;
        }
        self.latencies.record(now.saturating_sub(set.stamp));
        set.stamp = now;
        set.completions = set.completions.wrapping_add(1);
        Verdict::Completed
    }

    /// Empties the set that `packet` is for, which the switch itself never needs to do.
    pub fn clear(&mut self, packet: &Contribution<'_>) {
        self.sets[packet.slot][usize::from(packet.set)].seen = Ranks::default();
    }

    /// The set that `packet` went to, and its sums.
    #[inline(always)]
    pub(crate) fn result(&self, packet: &Contribution<'_>) -> (&Set, &[u8]) {
        let len = packet.values.len();
        let sums = &self.values[self.offset(packet)..][..len];
        (&self.sets[packet.slot][usize::from(packet.set)], sums)
    }

    pub(crate) fn is_filling(&self, slot: usize, set: u8) -> bool {
        self.sets[slot][usize::from(set)].missing > 0
    }

    pub(crate) fn used(&self) -> usize {
        self.used
    }

    /// Describes both sets of each slot in `range` that holds anything.
    pub(crate) fn readings(&self, range: Range<usize>) -> impl Iterator<Item = SetReading> {
        let slots = (range.start as u16..).zip(&self.sets[range]);
        let slots = slots.filter(|(_, sets)| sets.iter().any(|set| !set.seen.is_empty()));
        slots.flat_map(|(slot, sets)| {
            (0..).zip(sets).map(move |(number, set)| SetReading {
                slot,
                set: number,
                seen: set.seen,
                missing: set.missing,
                exponents: set.exponents,
                since: set.stamp,
                completions: set.completions,
                resends: set.resends,
            })
        })
    }

    /// Workers go through the slots in order in one set, which this keeps together for the prefetcher.
    #[inline(always)]
    fn offset(&self, packet: &Contribution<'_>) -> usize {
        (usize::from(packet.set) * self.sets.len() + packet.slot) * packet.values.len()
    }
}

#[cfg(test)]
mod search;
