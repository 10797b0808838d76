//! What an epoch keeps for the next, and how the next redoes the gaps.

use std::{mem::take, ops::Range};

use swml_proto::{Gap, Gaps};
use swml_wire::native::Operation;

use super::{Begun, Running, Shares};
use crate::{
    Piece,
    native::{Blocks, Failure, Transmit, gaps, kept::Carried, meter::Load},
};

impl Shares {
    /// The blocks that may lack their results. Any host that has those results still keeps them.
    pub fn gaps(&self) -> Gaps {
        let each = self.running.iter().flat_map(|running| {
            let exchanges = self.exchanges.iter().zip(&running.numbers).enumerate();
            exchanges.map(|(at, (exchange, numbers))| {
                let (call, host, start) =
                    running.id(at, exchange.done().clamp(numbers.start, numbers.end));
                Gap { call, host, start, end: running.blocks[at].places.end }
            })
        });
        let rest = |&Begun { call, blocks: Range { start, end }, .. }| Gap {
            call,
            host: None,
            start,
            end,
        };
        gaps::collect(self.next_call, each.chain(self.rest.as_ref().map(rest)))
    }

    /// Takes over the pieces of the epoch before, and starts on the gaps of all hosts.
    pub fn resume(
        &mut self,
        before: &mut Self,
        all: &Gaps,
        pieces: &[Piece],
    ) -> Result<(), Failure> {
        let carried = before.carry(all, pieces);
        let (own, weights) =
            (before.gaps(), Vec::from_iter(self.fractions().iter().map(|&it| it.into())));
        for piece in &before.pieces {
            if piece.call < all.from_call {
                self.pieces.push_back(Begun { counted: 0, ..piece.clone() });
                self.cut += 1;
            } else {
                self.begin(piece.call, piece.operation);
            }
        }
        self.next_call = all.from_call;
        for &gap in &all.earlier {
            let operation = self.redoable(gap, &own, &carried).ok_or(Failure::Diverged)?;
            let (host, places) = (gap.host.map(|host| host as u8), gap.start..gap.end);
            if let Some(host) = host.filter(|_| self.has_all_hosts()) {
                self.redo_at_owner((gap.call, operation), host, places);
                continue;
            }
            let ranges =
                self.cutter.cut(places, self.cutter.lead(self.spans.favourite()), &weights);
            let blocks = ranges.into_iter().map(|places| Blocks { host, places });
            self.run((gap.call, operation), Load::Light, 0, blocks);
        }
        self.carried = (carried, all.from_call);
        Ok(())
    }

    /// The hosts' gaps in a call run together, since each alone would fill only its owner's link.
    fn redo_at_owner(&mut self, (call, operation): (u64, Operation), host: u8, places: Range<u32>) {
        let share = self.daemons + usize::from(host);
        let has_room =
            |it: &Running| it.call == call && it.are_owned() && it.numbers[share].is_empty();
        if !self.running.back().is_some_and(has_room) {
            self.run((call, operation), Load::Light, 0, None::<Blocks>);
        }
        let running = self.running.back_mut().expect("there is one by now");
        running.blocks[share] = Blocks { host: Some(host), places };
        running.numbers[share] =
            self.exchanges[share].submit(call as u32, operation, running.blocks[share].clone());
    }

    /// Returns the operation of a gap's call, if this host has something to send for each block.
    fn redoable(&self, gap: Gap, own: &Gaps, carried: &Carried) -> Option<Operation> {
        let Gap { call, host, start, end } = gap;
        let Some(Begun { operation, blocks, .. }) = self.piece_of(call).map(|it| &self.pieces[it])
        else {
            let is_whole = carried.within(gap).count() == (start..end).len();
            return carried.get((call, host, start)).map(|it| it.0).filter(|_| is_whole);
        };
        let places = host
            .map_or(blocks.clone(), |it| self.placement.owned(*operation, it as u8, blocks).places);
        // Wherever this host has had an allreduce's result, its input is gone.
        let kept = carried.within(gap).filter(|&id| !gaps::contains(own, id)).count();
        let is_whole =
            operation.pattern.has_owners() || kept + gaps::overlap(own, gap) == (start..end).len();
        (places.start <= start && end <= places.end && is_whole).then_some(*operation)
    }

    /// Returns all that this host has kept of the blocks in `gaps`, and their results in its outputs.
    fn carry(&mut self, gaps: &Gaps, pieces: &[Piece]) -> Carried {
        let mut tails = take(&mut self.tails);
        for (at, (exchange, tail)) in self.exchanges.iter().zip(&mut tails).enumerate() {
            for number in
                (exchange.known_to_all()..exchange.done()).chain(exchange.answered_early())
            {
                if let Some(running) = self.running_at(at, number)
                    && !running.operation.pattern.has_owners()
                    && let Some(piece) = self.piece_of(running.call)
                {
                    tail.keep_results(
                        &pieces[piece],
                        number..number + 1,
                        running.place(at, number) + 1,
                    );
                }
            }
        }
        let (mut carried, _) = take(&mut self.carried);
        carried.take_over(tails, gaps);
        carried
    }

    /// How many of each exchange's first blocks belong to calls that have finished here.
    pub fn finished_blocks(&self) -> Vec<u64> {
        let last = self.running.iter().rfind(|it| self.piece_of(it.call).is_none());
        let end = |exchange: usize| last.map_or(0, |it| it.numbers[exchange].end);
        (0..self.exchanges.len()).map(end).collect()
    }

    /// Call it for each datagram with a [`Body::Input`], and for each request. It keeps the `values`
    /// of a block with an owner, if they may be gone before another host has its result.
    #[inline]
    pub fn note_sent(
        &mut self,
        at: usize,
        &Transmit { header, number, is_new, .. }: &Transmit,
        values: &[u8],
    ) {
        let operation = header.block.operation;
        if operation.pattern.has_owners() && is_new && self.plan.workers > 1 {
            let running = self.running_at(at, number).expect("a report has no owners");
            let (id, exchange) = (running.id(at, number), &self.exchanges[at]);
            let may_outlive_call = number + exchange.plan().slots as u64 >= running.numbers[at].end;
            let may_be_overwritten = header.is_owner && !operation.pattern.is_gather();
            if may_outlive_call || may_be_overwritten {
                self.tails[at].forget_below(exchange.known_to_all());
                self.tails[at].keep_sent(id, operation, number, values);
            }
        }
    }
}
