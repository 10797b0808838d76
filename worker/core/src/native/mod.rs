//! A rank's side of the native protocol, which `docs/internals/native-protocol.md` specifies.
//!
//! `Shares` cuts a thread's piece of each call into a range for each share, and an [`Exchange`]
//! carries each range. A [`Sender`](crate::Sender) drives them. An exchange's `Window` follows the
//! `Latency`, and sets its `Pacer`. The `Meter` measures rates, `Spans`
//! has the hosts agree on those, the `Split` makes fractions of them, and the `Cutter` whole blocks.
//! The `Pairing` says which reduce-scatters and all-gathers follow the split, and the others' `Blocks`
//! go to their owners' shares.
//! While no rate is known, `LeadTrials` find the share for small calls.
//! The latest results are `kept`, so that a new epoch can fill the `gaps` which the last has left.

mod blocks;
mod cutter;
mod daemon_rate;
mod drains;
mod exchange;
pub(crate) mod gaps;
mod in_step;
mod kept;
mod latency;
mod lead_trials;
mod meter;
mod pacer;
mod pairing;
mod query_timer;
mod reordering;
mod shares;
mod slow_hosts;
mod spans;
mod split;
mod thread;
mod window;

pub use blocks::{Blocks, Placement};
pub(crate) use exchange::DOUBT_AFTER;
pub use exchange::{Exchange, Failure, Symptom, Transmit};
pub(crate) use shares::{Body, Extent, Shares};
pub(crate) use split::{Knowledge, Laggard};
pub use thread::Thread;

/// What one thread of a rank knows of its job on one share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub key: u64,
    pub rank: u8,
    pub workers: usize,
    pub payload: usize,
    /// No other thread or track has these slots.
    pub first_slot: usize,
    pub slots: usize,
    /// The buffers on the way hold this many packets. The other slots are for a long path.
    pub buffer: usize,
    /// Runs of this many slots share a socket and a core of the switch, and so keep their order.
    pub run: usize,
    /// The share is this rank's own, so that no link lies on the way.
    pub is_own: bool,
    pub thread: Thread,
    /// No earlier epoch has used this round or a later one.
    pub first_round: u64,
}

impl Plan {
    /// The windows that together compete as one flow.
    fn windows(&self) -> usize {
        self.workers * self.thread.count
    }
}
