//! ncclNet over TCP, which NCCL uses for all that CollNet does not carry.
//!
//! A *comm* takes messages one way between two ranks. Its *control stream* has each message's size,
//! and the bytes of small ones. Large ones go in *pieces* over its *data streams*, if it has any,
//! and *helpers* move those beside NCCL's thread.

mod comm;
mod connect;
mod handle;
mod helpers;
mod listen;
mod silence;
mod socket;
mod stream;
mod tables;
mod width;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

static HAS_STARTED: AtomicBool = AtomicBool::new(false);
static BYTES_SENT: AtomicU64 = AtomicU64::new(0);

/// Whether NCCL has called `init`, whatever that returned.
pub fn has_started() -> bool {
    HAS_STARTED.load(Relaxed)
}

/// The bytes of all this process's sends.
pub fn bytes_sent() -> u64 {
    BYTES_SENT.load(Relaxed)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Send,
    Receive,
}
