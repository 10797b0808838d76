//! Carries a [`Reducer`]'s packets to the switch and back.

mod arp;
mod roce;
mod udp;

use std::{os::fd::BorrowedFd, time::Duration};

pub use roce::RoceLink;
pub use udp::UdpLink;

use crate::{
    Error,
    controller::Controller,
    protocol::{Plan, Reducer, Values},
};

pub trait Link: Send {
    /// Tells the switch of this rank, and gets ready for `plan`. A later call replaces an earlier.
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

    /// What to sleep on when `receive` had nothing.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
}
