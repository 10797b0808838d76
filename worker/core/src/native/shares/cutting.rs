//! Which exchange gets which blocks of each piece. All hosts must come to the same.

use std::{ops::Range, time::Duration};

use swml_wire::native::{OVERHEAD, Op, Operation, ValueType};

use super::{Begun, Report, Running, Shares};
use crate::native::{Blocks, Plan, cutter, meter::Load};

/// A report has its call's number with this bit flipped, so that no user's call can be taken for it.
const REPORT: u32 = 1 << 31;
/// A call goes whole to one share if it has no more than this many blocks and bytes.
const SMALL_BLOCKS: u64 = 4;
const SMALL_BYTES: u64 = 16 << 10;

impl Shares {
    /// Queues this thread's blocks of a call of at most `u32::MAX`. The next [`Shares::tick`] may
    /// start it.
    pub fn begin(&mut self, call: u64, operation: Operation) {
        let Plan { thread, payload, .. } = self.plan;
        let blocks = thread.blocks(call as u32, operation, payload).expect("the thread takes part");
        // A thread that has the links to itself would measure another rate than with the others.
        let is_alone = thread.count > 1 && thread.helpers(operation) == 0;
        let (is_small, len) = (self.is_small(operation), blocks.len() as u64);
        let stays_embedded = self.pairs(operation, len) == Some(false) && self.has_all_hosts();
        let counted = if is_alone || is_small || stays_embedded { 0 } else { len };
        self.spans.begin(counted);
        self.pieces.push_back(Begun { call, operation, blocks, counted, stays_embedded });
    }

    /// Notes a piece of `len` blocks, and returns whether it is paired, if it is of a kind that can be.
    fn pairs(&mut self, operation: Operation, len: u64) -> Option<bool> {
        let is_gather = |it: Operation| {
            (it.pattern.has_owners() && !self.is_small(it)).then(|| it.pattern.is_gather())
        };
        let (own, latest) =
            (is_gather(operation)?, self.pieces.back().and_then(|it| is_gather(it.operation)));
        self.has_overlapped |= latest == Some(!own);
        Some(self.pairing.pairs(own, len) && self.has_tracks())
    }

    /// Whether it has had a reduce-scatter and an all-gather at the same time.
    pub fn has_overlapped(&self) -> bool {
        self.has_overlapped
    }

    fn has_tracks(&self) -> bool {
        self.exchanges.len() > self.shares
    }

    /// Whether every owner has an embedded share.
    pub(super) fn has_all_hosts(&self) -> bool {
        self.shares - self.daemons == self.plan.workers
    }

    fn is_small(&self, operation: Operation) -> bool {
        operation.blocks(self.plan.payload) <= SMALL_BLOCKS && operation.wire_len() <= SMALL_BYTES
    }

    /// A calibration has the links to itself, so the calls before it end first, as do its own.
    pub(super) fn may_cut(&mut self) -> bool {
        let Self { exchanges, spans, pieces, cut, running, .. } = self;
        spans.make_room() && {
            let begins = pieces.get(*cut).is_some_and(|next| spans.is_calibration(next.counted));
            let ends = spans.is_sampling()
                || running.back().is_some_and(|last| last.load == Load::Calibration);
            spans.is_open() || !(begins || ends) || running.iter().all(|it| it.is_done(exchanges))
        }
    }

    pub(super) fn cut(&mut self, mut piece: Begun, now: Duration) {
        let Begun { call, operation, counted, .. } = piece;
        let lead = self.cutter.lead(self.spans.favourite());
        if let Some(values) = self.spans.open(&self.exchanges) {
            self.submit_report(call as u32 ^ REPORT, values, lead);
        }
        let part = self.spans.next_part(counted);
        if part < counted {
            let rest = piece.blocks.start + part as u32..piece.blocks.end;
            piece.blocks.end = rest.start;
            self.rest = Some(Begun { blocks: rest, counted: counted - part, ..piece });
        }
        let (load, weights) = self.spans.add(part);
        let is_small = self.is_small(operation);
        if is_small {
            self.run((call, operation), load, 0, self.cutter.whole(piece.blocks, lead));
        } else if operation.pattern.has_owners() {
            self.cut_with_owners(piece, (load, weights), lead);
        } else {
            let ranges = self.cutter.cut(piece.blocks, lead, &weights);
            self.run((call, operation), load, 0, ranges);
        }
        if is_small {
            let bytes = operation.wire_len() as usize + OVERHEAD;
            self.spans.note_small_call((lead, &self.exchanges[lead]), bytes, now);
        }
        (self.cut, self.next_call) = (self.cut + usize::from(self.rest.is_none()), call + 1);
    }

    /// A block costs the links half as much if its embedded share is on its owner's host.
    fn cut_with_owners(
        &mut self,
        piece: Begun,
        (load, mut weights): (Load, Vec<f64>),
        lead: usize,
    ) {
        let Begun { call, operation, blocks: Range { start, end }, stays_embedded, .. } = piece;
        // Every kind of call begins alike, so that the lead sees any difference between the ranks.
        self.run((call, operation), load, 0, self.cutter.whole(start..start + 1, lead));
        // A calibration's calls must follow each other.
        let is_in_second =
            operation.pattern.is_gather() && self.has_tracks() && load != Load::Calibration;
        let (rest, track) = (start + 1..end, usize::from(is_in_second));
        if rest.is_empty() {
            return;
        }
        if !self.has_all_hosts() {
            let ranges = self.cutter.cut(rest, lead, &weights);
            return self.run((call, operation), load, track, ranges);
        }
        let (of_daemons, embedded) = weights.split_at_mut(self.daemons);
        if stays_embedded {
            of_daemons.fill(0.0);
        } else if load != Load::Calibration {
            // The call may run alone after all, and the daemons must not be late even then.
            let cost = f64::from(self.spans.split().embedded_cost());
            embedded.iter_mut().for_each(|weight| *weight *= cost);
        }
        let (mut blocks, owned) = cutter::for_daemons(rest, &weights, self.daemons);
        blocks.extend(
            (0..self.plan.workers as u8).map(|host| self.placement.owned(operation, host, &owned)),
        );
        self.run((call, operation), load, track, blocks);
    }

    /// `of_shares` has the blocks for each share's exchange in `track`.
    pub(super) fn run(
        &mut self,
        (call, operation): (u64, Operation),
        load: Load,
        track: usize,
        of_shares: impl IntoIterator<Item = impl Into<Blocks>>,
    ) {
        let mut blocks = vec![Blocks::default(); self.exchanges.len()];
        blocks[track * self.shares..]
            .iter_mut()
            .zip(of_shares)
            .for_each(|(it, own)| *it = own.into());
        let each = self.exchanges.iter_mut().zip(blocks.iter().cloned());
        let numbers = each.map(|(it, blocks)| it.submit(call as u32, operation, blocks)).collect();
        self.running.push_back(Running { call, operation, load, blocks, numbers });
    }

    fn submit_report(&mut self, call: u32, values: Vec<f32>, share: usize) {
        let operation = Operation::allreduce(ValueType::F32, Op::Max, values.len() as u64);
        let blocks = 0..operation.blocks(self.plan.payload) as u32;
        let end = self.exchanges[share].submit(call, operation, blocks).end;
        self.report = Some(Report { values, share, end });
    }
}
