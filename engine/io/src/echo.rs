//! The benchmark's baseline: a port that sends each frame back unread, in the buffer it came in.
//!
//! It lives here because a [`Lane`](crate::Lane) can only send a copy.

use std::io;

use crate::{Backend, OpenError, PortOptions, xdp};

/// Each call returns one burst from the first queue.
pub type Echo = Box<dyn FnMut() + Send>;

pub fn open(options: &PortOptions) -> Result<Echo, OpenError> {
    match options.backend {
        Backend::AfXdp => xdp::echo::open(options),
        #[cfg(feature = "dpdk")]
        Backend::Dpdk => crate::dpdk::open_echo(options),
        _ => Err(OpenError::System { action: "echo", cause: io::ErrorKind::Unsupported.into() }),
    }
}
