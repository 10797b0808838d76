//! Where the counters, labels and values lie in the memory of one thread of a host.

// The values are plain bytes, which processes take turns with.
#![allow(unsafe_code)]

use std::{
    slice,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use swml_wire::native::{Block, Operation, ValueType};

use crate::Error;

/// One window is in flight, one is being taken, and two let a follower be late.
const WINDOWS_PER_RING: usize = 4;
/// The words in a cache line. What different ranks write lies on different lines.
const LINE: usize = 8;

/// One rank's access to the memory.
pub trait Link: Send {
    /// All ranks have the same [`Layout::words`] words, which begin as zeros.
    fn words(&self) -> &[AtomicU64];

    /// Has a leader's followers polled, or a follower's leader.
    fn wake_others(&self);

    /// Moves on to the words of a later epoch. The earlier ones stay until all ranks have left them.
    fn renew(&mut self, layout: &Layout) -> Result<(), Error>;
}

/// The counters of each rank. Those for rings follow, one for each.
#[derive(Clone, Copy)]
pub(super) enum Counter {
    /// 0, and then [`STOPPED`] or [`MISMATCHED`].
    Presence,
    /// The pieces that the leader has finished.
    Finished,
    /// It changes with the leader's results, which keeps the followers' timeouts from passing.
    Pulse,
    /// The leader's `planned`, or a follower's `filled`.
    Ready(usize),
    Done(usize),
    /// The bits of a share's fraction.
    Fraction(usize),
}

pub(super) const STOPPED: u64 = 1;
pub(super) const MISMATCHED: u64 = 2;

#[derive(Clone, Debug)]
pub struct Layout {
    pub epoch: u64,
    pub(super) ranks: usize,
    pub(super) payload: usize,
    pub(super) shares: usize,
    /// Each ring's first cell, and the number of all cells.
    starts: Vec<usize>,
}

impl Layout {
    /// `slots` has those of each share in one of its `tracks`.
    pub(crate) fn new(
        epoch: u64,
        ranks: usize,
        payload: usize,
        slots: Vec<usize>,
        tracks: usize,
    ) -> Self {
        let mut starts = vec![0];
        for slots in slots.repeat(tracks) {
            starts.push(starts[starts.len() - 1] + WINDOWS_PER_RING * slots);
        }
        Self { epoch, ranks, payload, shares: slots.len(), starts }
    }

    pub fn words(&self) -> usize {
        self.values_of(3 * self.ranks)
    }

    pub(super) fn rings(&self) -> usize {
        self.starts.len() - 1
    }

    pub(super) fn cells(&self, ring: usize) -> u64 {
        (self.starts[ring + 1] - self.starts[ring]) as u64
    }

    fn counters_of(&self, rank: usize) -> usize {
        rank * (3 + 3 * self.rings()).next_multiple_of(LINE)
    }

    /// A label has two words, and is needed until its cell has been filled again. So a cell has two.
    fn labels_of(&self, cell: usize) -> usize {
        self.counters_of(self.ranks) + 4 * cell
    }

    /// The leader's values are the results. Behind those of all ranks, each has twice as much again
    /// for its wide cells, which stay untouched in most jobs.
    fn values_of(&self, rank: usize) -> usize {
        let cells = self.starts[self.rings()];
        self.labels_of(cells) + rank * cells * self.cell_words()
    }

    fn cell_words(&self) -> usize {
        self.payload.div_ceil(8).next_multiple_of(LINE)
    }
}

/// The form of a call's values in the rings. MXFP8 would round each rank's too coarsely, and so only
/// the host's part is encoded.
pub(super) fn form_of(value_type: ValueType) -> ValueType {
    match value_type {
        ValueType::F32AsMxfp8 => ValueType::F32AsBf16,
        ValueType::Bf16AsMxfp8 => ValueType::Bf16,
        _ => value_type,
    }
}

/// Ranks count from the leader here.
pub(super) struct Rings {
    pub layout: Layout,
    pub link: Box<dyn Link>,
}

impl Rings {
    pub fn renew(&mut self, layout: Layout) -> Result<(), Error> {
        self.link.renew(&layout).map(|()| self.layout = layout)
    }

    pub fn load(&self, rank: usize, counter: Counter) -> u64 {
        self.counter(rank, counter).load(Acquire)
    }

    pub fn store(&self, rank: usize, counter: Counter, value: u64) {
        self.counter(rank, counter).store(value, Release);
    }

    pub fn stop(&self, rank: usize, is_mismatch: bool) {
        self.store(rank, Counter::Presence, if is_mismatch { MISMATCHED } else { STOPPED });
        self.link.wake_others();
    }

    fn counter(&self, rank: usize, counter: Counter) -> &AtomicU64 {
        let index = match counter {
            Counter::Presence => 0,
            Counter::Finished => 1,
            Counter::Pulse => 2,
            Counter::Ready(ring) => 3 + 3 * ring,
            Counter::Done(ring) => 4 + 3 * ring,
            Counter::Fraction(ring) => 5 + 3 * ring,
        };
        &self.link.words()[self.layout.counters_of(rank) + index]
    }

    /// A cell without a block is one of the leader's own, which followers skip.
    pub fn set_label(&self, ring: usize, number: u64, block: Option<Block>) {
        let encode = |Block { call, index, operation }| {
            [u64::from(call) << 32 | u64::from(index), operation.to_bits()]
        };
        let words = self.label_words(ring, number).iter().zip(block.map_or([u64::MAX; 2], encode));
        words.for_each(|(word, value)| word.store(value, Relaxed));
    }

    pub fn label(&self, ring: usize, number: u64) -> Option<Block> {
        let [place, what] = [0, 1].map(|word| self.label_words(ring, number)[word].load(Relaxed));
        let operation = Operation::from_bits(what)?;
        Some(Block { call: (place >> 32) as u32, index: place as u32, operation })
    }

    fn label_words(&self, ring: usize, number: u64) -> &[AtomicU64] {
        let Self { layout, link } = self;
        let label = (number % (2 * layout.cells(ring))) as usize;
        &link.words()[layout.labels_of(layout.starts[ring]) + 2 * label..][..2]
    }

    /// The cell of a ring that has the block `number`.
    #[inline]
    pub fn cell(&self, ring: usize, number: u64) -> usize {
        self.layout.starts[ring] + (number % self.layout.cells(ring)) as usize
    }

    /// # Safety
    ///
    /// The counters must say that `rank` has written the cell, and will not again while this is used.
    #[inline]
    pub unsafe fn values(&self, rank: usize, cell: usize, len: usize) -> &[u8] {
        // SAFETY: that is this function's condition.
        unsafe { slice::from_raw_parts(self.address(rank, cell, len), len) }
    }

    /// # Safety
    ///
    /// `rank` must be the caller's, and the counters must say that nobody reads the cell.
    #[inline]
    pub unsafe fn values_mut(&mut self, rank: usize, cell: usize, len: usize) -> &mut [u8] {
        // SAFETY: that is this function's condition, and atomics may be written while shared.
        unsafe { slice::from_raw_parts_mut(self.address(rank, cell, len), len) }
    }

    #[inline]
    fn address(&self, rank: usize, cell: usize, len: usize) -> *mut u8 {
        let layout = &self.layout;
        let first = match len > layout.payload {
            true => layout.values_of(layout.ranks + 2 * rank) + 2 * cell * layout.cell_words(),
            false => layout.values_of(rank) + cell * layout.cell_words(),
        };
        self.link.words()[first..][..len.div_ceil(8)].as_ptr().cast_mut().cast()
    }
}
