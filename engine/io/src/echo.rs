//! The benchmark's baseline: a port that sends each frame back unread, in the buffer it came in.
//!
//! A [`Lane`](crate::Lane) can only send a copy. An echo on lanes would so do part of the work that
//! the daemon is charged for, and flatter it. Only the benchmark turns on the `echo` feature.

use std::io;

pub use crate::port::Echo;
use crate::{Backend, OpenError, PortOptions, xdp};

pub fn open(options: &PortOptions) -> Result<Echo, OpenError> {
    match options.backend {
        Backend::AfXdp => xdp::echo::open(options),
        #[cfg(feature = "dpdk")]
        Backend::Dpdk => crate::dpdk::echo::open(options),
        _ => Err(OpenError::System { action: "echo", cause: io::ErrorKind::Unsupported.into() }),
    }
}
