//! The worker's side of the protocol, with no sockets and no clock. It is not a stable interface.
//!
//! A call's values are cut into *blocks*: a UDP packet, or a RoCE message. A *lane* is a UDP slot,
//! or a queue pair with its slots. It has one block in flight, and takes every `lanes`-th block.
//! [`Reducer`] decides what to send and when; [`udp`] and [`roce`] put that into packets.

mod block;
mod convert;
mod reducer;
pub mod roce;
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
    pub lanes: usize,
    /// 1 for UDP.
    pub packets_per_message: usize,
}

impl Plan {
    pub fn block_bytes(&self) -> usize {
        self.payload.bytes() * self.packets_per_message
    }

    /// Packets in flight, which is also the number of slots.
    pub fn window(&self) -> usize {
        self.lanes * self.packets_per_message
    }
}
