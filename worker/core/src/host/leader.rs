//! A leader's side of the rings: it plans cells, reduces them as it sends, and leaves the results.

#![allow(unsafe_code)]

use arrayvec::ArrayVec;
use swml_limits::MAX_RANKS;
use swml_switch::reduce::{make_part, reduce};
use swml_wire::native::Operation;

use super::{
    Layout, Link,
    rings::{Counter::*, MISMATCHED, Rings},
};
use crate::{
    Error, Piece,
    native::{Extent, Shares},
};

/// The followers are woken when this part of a ring is done, so that each wake has much to do.
const STEPS_PER_RING: u64 = 4;

pub struct Leader {
    rings: Rings,
    /// Whether there are other hosts, so that this one's values are only a part.
    is_part: bool,
    finished: u64,
    /// The number of the block in each ring's first cell. Those before it are redone for other
    /// hosts, and must not wait for a follower that computes.
    first: Vec<u64>,
}

impl Leader {
    pub fn new(layout: Layout, link: Box<dyn Link>, is_part: bool) -> Self {
        Self { first: vec![0; layout.rings()], rings: Rings { layout, link }, is_part, finished: 0 }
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

    /// Reduces the host's values for a block that is being sent, into `room`, which holds three
    /// payloads. They are longer than the block if they have marks.
    #[inline]
    pub fn read<'a>(&self, own: &Piece, extent: Extent, room: &'a mut [u8]) -> &'a [u8] {
        let Operation { value_type, op, .. } = own.operation();
        let (cell, len) = (self.cell(&extent), extent.bytes.len());
        let (room, result) = room.split_at_mut(len);
        let mut inputs = ArrayVec::<_, MAX_RANKS>::new();
        inputs.push(own.read(extent.bytes, room));
        // SAFETY: an exchange sends only blocks that all have filled, and that are not done.
        inputs.extend(self.followers().map(|rank| unsafe { self.rings.values(rank, cell, len) }));
        if self.is_part {
            let len = make_part(value_type, op, &inputs, result);
            return &result[..len];
        }
        reduce(value_type, op, &inputs, &mut result[..len]);
        &result[..len]
    }

    #[inline]
    pub fn write(&mut self, extent: &Extent, result: &[u8]) {
        let cell = self.cell(extent);
        // SAFETY: all followers have filled the cell, and so have taken its last result.
        unsafe { self.rings.values_mut(0, cell, result.len()) }.copy_from_slice(result);
    }

    #[inline]
    fn cell(&self, extent: &Extent) -> usize {
        self.rings.cell(extent.share, extent.number - self.first[extent.share])
    }

    fn followers(&self) -> std::ops::Range<usize> {
        1..self.rings.layout.ranks
    }
}
