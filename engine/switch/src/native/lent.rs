//! Frames in buffers that a port has lent, and how long the slots need them.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use swml_wire::{Burst, native::Header};

use super::contributor::Contributor;
use crate::{JobId, Output, Pipeline, PortId, arrival::Sender, job::Format};

/// Beyond this many claims since the oldest that is still held, packets are parked.
const MAX_CLAIMS: usize = 4096;

/// Numbers the frames that a port has lent at one time. It never falls.
pub type Loan = u64;

#[derive(Clone, Copy)]
struct Claim {
    loan: Loan,
    sender: Sender,
    slot: u16,
    round: u16,
}

/// The packets that slots have held, the oldest first.
pub struct Claims {
    /// The loan of the frames that are being processed, if they may be held.
    loan: Option<Loan>,
    list: VecDeque<Claim>,
    /// How many packets have been held, and how many of those have been parked after all.
    pub held: u64,
    pub parked: u64,
}

impl Claims {
    pub(crate) fn new() -> Self {
        Self { loan: None, list: VecDeque::with_capacity(MAX_CLAIMS), held: 0, parked: 0 }
    }
}

impl Contributor<'_> {
    /// Has the slot hold a packet that it expects, or park it if it is not lent. It returns false for
    /// one that it has found to be damaged.
    #[inline(always)]
    pub fn hold_or_park(&mut self, header: &Header, datagram: &[u8]) -> bool {
        let Claims { loan, list, held, .. } = self.claims;
        let Some(loan) = loan.filter(|_| list.len() < MAX_CLAIMS) else {
            return self.slots.check_and_park(header, datagram, self.now);
        };
        let (slot, round) = (header.slot, header.round as u16);
        list.push_back(Claim { loan, sender: self.sender, slot, round });
        *held += 1;
        // SAFETY: the datagram is from `process_lent`, and the list keeps its loan from ending.
        unsafe { self.slots.hold(header, datagram, self.now) };
        true
    }
}

impl Pipeline {
    /// As [`Pipeline::process_burst`], but slots may hold the frames of a `loan`.
    ///
    /// # Safety
    ///
    /// The frames must stay as they are until [`Pipeline::oldest_loan`] has passed `loan`, or the
    /// pipeline is no longer used.
    #[inline(always)]
    pub unsafe fn process_lent(
        &mut self,
        port: PortId,
        burst: Burst<'_>,
        loan: Option<Loan>,
        out: &mut impl Output,
    ) {
        // Merged frames overwrite each other.
        self.claims.loan = loan.filter(|_| matches!(burst, Burst::Frames(_)));
        self.process_burst(port, burst, out);
        self.claims.loan = None;
    }

    /// The oldest loan of which a slot still holds a frame.
    #[inline]
    pub fn oldest_loan(&mut self) -> Option<Loan> {
        while let Some(&Claim { loan, sender, slot, round }) = self.claims.list.front() {
            if self.holds(sender.job, slot, round, sender.rank) {
                return Some(loan);
            }
            self.claims.list.pop_front();
        }
        None
    }

    /// Settles each slot that holds a frame of the oldest such loan.
    #[cold]
    pub fn recall(&mut self, out: &mut impl Output) {
        let oldest = self.oldest_loan();
        while oldest.is_some() && self.oldest_loan() == oldest {
            let Claim { sender, slot, .. } = self.claims.list[0];
            let contributor = Contributor::of_any_rank(self, sender, Default::default());
            contributor.expect("its job holds the claim").settle(slot.into(), out);
        }
    }

    #[inline(always)]
    fn holds(&self, job: JobId, slot: u16, round: u16, rank: u8) -> bool {
        let format = self.jobs[usize::from(job)].as_ref().map(|job| &job.format);
        matches!(format, Some(Format::Native { slots, .. }) if slots.holds(slot, round, rank))
    }
}
