//! The worker's side of the protocol, with no sockets and no clock. It is not a stable interface.
//!
//! [`native`] is swml's own protocol. The rest of this is about the Tofino's format.
//!
//! A call's values are cut into *blocks*. A block is one UDP packet, or one RoCE message. Blocks
//! travel on *channels*: a channel is a UDP slot, or a queue pair with its slots. Of `n` channels,
//! channel `c` carries blocks `c`, `c + n`, `c + 2n` and so on, one at a time. A *round* is one
//! request on a channel and the result that answers it.
//!
//! [`Reducer`] decides what to send and when, and [`udp`] and [`roce`] put that into packets. The
//! caller drives them:
//!
//! 1. It starts a call with [`Reducer::begin`].
//! 2. It takes each [`Reducer::next_request`], has the transport's `write` fill packets, and sends
//!    them.
//! 3. It gives each packet that arrives to the transport's `read`.
//! 4. It calls [`Reducer::tick`], by [`Reducer::next_tick`] at the latest, and goes back to step 2
//!    until [`Reducer::is_done`].

pub mod bf16;
mod block;
pub mod congestion;
mod convert;
mod cores;
mod loss;
pub mod native;
mod reducer;
pub mod roce;
mod schedule;
mod stages;
mod timer;
pub mod udp;

pub use block::{Element, Values};
pub use convert::float_error_bound;
pub use reducer::{Reducer, Request, Statistics, Tag};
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
