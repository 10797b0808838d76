//! The native protocol's datagrams: a rank's probes, a thread's sockets, and the
//! rank's own share.

mod probes;
mod server;
mod share;
mod sockets;
pub mod steering;
pub mod terms;
pub mod threads;
mod udp;

use std::{os::fd::BorrowedFd, sync::Arc};

pub use probes::UdpProbes;
pub use share::EmbeddedShare;
pub use sockets::Sockets;
use swml_worker_core::{
    Error,
    host::Link,
    membership::{Agreement, Paths},
    native::Thread,
};

use crate::run::Pollable;

/// The paths that a rank probes, and what makes its threads' ways to the shares.
pub trait Probes: Paths {
    /// One of these is readable when an echo may have come.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// Gives `take` some of what has arrived, each with its path's id, without waiting.
    fn receive(&mut self, take: &mut dyn FnMut(usize, &[u8]));

    /// Makes the role of a thread that sends. It has a `link` if its host has followers.
    fn connect(
        &mut self,
        agreement: &Arc<Agreement>,
        thread: Thread,
        own_share: Option<&Arc<EmbeddedShare>>,
        link: Option<Box<dyn Link>>,
    ) -> Result<Box<dyn Pollable>, Error>;
}
