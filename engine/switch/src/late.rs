//! Keeps late copies out of the slots of a job whose workers have promised nothing.
//!
//! The Tofino does not read a packet's numbers, so a sender may fill them in as it likes. Every rank
//! is trusted at first to count as the stock worker does, and a packet from its past is dropped. But
//! a copy is something that the rank has sent before. A packet that is neither that nor its next
//! shows that the rank numbers in another way, and from then on it is served as on the Tofino.
//!
//! A rank that starts its numbers again and sends the very same bytes cannot be told from a network
//! that repeats them. Only its retransmissions give it away: see
//! [`Insistence`](crate::insistence::Insistence).

mod psns;
mod rounds;

use std::{
    hash::{BuildHasher, Hash},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use rustc_hash::FxBuildHasher;
use swml_wire::{MAX_WORKERS, icrc};

pub(crate) use self::{
    psns::{Psns, RoceSuspect},
    rounds::{LateFilter, UdpSuspect},
};

/// The stock worker spends a job number on each empty call, and a packet can overtake the one that
/// begins its call. So this many numbers after a rank's current one count as new.
pub(crate) const CALLS_AHEAD: u8 = 16;

/// How each rank numbers its packets. A rank sends to any core, so the cores share this.
#[derive(Debug)]
pub(crate) struct Numberings([Numbering; MAX_WORKERS]);

impl Default for Numberings {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Numbering::default()))
    }
}

impl Numberings {
    #[inline(always)]
    pub fn of(&self, rank: u8) -> &Numbering {
        &self.0[usize::from(rank) % MAX_WORKERS]
    }
}

#[derive(Debug, Default)]
pub(crate) struct Numbering {
    /// The rank's newest UDP job number, widened so that it never wraps. It is 0 before the first.
    call: AtomicU64,
    /// Whether it has ever gone on by more than [`CALLS_AHEAD`] at once.
    skips_far: AtomicBool,
}

impl Numbering {
    /// No call is later than this, so a core that has yet to see it cannot undo it.
    const UNLIKE: u64 = u64::MAX;

    /// Returns `None` once the rank has shown that it numbers in another way.
    #[inline(always)]
    fn newest_call(&self) -> Option<u64> {
        Some(self.call.load(Relaxed)).filter(|&call| call != Self::UNLIKE)
    }

    #[inline(always)]
    pub fn is_trusted(&self) -> bool {
        self.newest_call().is_some()
    }

    fn reach(&self, call: u64) {
        self.call.fetch_max(call, Relaxed);
    }

    fn distrust(&self) {
        self.reach(Self::UNLIKE);
    }
}

/// A hash of a packet's values and of `fields`.
fn fingerprint(values: &[u8], fields: impl Hash) -> u32 {
    icrc::of_values(values) ^ FxBuildHasher.hash_one(fields) as u32
}
