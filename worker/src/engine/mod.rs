//! Joins a protocol to its data path and to the calls' values. There is an engine for each format.

mod account;
mod native;
mod tofino;

use std::{os::fd::BorrowedFd, time::Duration};

pub use account::{Account, Peers};
pub use native::{Lane, NativeEngine, Path};
use swml_wire::native::Operation;
pub use tofino::TofinoEngine;

use crate::{Error, Statistics, tensor::Tensors};

/// After an error it must not be used again, except to ask which calls have finished.
pub trait Engine: Send {
    /// Queues a call behind the others.
    fn begin(&mut self, operation: Operation) -> Result<(), Error>;

    /// Takes in what has arrived, looks at the timers, and sends what is due, all without waiting.
    /// It returns whether anything arrived. `calls` are those that have not [finished](Self::finished).
    ///
    /// `now` is from before the sockets are read, so that a process which was not scheduled for a
    /// while does not take unread replies for lost ones.
    fn poll(&mut self, calls: &mut Tensors<'_>, now: Duration) -> Result<bool, Error>;

    /// Forgets the oldest call if that is done, and returns whether it was.
    fn finished(&mut self) -> bool;

    /// A rank has left. A call that cannot complete without it may then fail as `Stalled` at once.
    fn note_departure(&mut self, _now: Duration) {}

    /// When to poll again, even if none of the descriptors is readable.
    fn next_tick(&self) -> Option<Duration>;

    /// What a call that is stuck waits for, if no daemon can know that.
    fn account(&self, _now: Duration) -> Option<Account> {
        None
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    fn statistics(&self) -> Statistics;

    /// The part of a large call that goes to each share.
    fn fractions(&self) -> &[f32] {
        &[1.0]
    }
}
