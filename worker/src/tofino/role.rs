//! Calls in the Tofino's format, which take turns, and are sums of `i32` or `f32`.

use std::{os::fd::BorrowedFd, time::Duration};

use bytemuck::cast_slice_mut;
use swml_proto::DescribeResponse;
use swml_wire::{Transport, native::ValueType};
use swml_worker_core::{
    Activity, Error, Piece, Role, Statistics,
    tofino::{Exchange, Plan, Values},
};

use super::DataPath;
use crate::{options::Options, run::Pollable};

pub struct TofinoSender {
    path: Box<dyn DataPath>,
    exchange: Exchange,
    /// Whether the exchange has begun the oldest call.
    has_begun: bool,
}

impl TofinoSender {
    pub(super) fn new(
        path: Box<dyn DataPath>,
        plan: Plan,
        options: &Options,
        daemon: Option<&DescribeResponse>,
    ) -> Self {
        let mut exchange = Exchange::new(plan, options.call_timeout());
        if let Some(daemon) = daemon {
            // The daemon's cores own queue pairs in turn.
            let stripe = if options.transport == Transport::Udp { daemon.stripe } else { 1 };
            exchange.set_cores(daemon.cores as usize, stripe as usize);
        }
        Self { path, exchange, has_begun: false }
    }
}

impl Role for TofinoSender {
    fn poll(&mut self, pieces: &mut [Piece], now: Duration) -> Result<Activity, Error> {
        let values = &mut match pieces[0].operation().value_type {
            ValueType::I32 => Values::Integers(cast_slice_mut(pieces[0].in_place())),
            _ => Values::Floats(cast_slice_mut(pieces[0].in_place())),
        };
        if !std::mem::replace(&mut self.has_begun, true) {
            self.exchange.begin(values, now);
        }
        Ok(match self.path.poll(&mut self.exchange, values, now)? {
            true if self.exchange.last_progress() == now => Activity::Progress,
            true => Activity::Datagrams,
            false => Activity::Silence,
        })
    }

    fn finished(&mut self, _: Option<&Piece>) -> bool {
        self.exchange.is_done() && std::mem::take(&mut self.has_begun)
    }

    /// The format has no way to ask whether a round can still complete.
    fn note_departure(&mut self, _: Duration) -> bool {
        false
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.exchange.set_timeout(timeout);
    }

    fn next_tick(&self) -> Option<Duration> {
        Some(self.exchange.next_tick())
    }

    fn statistics(&self) -> Statistics {
        self.exchange.statistics()
    }

    fn fractions(&self) -> &[f32] {
        &[1.0]
    }
}

impl Pollable for TofinoSender {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.path.descriptors()
    }
}
