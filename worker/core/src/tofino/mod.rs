//! A rank's side of the Tofino's format.
//!
//! A call's values are cut into *blocks*. A block is one UDP packet, or one RoCE message. Blocks
//! travel on *channels*: a channel is a UDP slot, or a queue pair with its slots. Of `n` channels,
//! channel `c` carries blocks `c`, `c + n`, `c + 2n` and so on, one at a time. A *round* is one
//! request on a channel and the result that answers it.
//!
//! [`Exchange`] decides what to send and when, and [`udp`] and [`roce`] put that into packets. The
//! caller drives them:
//!
//! 1. It starts a call with [`Exchange::begin`].
//! 2. It takes each [`Exchange::next_request`], has the transport's `write` fill packets, and sends
//!    them.
//! 3. It gives each packet that arrives to the transport's `read`.
//! 4. It calls [`Exchange::tick`], by [`Exchange::next_tick`] at the latest, and goes back to step 2
//!    until [`Exchange::is_done`].

mod block;
mod congestion;
mod convert;
mod cores;
mod exchange;
mod loss;
pub mod roce;
mod schedule;
mod stages;
mod timer;
pub mod udp;

pub use block::Values;
pub use convert::float_error_bound;
pub use exchange::{Exchange, MAX_BLOCKS, Request, Tag};
use swml_wire::PayloadSize;

/// What all ranks of a job have agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub workers: usize,
    pub payload: PayloadSize,
    pub channels: usize,
    /// The packets in a block, which is always 1 for UDP.
    pub packets_per_message: usize,
}

impl Plan {
    pub fn block_bytes(&self) -> usize {
        self.payload.bytes() * self.packets_per_message
    }

    /// The most packets in flight, which is also the number of slots.
    pub fn window(&self) -> usize {
        self.channels * self.packets_per_message
    }
}
