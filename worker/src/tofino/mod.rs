//! The Tofino's format: its set-up, and its packets over UDP or RoCE.

mod arp;
mod controller;
mod offer;
mod probes;
mod roce;
mod role;
mod set_up;
mod udp;

use std::{os::fd::BorrowedFd, time::Duration};

pub use controller::Controller;
pub use probes::RoceProbes;
pub use set_up::set_up;
use swml_worker_core::{
    Error,
    tofino::{Exchange, Plan, Values},
};

/// A rank's sockets for one transport of the Tofino's format.
trait DataPath: Send {
    /// Tells the switch of this rank, and gets ready for `plan`. It may be repeated with a new plan.
    fn register(&mut self, controller: &Controller, session: u64, plan: Plan) -> Result<(), Error>;

    /// Takes in a batch of packets, ticks, and sends what is due. Returns whether any packet came.
    fn poll(
        &mut self,
        exchange: &mut Exchange,
        values: &mut Values,
        now: Duration,
    ) -> Result<bool, Error>;

    /// Returns the descriptors to sleep on when `poll` had nothing.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
}
