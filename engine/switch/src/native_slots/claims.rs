//! How a slot takes data that has not been checked.
//!
//! Data that is just what its slot expects is read only once: while it is parked or, if it completes
//! the round, while it is summed. A packet in a lent buffer is not even parked, but *held* there
//! until that sum. Until then it is only a *claim*, which nothing but its slot may believe. Before a
//! slot does anything else it is *settled*: each claim is checked, and then parked or withdrawn.

#![allow(unsafe_code)]

use std::{ptr, slice};

use arrayvec::ArrayVec;
use swml_wire::{
    MAX_WORKERS,
    native::{self, Feedback, HEADER_LEN, Header, Operation},
};

use super::{NativeSlots, Slot};
use crate::{
    Nanos, Ranks,
    reduce::{Input, Sum, has_infinity},
};

/// What settling a slot came to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settlement {
    pub parked: usize,
    /// The ranks whose claims were damaged, and the bytes of values that each had.
    pub withdrawn: Ranks,
    pub len: usize,
}

impl NativeSlots {
    /// Whether this is data that [`Self::contribute`] would simply add, if it were intact.
    #[inline(always)]
    pub fn expects(&self, header: &Header, len: usize) -> bool {
        let Some(slot) = self.slots.get(usize::from(header.slot)) else { return false };
        let operation = header.block.operation;
        let agrees = match slot.arrived {
            0 => len <= self.payload && operation.is_defined() && header.values_len(len).is_some(),
            _ => (header.block, len) == (slot.first.1, slot.len) && slot.dissenter.is_none(),
        };
        agrees
            && header.round == slot.round
            && !(header.is_marked || header.is_final || operation.pattern.is_gather())
            && !slot.seen.contains(header.rank)
            && match operation.pattern.has_owners() {
                true => slot.may_be_owner(header.is_owner, self.workers),
                false => !header.is_owner,
            }
    }

    /// Whether the slot's round lacks only one packet.
    #[inline(always)]
    pub fn lacks_one(&self, slot: u16) -> bool {
        self.slots[usize::from(slot)].arrived + 1 == self.workers
    }

    /// Holds data that the slot [expects](Self::expects), and that is not the round's last.
    ///
    /// # Safety
    ///
    /// `datagram` must stay as it is until the slot no longer [holds](Self::holds) it, or is dropped.
    #[inline(always)]
    pub unsafe fn hold(&mut self, header: &Header, datagram: &[u8], now: Nanos) {
        let slot = &mut self.slots[usize::from(header.slot)];
        slot.enter(header, datagram.len() - HEADER_LEN, &mut self.rooms, now);
        slot.held.insert(header.rank);
        slot.claimed_feedback = slot.claimed_feedback.merge(header.feedback);
        *self.held.get_mut(slot.room.into(), header.rank) = datagram.as_ptr().expose_provenance();
    }

    /// Whether the slot has a claim of `rank` in a round that ends in those bits.
    #[inline(always)]
    pub fn holds(&self, slot: u16, round: u16, rank: u8) -> bool {
        let slot = self.slots.get(usize::from(slot));
        slot.is_some_and(|slot| slot.round as u16 == round && slot.held.contains(rank))
    }

    /// Parks such data instead. If that is damaged, it returns false and changes nothing.
    #[inline(always)]
    pub fn check_and_park(&mut self, header: &Header, datagram: &[u8], now: Nanos) -> bool {
        let slot = &mut self.slots[usize::from(header.slot)];
        let room = if slot.arrived == 0 { self.rooms.next() } else { slot.room };
        let place = self.rooms.place(room, header.rank, datagram.len());
        let is_intact = native::copy_and_check(datagram, place);
        if is_intact {
            slot.enter(header, datagram.len() - HEADER_LEN, &mut self.rooms, now);
            slot.feedback = slot.feedback.merge(header.feedback);
        }
        is_intact
    }

    /// Completes the round with the data that the slot expects last, and copies the result to `twin`
    /// unless that is empty. If anything is damaged or unusual, it returns false and changes nothing.
    #[inline(always)]
    pub fn check_and_complete(
        &mut self,
        header: &Header,
        datagram: &[u8],
        twin: &mut [u8],
        now: Nanos,
    ) -> bool {
        let slot = &self.slots[usize::from(header.slot)];
        if !slot.marked.is_empty() || slot.final_rank.is_some() {
            return false;
        }
        let (len, held) = (datagram.len() - HEADER_LEN, self.held.of_slot(slot.room.into()));
        let mut inputs = ArrayVec::<_, MAX_WORKERS>::new();
        for (rank, &address) in (0..self.workers).zip(held) {
            let unchecked = match slot.held.contains(rank) {
                // SAFETY: the slot holds this datagram.
                true => Some(unsafe { held_datagram(address, len) }),
                false => (rank == header.rank).then_some(datagram),
            };
            let parked = || {
                slot.borrowed_from(rank, &self.held)
                    .unwrap_or_else(|| self.rooms.parked(slot.room, rank, len))
            };
            let values = unchecked.map_or_else(parked, |datagram| &datagram[HEADER_LEN..]);
            inputs.push(Input { values, unchecked });
        }

        let result = self.results.spare(datagram.len());
        let feedback = slot.feedback.merge(slot.claimed_feedback).merge(header.feedback);
        header.of_result(feedback).write_unsealed(result);
        let Operation { value_type, op, .. } = header.block.operation;
        let ranks = self.ranks_in_parts.unwrap_or(self.workers.into());
        // A sum of parts that has overflowed needs a closer look.
        let is_done = Sum { value_type, op, inputs: &inputs, ranks, result, twin }.check_and_seal()
            && !(self.ranks_in_parts.is_some() && has_infinity(value_type, &result[HEADER_LEN..]));
        drop(inputs);
        if is_done {
            self.close_round(header, datagram.len(), now);
        }
        is_done
    }

    #[inline(always)]
    pub fn is_settled(&self, slot: usize) -> bool {
        self.slots.get(slot).is_none_or(|slot| slot.held.is_empty())
    }

    /// Leaves the slot as if its intact claims had been checked on arrival, and the others lost.
    pub fn settle(&mut self, slot: usize) -> Settlement {
        let slot = &mut self.slots[slot];
        let mut settlement = Settlement { len: slot.len, ..Settlement::default() };
        slot.claimed_feedback = Feedback::default();
        for rank in std::mem::take(&mut slot.held).iter() {
            let address = *self.held.get_mut(slot.room.into(), rank);
            // SAFETY: the slot has held this datagram until now.
            let datagram = unsafe { held_datagram(address, slot.len) };
            if native::copy_and_check(datagram, self.rooms.place(slot.room, rank, datagram.len())) {
                let (header, _) = Header::parse(datagram).expect("it has been parsed before");
                slot.feedback = slot.feedback.merge(header.feedback);
                settlement.parked += 1;
            } else {
                slot.withdraw(rank);
                settlement.withdrawn.insert(rank);
            }
        }
        if slot.arrived == 0 && !settlement.withdrawn.is_empty() {
            self.rooms.free(slot.room);
        }
        settlement
    }
}

impl Slot {
    /// Undoes [`Slot::enter`]. All that remain have named the same block as `rank`.
    fn withdraw(&mut self, rank: u8) {
        self.seen.remove(rank);
        self.arrived -= 1;
        self.owner.take_if(|owner| *owner == rank);
        if self.first.0 == rank {
            self.first.0 = self.seen.iter().next().unwrap_or_default();
        }
    }
}

/// # Safety
///
/// `address` must be that of a datagram with `len` bytes of values, which a slot holds.
#[inline(always)]
unsafe fn held_datagram<'a>(address: usize, len: usize) -> &'a [u8] {
    // SAFETY: the caller of `hold` keeps the datagram as it is.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), HEADER_LEN + len) }
}
