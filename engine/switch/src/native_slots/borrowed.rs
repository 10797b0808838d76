//! How a slot sums the values of the rank in its own process, straight from that rank's memory.
//!
//! That rank is a window ahead of the others, so a parked copy would leave the cache before its sum.
//! Borrowed values need no check, and count as parked in every other way.

#![allow(unsafe_code)]

use std::{ptr, slice};

use swml_wire::native::Header;

use super::{NativeSlots, Slot};
use crate::per_rank::PerRank;

impl NativeSlots {
    /// # Safety
    ///
    /// What it is given until [`Self::end_borrowing`] must stay as it is until its round has closed,
    /// or until [`Self::park_borrowed`].
    #[inline(always)]
    pub unsafe fn begin_borrowing(&mut self) {
        self.is_borrowing = true;
    }

    #[inline(always)]
    pub fn end_borrowing(&mut self) {
        self.is_borrowing = false;
    }

    /// Keeps the body of a packet that has entered its slot.
    #[inline(always)]
    pub(super) fn keep(&mut self, header: &Header, body: &[u8]) {
        let slot = &mut self.slots[usize::from(header.slot)];
        // Marks and requests have other lengths than the slot knows.
        if self.is_borrowing
            && slot.borrowed.is_none()
            && !body.is_empty()
            && body.len() == slot.len
        {
            slot.borrowed = Some(header.rank);
            *self.held.get_mut(slot.room.into(), header.rank) = body.as_ptr().expose_provenance();
        } else {
            self.rooms.place(slot.room, header.rank, body.len()).copy_from_slice(body);
        }
    }

    pub fn park_borrowed(&mut self) {
        for slot in &mut self.slots {
            if let Some(rank) = slot.borrowed
                && let Some(values) = slot.borrowed_from(rank, &self.held)
            {
                self.rooms.place(slot.room, rank, values.len()).copy_from_slice(values);
                slot.borrowed = None;
            }
        }
    }
}

impl Slot {
    #[inline(always)]
    pub(super) fn borrowed_from<'a>(&self, rank: u8, held: &'a PerRank<usize>) -> Option<&'a [u8]> {
        (self.borrowed == Some(rank)).then(|| {
            let address = held.of_slot(self.room.into())[usize::from(rank)];
            // SAFETY: the lender keeps these bytes during this round, whose length no longer changes.
            unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), self.len) }
        })
    }
}
