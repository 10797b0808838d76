//! Keeps results that another host may lack, since their share may be lost before it has them.
//!
//! A result has overwritten its input, so a host that has one can only pass it on. While the call
//! runs, it is in the output. So only the end of a call is copied, and a long call costs almost nothing.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use swml_proto::{Gap, Gaps};
use swml_wire::native::Operation;

use super::gaps;
use crate::Piece;

/// A call's number, and a block's index in it.
type BlockId = (u64, u32);

/// The latest results from one share, of calls that may have ended.
pub struct Tail {
    payload: usize,
    runs: VecDeque<Run>,
    /// The runs' values, as they were in memory.
    values: VecDeque<u8>,
}

/// Consecutive blocks of a call.
struct Run {
    call: u64,
    operation: Operation,
    blocks: Range<u32>,
    /// The number after that of its last block, and the length of its values.
    end: u64,
    len: usize,
}

impl Tail {
    pub fn new(payload: usize) -> Self {
        Self { payload, runs: VecDeque::new(), values: VecDeque::new() }
    }

    /// Copies the results of `blocks`, which have `numbers`. All hosts have those below `known`.
    pub fn keep(&mut self, piece: &Piece, blocks: Range<u32>, numbers: Range<u64>, known: u64) {
        while let Some(run) = self.runs.pop_front_if(|run| run.end <= known) {
            self.values.drain(..run.len);
        }
        let count = numbers.end.saturating_sub(known.max(numbers.start)) as u32;
        if count > 0 {
            let (blocks, operation) = (blocks.end - count..blocks.end, piece.operation());
            let edge = |block| operation.bytes_of(block, self.payload).start;
            let values = piece.output(edge(blocks.start)..edge(blocks.end));
            self.values.extend(values);
            self.runs.push_back(Run {
                call: piece.call,
                operation,
                blocks,
                end: numbers.end,
                len: values.len(),
            });
        }
    }
}

/// The results that this host has of the blocks which an epoch redoes, as they are on the wire.
#[derive(Default)]
pub struct Carried(BTreeMap<BlockId, (Operation, Vec<u8>)>);

impl Carried {
    /// Keeps what lies in `gaps`, of its own results and those of the last epoch's `tails`.
    pub fn take_over(&mut self, tails: Vec<Tail>, gaps: &Gaps) {
        self.0.retain(|&id, _| gaps::contains(gaps, id));
        for Tail { payload, runs, values } in tails {
            let values = Vec::from(values);
            let mut rest = &values[..];
            for Run { call, operation, blocks, len, .. } in runs {
                let in_memory = rest.split_off(..len).expect("each run has its values");
                let wire = Piece::narrow_results(operation, in_memory);
                // An empty call has one block too.
                let each = wire.chunks(payload).chain([&[][..]]);
                let wanted =
                    blocks.zip(each).filter(|&(index, _)| gaps::contains(gaps, (call, index)));
                self.0.extend(wanted.map(|(index, it)| ((call, index), (operation, it.into()))));
            }
        }
    }

    pub fn get(&self, id: BlockId) -> Option<&(Operation, Vec<u8>)> {
        self.0.get(&id)
    }

    pub fn within(&self, Gap { call, start, end }: Gap) -> impl Iterator<Item = BlockId> {
        self.0.range((call, start)..(call, end)).map(|(&id, _)| id)
    }
}
