//! Which slots and which blocks each of a rank's threads has.

use std::ops::Range;

use swml_wire::native::Operation;

/// A thread with less of a call than this would take longer to wake than to send it.
const LEAST_BYTES: u64 = 64 << 10;

/// One of the threads that every rank of a job has. It meets only those of the same index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thread {
    pub index: usize,
    pub count: usize,
}

impl Thread {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| Self { index, count })
    }

    /// Whether every thread has a part of the call. If not, the first has all of it.
    pub fn all_take_part(self, operation: Operation) -> bool {
        self.count == 1 || operation.wire_len() >= self.count as u64 * LEAST_BYTES
    }

    /// This thread's blocks of a call that it takes part in.
    pub fn blocks(self, operation: Operation, payload: usize) -> Range<u32> {
        let threads = if self.all_take_part(operation) { self.count } else { 1 };
        let start = |index| (operation.blocks(payload) * index as u64 / threads as u64) as u32;
        start(self.index)..start(self.index + 1)
    }

    /// This thread's bytes of a call as it is on the wire, if it takes part.
    pub fn bytes(self, operation: Operation, payload: usize) -> Option<Range<usize>> {
        let Range { start, end } = self.blocks(operation, payload);
        let edge = |block| operation.bytes_of(block, payload).start;
        (self.index == 0 || self.all_take_part(operation)).then(|| edge(start)..edge(end))
    }
}
