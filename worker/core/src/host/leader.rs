//! A leader's side of the rings: it plans cells, reduces them as it sends, and leaves the results.

#![allow(unsafe_code)]

use arrayvec::ArrayVec;
use swml_limits::MAX_RANKS;
use swml_switch::reduce::{make_part, reduce};
use swml_wire::native::{Op, Operation, ValueType};

use super::{
    Layout, Link,
    rings::{Counter::*, MISMATCHED, Rings, form_of},
};
use crate::{
    Error, Piece,
    membership::Agreement,
    native::{Extent, Shares},
    piece::{pack, unpack},
};

/// The followers are woken when this part of a ring is done, so that each wake has much to do.
const STEPS_PER_RING: u64 = 4;

pub struct Leader {
    rings: Rings,
    /// Whether there are other hosts, so that this one's values are only a part.
    is_part: bool,
    local_ranks: Vec<u32>,
    finished: u64,
    /// The number of the block in each ring's first cell. Those before it are redone for other
    /// hosts, and must not wait for a follower that computes.
    first: Vec<u64>,
}

impl Leader {
    /// A block's values in the rings' form, their sum in that form, and the sum in the wire's.
    pub const PAYLOADS_OF_ROOM: usize = 2 + 2 + 1;

    pub fn new(agreement: &Agreement, link: Box<dyn Link>) -> Self {
        let layout = agreement.layout();
        Self {
            first: vec![0; layout.rings()],
            rings: Rings { layout, link },
            is_part: agreement.senders > 1,
            local_ranks: agreement.local_ranks.clone(),
            finished: 0,
        }
    }

    /// Starts a new epoch, whose `shares` have yet to send anything.
    pub fn resume(&mut self, layout: Layout, shares: &Shares) -> Result<(), Error> {
        self.first = shares.finished_blocks();
        self.rings.renew(layout).map(|()| self.publish_fractions(shares))
    }

    /// Lets each exchange send what all followers have filled. Returns whether that is more than before.
    pub fn supply(&self, shares: &mut Shares) -> Result<bool, Error> {
        if self.followers().any(|rank| self.rings.load(rank, Presence) == MISMATCHED) {
            return Err(Error::Mismatch);
        }
        let mut has_grown = false;
        for ring in 0..self.rings.layout.rings() {
            let filled = self.followers().map(|rank| self.rings.load(rank, Ready(ring))).min();
            has_grown |= shares.supply(ring, filled.map_or(u64::MAX, |it| self.first[ring] + it));
        }
        Ok(has_grown)
    }

    /// Gives the followers more to do, if there is a new call or a ring has got on by a step.
    pub fn plan(&self, shares: &Shares, has_results: bool) {
        let Self { rings, .. } = self;
        if has_results {
            rings.store(0, Pulse, rings.load(0, Pulse) + 1);
        }
        let is_due = self.progress(shares).any(|(ring, done, submitted)| {
            let (published, cells) = (rings.load(0, Done(ring)), rings.layout.cells(ring));
            done >= published + cells / STEPS_PER_RING
                || rings.load(0, Ready(ring)) < submitted.min(published + cells)
        });
        if is_due {
            self.publish(shares);
            rings.link.wake_others();
        }
    }

    /// Tells the followers that the oldest piece is done.
    pub fn finish(&mut self, shares: &Shares) {
        self.publish(shares);
        self.publish_fractions(shares);
        self.finished += 1;
        self.rings.store(0, Finished, self.finished);
        self.rings.link.wake_others();
    }

    pub fn publish(&self, shares: &Shares) {
        for (ring, done, submitted) in self.progress(shares) {
            let planned = submitted.min(done + self.rings.layout.cells(ring));
            for number in self.rings.load(0, Ready(ring))..planned {
                self.rings.set_label(ring, number, shares.block(ring, self.first[ring] + number));
            }
            self.rings.store(0, Done(ring), done);
            self.rings.store(0, Ready(ring), planned);
        }
    }

    fn publish_fractions(&self, shares: &Shares) {
        for (ring, fraction) in shares.fractions().iter().enumerate() {
            self.rings.store(0, Fraction(ring), fraction.to_bits().into());
        }
    }

    /// Each ring, with how many of its blocks are done and how many have been submitted.
    fn progress(&self, shares: &Shares) -> impl Iterator<Item = (usize, u64, u64)> {
        let each = shares.exchanges().zip(&self.first).enumerate();
        each.map(|(ring, (it, &first))| {
            (ring, it.done().saturating_sub(first), it.submitted() - first)
        })
    }

    /// The followers, counted from the leader, that have cells to fill.
    pub fn late(&self) -> impl Iterator<Item = usize> {
        let rings = &self.rings;
        self.followers().filter(move |&rank| {
            let is_behind = |ring| rings.load(rank, Ready(ring)) < rings.load(0, Ready(ring));
            (0..rings.layout.rings()).any(is_behind)
        })
    }

    /// Whether one of those never will.
    pub fn is_abandoned(&self) -> bool {
        let mut stopped = self.followers().filter(|&rank| self.rings.load(rank, Presence) != 0);
        stopped.any(|rank| self.late().any(|late| late == rank))
    }

    pub fn stop(&self, is_mismatch: bool) {
        self.rings.stop(0, is_mismatch);
    }

    /// The host's values for a block that is being sent. They are longer than the block if they have
    /// marks.
    #[inline]
    pub fn read<'a>(&'a self, own: &'a Piece, at: Extent, room: &'a mut [u8]) -> &'a [u8] {
        let Operation { pattern, value_type, op, .. } = own.operation();
        let form = form_of(value_type);
        let (cell, len) = (self.cell(at), own.len_of(at.index, form));
        let (room, result) = room.split_at_mut(len);
        // SAFETY: an exchange sends only blocks that all have filled, and that are not done.
        let of_follower = |rank| unsafe { self.rings.values(rank, cell, len) };
        if pattern.is_gather() && !own.gives(at.index) {
            return of_follower(self.owner(own, at));
        } else if pattern.is_gather() {
            return own.read(at.index, form, room);
        }
        let mut inputs = ArrayVec::<_, MAX_RANKS>::new();
        inputs.push(own.read(at.index, form, room));
        inputs.extend(self.followers().map(of_follower));
        if value_type.is_mxfp8() {
            let (sum, result) = result.split_at_mut(len);
            reduce(form, if self.is_part { Op::Sum } else { op }, &inputs, sum);
            let result = &mut result[..own.len_of(at.index, value_type)];
            pack(ValueType::Bf16AsMxfp8, sum, result);
            return result;
        }
        if self.is_part {
            let len = make_part(value_type, op, &inputs, result);
            return &result[..len];
        }
        reduce(value_type, op, &inputs, &mut result[..len]);
        &result[..len]
    }

    /// Leaves a result for the followers, if any of them takes it.
    #[inline]
    pub fn write(&mut self, own: &Piece, at: Extent, result: &[u8]) {
        let Operation { pattern, value_type, .. } = own.operation();
        if pattern.has_owners() && !pattern.is_gather() && own.takes(at.index) {
            return;
        }
        let (cell, len) = (self.cell(at), own.len_of(at.index, form_of(value_type)));
        // SAFETY: all followers have filled the cell, and so have taken its last result.
        let values = unsafe { self.rings.values_mut(0, cell, len) };
        match value_type.is_mxfp8() {
            true => unpack(ValueType::Bf16AsMxfp8, result, values),
            false => values.copy_from_slice(result),
        }
    }

    /// Gives all ranks of the host a block that one of them has sent to an all-gather.
    #[inline]
    pub fn gather_own(&mut self, own: &mut Piece, at: Extent) {
        let form = own.operation().value_type;
        let (cell, len) = (self.cell(at), own.len_of(at.index, form));
        if own.gives(at.index) {
            own.gather_own(at.index);
        } else {
            // SAFETY: the owner has filled the cell, and cannot again until it is published as done.
            own.write(at.index, form, unsafe { self.rings.values(self.owner(own, at), cell, len) });
        }
        self.write(own, at, own.result(at.index, &mut []));
    }

    /// The block's owner, counted from the leader.
    #[inline]
    fn owner(&self, own: &Piece, at: Extent) -> usize {
        let rank = own.operation().segment_of(at.index) as u32;
        self.local_ranks.binary_search(&rank).expect("this host owns the block")
    }

    #[inline]
    fn cell(&self, at: Extent) -> usize {
        self.rings.cell(at.exchange, at.number - self.first[at.exchange])
    }

    fn followers(&self) -> std::ops::Range<usize> {
        1..self.rings.layout.ranks
    }
}
