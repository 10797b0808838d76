//! Keeps what another host may need again, since a share may be lost before that has its result.
//!
//! An allreduce's result has overwritten its input, so a host that has one can only pass it on. A
//! block with an owner is sent again as it was. While a call runs, most of either is still in its
//! buffers. So only the end of a call is copied, and a long call costs almost nothing.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use swml_proto::{Gap, Gaps};
use swml_wire::native::Operation;

use super::gaps::{self, BlockId};
use crate::Piece;

/// The latest blocks of one exchange, of calls that may have ended.
pub struct Tail {
    room: Vec<u8>,
    blocks: VecDeque<Kept>,
    /// Their bodies, as those are on the wire.
    bodies: VecDeque<u8>,
}

struct Kept {
    id: BlockId,
    operation: Operation,
    number: u64,
    len: usize,
}

impl Tail {
    pub fn new(payload: usize) -> Self {
        Self { room: vec![0; payload], blocks: VecDeque::new(), bodies: VecDeque::new() }
    }

    /// All hosts have the results below this number.
    pub fn forget_below(&mut self, known: u64) {
        let mut len = 0;
        while let Some(kept) = self.blocks.pop_front_if(|it| it.number < known) {
            len += kept.len;
        }
        self.bodies.drain(..len);
    }

    /// Copies the results of the allreduce's blocks that have `numbers`, and end with those below `end`.
    pub fn keep_results(&mut self, piece: &Piece, numbers: Range<u64>, end: u32) {
        for number in numbers.clone() {
            let index = end - (numbers.end - number) as u32;
            let result = piece.result(index, &mut self.room);
            let (id, operation) = ((piece.call, None, index), piece.operation());
            self.bodies.extend(result);
            self.blocks.push_back(Kept { id, operation, number, len: result.len() });
        }
    }

    pub fn keep_sent(&mut self, id: BlockId, operation: Operation, number: u64, body: &[u8]) {
        self.bodies.extend(body);
        self.blocks.push_back(Kept { id, operation, number, len: body.len() });
    }
}

/// The bodies that this host has of the blocks which an epoch redoes.
#[derive(Default)]
pub struct Carried(BTreeMap<BlockId, (Operation, Vec<u8>)>);

impl Carried {
    /// Keeps what lies in `gaps`, of its own bodies and those of the last epoch's `tails`.
    pub fn take_over(&mut self, tails: Vec<Tail>, gaps: &Gaps) {
        self.0.retain(|&id, _| gaps::contains(gaps, id));
        for Tail { blocks, mut bodies, .. } in tails {
            let mut rest = &*bodies.make_contiguous();
            for Kept { id, operation, len, .. } in blocks {
                let body = rest.split_off(..len).expect("each block has its body");
                if gaps::contains(gaps, id) {
                    self.0.insert(id, (operation, body.into()));
                }
            }
        }
    }

    pub fn get(&self, id: BlockId) -> Option<&(Operation, Vec<u8>)> {
        self.0.get(&id)
    }

    pub fn within(&self, Gap { call, host, start, end }: Gap) -> impl Iterator<Item = BlockId> {
        self.0.range((call, host, start)..(call, host, end)).map(|(&id, _)| id)
    }
}
