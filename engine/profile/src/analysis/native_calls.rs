//! Sorts rounds into calls, in the native protocol, whose packets name their call.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use swml_wire::MAX_SLOTS;
use swml_wire::native::{Op, Operation, Pattern, ValueType};

use super::calls::{OpenCall, Placement};
use super::rounds::Round;
use crate::sample::Nanos;

/// Many calls can be in flight, and one that awaits a repair ends after those behind it.
const MAX_OPEN: usize = 256;
/// The first call's id, which leaves room for earlier ones that end later.
const FIRST_ID: u64 = 1 << 32;

#[derive(Debug, Default)]
pub struct NativeCalls {
    /// For each slot, the call and the time of its last result.
    last_results: FxHashMap<u16, (u64, Nanos)>,
    /// The same for the latest blocks, each with its index.
    recent: FxHashMap<u32, (u64, u32, Nanos)>,
    /// These are sorted by id, which is the wire's call number without its wrapping.
    open: VecDeque<OpenCall>,
}

impl NativeCalls {
    pub fn place(&mut self, round: &Round<'_>) -> Placement<'_> {
        let sample = round.last;
        let id = self.open.back().map_or(FIRST_ID + u64::from(sample.call), |newest| {
            let step = sample.call.wrapping_sub(newest.id as u16).cast_signed();
            newest.id.wrapping_add_signed(step.into())
        });
        let mut closed = None;
        let position = self.open.binary_search_by_key(&id, |call| call.id).unwrap_or_else(|_| {
            closed = if self.open.len() == MAX_OPEN { self.open.pop_front() } else { None };
            self.begin(id, round)
        });

        let call = &mut self.open[position];
        if may_be_report(call.operation) {
            call.operation = sample.operation;
        }
        let last = self.last_results.insert(sample.slot, (id, sample.time));
        let released = last.filter(|&(call, _)| call == id).map(|(_, time)| time);
        // A congestion window is mostly far shorter than the slots, and moves with an earlier block.
        let key = |index: u32| index % MAX_SLOTS as u32;
        let earlier =
            sample.index.checked_sub(1 << sample.lead_bits).filter(|_| sample.lead_bits > 0);
        let moved = earlier.and_then(|earlier| {
            let &(call, index, time) = self.recent.get(&key(earlier))?;
            ((call, index) == (id, earlier)).then_some(time)
        });
        self.recent.insert(key(sample.index), (id, sample.index, sample.time));
        let released = released.max(moved);
        call.slots += u64::from(released.is_none());
        Placement { call, released, send_order: (id, sample.index), closed }
    }

    /// Returns the new call's position.
    fn begin(&mut self, id: u64, round: &Round<'_>) -> usize {
        let position = self.open.partition_point(|call| call.id < id);
        let previous = position.checked_sub(1).map(|position| &self.open[position]);
        // A call that was queued behind the previous one did not wait for its end.
        let ready = previous.map(|call| call.end).filter(|&end| end <= round.first_arrival);
        let is_whole = previous.is_some() || round.last.index == 0;
        self.open.insert(position, OpenCall::new(id, round, is_whole, ready));
        position
    }

    pub fn into_open(self) -> impl Iterator<Item = OpenCall> {
        self.open.into_iter()
    }
}

/// The hosts' report of their rates has the low bits of a call's number, and may come before it.
fn may_be_report(Operation { pattern, value_type, op, .. }: Operation) -> bool {
    (pattern, value_type, op) == (Pattern::Allreduce, ValueType::F32, Op::Max)
}
