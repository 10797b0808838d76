//! A rank's side of the native protocol, which `docs/native-protocol.md` specifies.
//!
//! [`Shares`] cuts each call into a range for each switch, and an [`Exchange`] carries each range.
//! The caller keeps the values, and drives them:
//!
//! 1. It gives [`Shares::begin`] each call, as early as it likes.
//! 2. It gives each datagram that arrives to [`Shares::handle`], and stores the results.
//! 3. It calls [`Shares::tick`], by [`Shares::next_tick`] at the latest.
//! 4. It takes each [`Shares::poll_transmit`], and sends it with its [`Shares::body`].
//! 5. It learns from [`Shares::finished`] which calls are done.

mod exchange;
pub mod probe;
mod query_timer;
mod shares;
mod split;
mod thread;

pub use exchange::{Exchange, Failure, Transmit};
pub use shares::{Body, Part, Shares};
pub use thread::Thread;

/// What one thread of a rank knows of its job on one switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub key: u64,
    pub rank: u8,
    pub workers: usize,
    pub payload: usize,
    /// Each thread has this many slots, behind those of the one before.
    pub slots: usize,
    /// Runs of this many slots share a socket and a core of the switch, and so keep their order.
    pub run: usize,
    pub thread: Thread,
}

impl Plan {
    pub fn first_slot(&self) -> usize {
        self.thread.index * self.slots
    }

    /// The windows that together compete as one flow.
    fn windows(&self) -> usize {
        self.workers * self.thread.count
    }
}
