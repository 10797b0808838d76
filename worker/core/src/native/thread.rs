//! Which slots and which blocks each of a rank's threads has.

use std::ops::Range;

use swml_wire::native::Operation;

/// A thread with much less of a call than this would take longer to wake than to send it.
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

    /// Whether several threads would each have a part of the call.
    pub fn is_long(operation: Operation) -> bool {
        operation.wire_len() >= 2 * LEAST_BYTES
    }

    /// How many threads have a part of the call besides the first, which has one of every call.
    pub fn helpers(self, operation: Operation) -> usize {
        let worth = if Self::is_long(operation) { operation.wire_len() / LEAST_BYTES } else { 0 };
        worth.min(self.count as u64 - 1) as usize
    }

    /// Its place among the threads that have a part of the call. Helpers take turns from call to call.
    pub fn place(self, call: u32, operation: Operation) -> Option<usize> {
        let Some(helper) = self.index.checked_sub(1) else { return Some(0) };
        let turn = (helper + call as usize) % (self.count - 1);
        (turn < self.helpers(operation)).then_some(1 + turn)
    }

    /// This thread's blocks of a call, if it takes part. With helpers, the first has no more than it
    /// would if all threads took part, so that a stream of calls gives each thread the same.
    pub fn blocks(self, call: u32, operation: Operation, payload: usize) -> Option<Range<u32>> {
        let (blocks, helpers) = (operation.blocks(payload), self.helpers(operation) as u64);
        let first = if helpers == 0 { blocks } else { blocks.div_ceil(self.count as u64) };
        let end = |place| (first + (blocks - first) * place / helpers.max(1)) as u32;
        let place = self.place(call, operation)? as u64;
        Some(place.checked_sub(1).map_or(0, end)..end(place))
    }
}

#[cfg(test)]
mod tests {
    use swml_wire::native::{Op, ValueType};

    use super::*;

    #[test]
    fn threads_have_each_block_once_and_about_as_many_of_a_stream() {
        for (count, kib, payload) in
            [(2, 128, 1432), (3, 128, 8928), (8, 256, 8928), (8, 4096, 1432)]
        {
            let operation = Operation::allreduce(ValueType::F32, Op::Sum, kib * 256);
            let (blocks, mut had) = (operation.blocks(payload) as u32, vec![0; count]);
            for call in 0..14 {
                let mut all = Vec::new();
                for thread in Thread::all(count) {
                    let own = thread.blocks(call, operation, payload).unwrap_or_default();
                    had[thread.index] += own.len();
                    all.extend(own);
                }
                all.sort();
                assert!(all.into_iter().eq(0..blocks));
            }
            assert!(
                had.iter().all(|had| had.abs_diff(14 * blocks as usize / count) <= 14),
                "{had:?}"
            );
        }
    }
}
