//! The slot state machine. It knows nothing of frames.

use std::{cmp::Ordering, io};

use bytemuck::{Pod, Zeroable};
use swml_wire::{MAX_WORKERS, PayloadSize};

use crate::{Latencies, Nanos, Verdict, sum::Adder, zeroed::Zeroed};

/// A set of ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Ranks([u64; MAX_WORKERS / 64]);

impl Ranks {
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

    #[inline(always)]
    fn insert(&mut self, rank: u8) {
        let (word, bit) = Self::place(rank);
        self.0[word] |= bit;
    }

    #[inline(always)]
    fn remove(&mut self, rank: u8) {
        let (word, bit) = Self::place(rank);
        self.0[word] &= !bit;
    }
}

/// Orders the uses of a set, in a reorder-safe job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Round {
    /// The job number, widened so that it never wraps. Above 0.
    pub call: u64,
    pub tsi: u32,
}

/// One worker's packet for one slot.
pub(crate) struct Contribution<'a> {
    pub rank: u8,
    pub slot: usize,
    pub set: u8,
    pub round: Option<Round>,
    /// Its place in an RDMA message, on which all ranks must agree.
    pub position: u8,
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
    pub missing: u8,
    position: u8,
    pub exponents: [i8; 2],
    /// Both wrap.
    pub completions: u32,
    pub resends: u32,
}

/// A job's slots.
pub(crate) struct Slots {
    workers: u8,
    adder: Adder,
    sets: Zeroed<[Set; 2]>,
    /// Big-endian, so that a result is sent by copying it.
    values: Zeroed<u8>,
    /// No slot from here on has been used.
    used: usize,
    pub latencies: Latencies,
}

impl Slots {
    pub fn new(count: usize, largest: PayloadSize, workers: u8) -> io::Result<Self> {
        Ok(Self {
            workers,
            adder: Adder::fastest(),
            sets: Zeroed::new(count)?,
            values: Zeroed::new(count * 2 * largest.bytes())?,
            used: 0,
            latencies: Latencies::default(),
        })
    }

    /// Sums a contribution unless it has been summed before. After `Completed` every rank is owed
    /// the [`result`](Self::result), and after `Resent` the sender is.
    #[inline(always)]
    pub fn contribute(&mut self, packet: &Contribution<'_>, now: Nanos) -> Verdict {
        let offset = self.offset(packet);
        let [even, odd] = &mut self.sets[packet.slot];
        let (set, other) = if packet.set == 0 { (even, odd) } else { (odd, even) };

        if let Some(round) = packet.round {
            match round.cmp(&Round { call: set.call, tsi: set.tsi }) {
                Ordering::Less => return Verdict::LateDuplicate,
                Ordering::Equal => {}
                Ordering::Greater => {
                    (set.seen, set.call, set.tsi) = (Ranks::default(), round.call, round.tsi);
                }
            }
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
            self.adder.add(sums, packet.values);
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

    /// The set that `packet` went to, and its sums.
    #[inline(always)]
    pub fn result(&self, packet: &Contribution<'_>) -> (&Set, &[u8]) {
        let len = packet.values.len();
        let sums = &self.values[self.offset(packet)..][..len];
        (&self.sets[packet.slot][usize::from(packet.set)], sums)
    }

    /// The slots that hold anything, by number.
    pub fn in_use(&self) -> impl Iterator<Item = (usize, &[Set; 2])> {
        let slots = self.sets[..self.used].iter().enumerate();
        slots.filter(|(_, sets)| sets.iter().any(|set| !set.seen.is_empty()))
    }

    /// Workers go through the slots in order in one set, which this keeps together for the prefetcher.
    #[inline(always)]
    fn offset(&self, packet: &Contribution<'_>) -> usize {
        (usize::from(packet.set) * self.sets.len() + packet.slot) * packet.values.len()
    }
}

#[cfg(test)]
mod search;
