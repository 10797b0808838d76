//! Carries packets to the switch and back. All of a call's I/O is here.

mod arp;
mod probes;
mod roce;
mod sockets;
mod udp;

use std::{os::fd::BorrowedFd, time::Duration};

pub use probes::{Probes, UdpProbes, wait_until_readable};
pub use roce::RocePath;
pub use sockets::Sockets;
pub use udp::UdpPath;

use crate::{
    Error,
    controller::Controller,
    protocol::{Plan, Reducer, Values},
};

/// A rank's sockets for one transport of the Tofino's format.
pub trait DataPath: Send {
    /// Tells the switch of this rank, and gets ready for `plan`. It may be repeated with a new plan.
    fn register(&mut self, controller: &Controller, session: u64, plan: Plan) -> Result<(), Error>;

    /// Sends every request that is due.
    fn send(&mut self, reducer: &mut Reducer, values: &Values, now: Duration) -> Result<(), Error>;

    /// Takes in a batch of packets without waiting, and returns whether there were any.
    fn receive(
        &mut self,
        reducer: &mut Reducer,
        values: &mut Values,
        now: Duration,
    ) -> Result<bool, Error>;

    /// Returns the descriptors to sleep on when `receive` had nothing.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
}
