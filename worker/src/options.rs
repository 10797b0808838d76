use std::{net::Ipv4Addr, time::Duration};

use swml_wire::{MAX_SLOTS, MAX_WORKERS, PayloadSize, Transport};

use crate::Error;

const MAX_PORTS: usize = 64;
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// How to join a job. Where ranks differ in `payload`, `window` or `packets_per_message`, all of
/// them use the smallest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The switch's controller, as `HOST` or `HOST:PORT`. The port defaults to 50099.
    pub controller: String,
    /// This worker's number, from 0 to `workers - 1`.
    pub rank: usize,
    /// The number of ranks in the job.
    pub workers: usize,
    /// How values travel, by default over UDP. All ranks must use the same transport.
    pub transport: Transport,
    /// The interface that leads to the switch. By default the routing table says. For UDP the two
    /// must agree.
    pub interface: Option<String>,
    /// The address to send from, by default the interface's. For RoCE it need not be the host's.
    pub ip: Option<Ipv4Addr>,
    /// Bytes of values in a packet. By default the most that the switch and the MTU allow.
    pub payload: Option<usize>,
    /// Packets in flight. By default they fit the switch's ring and this host's socket buffers.
    pub window: Option<usize>,
    /// UDP ports to send from. By default one for each of the switch's cores that the window uses.
    pub ports: Option<usize>,
    /// Packets in a RoCE message: a power of two.
    pub packets_per_message: usize,
    /// How long to wait for the other ranks to join, and for any progress in a call.
    pub timeout: Duration,
}

impl Options {
    /// Returns the default options for rank `rank` of a job with `workers` ranks.
    pub fn new(controller: impl Into<String>, rank: usize, workers: usize) -> Self {
        Self {
            controller: controller.into(),
            rank,
            workers,
            transport: Transport::Udp,
            interface: None,
            ip: None,
            payload: None,
            window: None,
            ports: None,
            packets_per_message: 1,
            timeout: Duration::from_secs(60),
        }
    }

    /// Refuses options that could not work with any switch.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { rank, workers, packets_per_message: packets, .. } = *self;
        let problem = if !(1..=MAX_WORKERS).contains(&workers) {
            format!("a job has 1 to {MAX_WORKERS} workers, not {workers}")
        } else if rank >= workers {
            format!("rank {rank} is out of range: {workers} workers are ranks 0 to {}", workers - 1)
        } else if let Some(bytes) = self.payload.filter(|&n| PayloadSize::from_bytes(n).is_none()) {
            format!("a payload has 128, 256, 512, 1024, 2048 or 4096 bytes, not {bytes}")
        } else if !packets.is_power_of_two() || packets > MAX_SLOTS {
            format!("packets per message must be a power of two up to {MAX_SLOTS}, not {packets}")
        } else if packets > 1 && self.transport == Transport::Udp {
            "only RoCE has messages of several packets: choose that transport".into()
        } else if let Some(window) = self.window.filter(|n| !(packets..=MAX_SLOTS).contains(n)) {
            format!("the window must be {packets} to {MAX_SLOTS} packets, not {window}")
        } else if let Some(ports) = self.ports.filter(|n| !(1..=MAX_PORTS).contains(n)) {
            format!("a rank sends from 1 to {MAX_PORTS} UDP ports, not {ports}")
        } else if self.timeout.is_zero() || self.timeout > MAX_TIMEOUT {
            "the timeout must be above zero, and at most a year".into()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem))
    }
}
