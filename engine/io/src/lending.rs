//! What the back ends that [lend](Lender) their frames have in common.

use std::{
    collections::VecDeque,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use swml_wire::Burst;

use crate::Lender;

/// The frames that a lane may have out.
pub const CREDIT: usize = 1024;
/// The most frames of one delivery.
pub const BURST: usize = 64;
const CACHE_LINE: usize = 64;

/// [`Receiver::receive_bursts`](crate::Receiver::receive_bursts), for a lender.
pub fn receive_bursts(
    lender: &mut impl Lender,
    limit: usize,
    deliver: &mut dyn FnMut(Burst<'_>),
) -> usize {
    let count = lender.lend(limit, &mut |frames| deliver(Burst::Frames(frames)));
    lender.take_back(count);
    count
}

/// How many frames one lane has out, for its device to read.
#[derive(Clone, Default)]
pub struct LentCount(Arc<OwnLine>);

/// A lane writes its count for every burst, so no other lane's may be near it.
#[derive(Default)]
#[repr(align(128))]
struct OwnLine(AtomicUsize);

impl LentCount {
    #[inline]
    pub fn set(&self, count: usize) {
        self.0.0.store(count, Relaxed);
    }

    pub fn total(lanes: &[Self]) -> usize {
        lanes.iter().map(|lane| lane.0.0.load(Relaxed)).sum()
    }
}

/// A buffer for each frame of the credit, in which one that came in parts is joined.
pub struct JoinBuffers {
    /// Only raw pointers reach its bytes, since other threads may be reading those that are lent.
    /// The system gives it pages only where frames have been joined.
    memory: Vec<u8>,
    max_frame: usize,
    /// Where the free buffers start. The latest to come back is used first, while it is still in
    /// the cache.
    free: Vec<usize>,
    lent: VecDeque<usize>,
}

impl JoinBuffers {
    pub fn new(max_frame: usize) -> Self {
        let stride = max_frame.next_multiple_of(CACHE_LINE);
        let memory = vec![0; CREDIT * stride + CACHE_LINE];
        let first = memory.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        let free = (0..CREDIT).rev().map(|buffer| first + buffer * stride).collect();
        Self { memory, max_frame, free, lent: VecDeque::with_capacity(CREDIT) }
    }

    /// Room for a frame of `len` bytes, which nothing else uses.
    pub fn room(&mut self, len: usize) -> *mut [u8] {
        assert!(len <= self.max_frame);
        let start = *self.free.last().expect("the credit covers the frame");
        ptr::slice_from_raw_parts_mut(self.memory.as_mut_ptr().wrapping_add(start), len)
    }

    /// Keeps the latest [`room`](Self::room) as it is until it is taken back.
    pub fn lend(&mut self) {
        self.lent.extend(self.free.pop());
    }

    #[cfg(feature = "dpdk")]
    pub fn has_any_out(&self) -> bool {
        !self.lent.is_empty()
    }

    pub fn take_back_oldest(&mut self) {
        self.free.extend(self.lent.pop_front());
    }
}
