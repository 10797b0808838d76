//! A core's share of a port, in the form in which the controller hands it over.

use std::{io, os::fd::BorrowedFd};

use swml_io::{Lane, Receiver, Transmitter};
use swml_wire::Burst;

use crate::sleep::WakeSources;

/// One core's lane of a port.
pub struct PortLane {
    pub(crate) lane: Lane,
    /// This is 0 while the port is closed.
    pub(crate) max_frame: usize,
    pub(crate) wake_sources: WakeSources,
}

impl PortLane {
    pub fn new(lane: Lane, max_frame: usize) -> io::Result<Self> {
        Ok(Self { wake_sources: WakeSources::of(&*lane.receiver)?, lane, max_frame })
    }

    /// Stands in while a port is opened again. Its link counts as down.
    pub fn closed() -> Self {
        Self { lane: Lane::new(Closed, Closed), max_frame: 0, wake_sources: WakeSources::default() }
    }
}

struct Closed;

impl Receiver for Closed {
    fn receive_bursts(&mut self, _: usize, _: &mut dyn FnMut(Burst<'_>)) -> usize {
        0
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
}

impl Transmitter for Closed {
    fn reserve(&mut self, _: usize) -> Option<&mut [u8]> {
        None
    }

    fn flush(&mut self) -> bool {
        false
    }
}
