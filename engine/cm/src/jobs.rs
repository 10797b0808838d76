//! What the Connection Manager needs from the controller.

use std::{fmt, net::Ipv4Addr};

use swml_limits::Refusal;
use swml_wire::{MacAddr, PayloadSize, cm::Join};

/// The jobs that queue pairs join, each known by its controller's port.
pub trait Jobs {
    /// Whether `peer` may join or ask anything. The error is the text that it is sent.
    fn admit(&self, peer: Ipv4Addr) -> Result<(), String>;

    /// The largest payload that a job may ask for, or `None` if no job is served on `job_port`.
    fn largest_payload(&self, job_port: u16) -> Option<PayloadSize>;

    /// Adds a queue pair and returns the QPN of the switch's end.
    ///
    /// The queue pair is sound in itself and within the limits; whether it agrees with the
    /// rest of its job is decided here. If its job id is new, success must replace the job. The
    /// earlier launch's connections are then ended with no call to [`Jobs::leave`].
    fn join(&mut self, queue_pair: &QueuePair) -> Result<u32, Refusal>;

    /// Removes a queue pair that [`Jobs::join`] added.
    fn leave(&mut self, queue_pair: &QueuePair, why: Departure);

    /// Whether a data packet has arrived on the queue pair, which stands in for a lost RTU.
    fn has_carried_data(&mut self, queue_pair: &QueuePair) -> bool;

    /// Reports each refusal that is sent, whoever decided on it.
    fn refused(&mut self, peer: Ipv4Addr, refusal: &Refusal);
}

/// A worker's queue pair, as its REQ describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuePair {
    pub job_port: u16,
    pub join: Join,
    /// This comes from the private data, or else from the path MTU and the message size.
    pub packet_size: PayloadSize,
    pub ip: Ipv4Addr,
    /// The next hop towards the worker.
    pub mac: MacAddr,
    pub qpn: u32,
    /// The PSN of the first packet that the switch sends to it.
    pub psn: u32,
}

impl QueuePair {
    pub fn packets_per_message(&self) -> u32 {
        self.join.message_size / self.packet_size.bytes() as u32
    }
}

/// Why a queue pair leaves its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Disconnected,
    Rejected,
    TimedOut,
    Superseded,
}

impl fmt::Display for Departure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Disconnected => "the worker disconnected",
            Self::Rejected => "the worker rejected the connection",
            Self::TimedOut => "the worker never confirmed the connection",
            Self::Superseded => "the worker's host gave its queue pair number to a new connection",
        })
    }
}
