//! The slots of a job in the Tofino's format, which UDP and RoCE share.

use std::io;

use swml_wire::{MAX_SLOTS, PayloadSize};

use crate::{
    Nanos, Verdict,
    insistence::Insistence,
    per_rank::PerRank,
    slots::{Contribution, Slots},
};

/// The slots, behind the resend hold-off.
pub(crate) struct Pool {
    pub slots: Slots,
    pub insistence: PerRank<Insistence>,
    resent_at: PerRank<Nanos>,
}

impl Pool {
    pub fn new(largest: PayloadSize, workers: u8) -> io::Result<Self> {
        let slots = Slots::new(MAX_SLOTS, largest, workers)?;
        let insistence = PerRank::new(MAX_SLOTS, workers)?;
        Ok(Self { slots, insistence, resent_at: PerRank::new(MAX_SLOTS, workers)? })
    }

    /// As [`Slots::contribute`], but a rank gets a result at most once in `holdoff`.
    #[inline(always)]
    pub fn contribute(
        &mut self,
        packet: &Contribution<'_>,
        now: Nanos,
        holdoff: Nanos,
        add: impl FnOnce(&mut [u8], &[u8]),
    ) -> Verdict {
        let verdict = self.slots.contribute_with(packet, now, add);
        if verdict == Verdict::Resent && holdoff > 0 {
            let resent_at = self.resent_at.of_sender(packet);
            if now < self.slots.result(packet).0.stamp.max(*resent_at) + holdoff {
                return Verdict::HeldOff;
            }
            *resent_at = now;
        }
        verdict
    }
}
