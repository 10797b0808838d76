//! Links with a rate and a finite queue: each rank's own, and each switch's port, which all share.

use swml_switch::Nanos;

use crate::network::Node;

#[derive(Clone, Copy, Debug)]
pub struct Shaping {
    /// These two rates are in Mbit/s, in each direction.
    pub worker: u64,
    pub port: u64,
    /// The bytes that can wait for a link.
    pub queue: u64,
}

/// What a link attaches to the network.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Host(usize),
    Port(usize),
}

pub struct Links {
    shaping: Shaping,
    /// The rate of each switch's port, as far as any has been set.
    port_rates: Vec<u64>,
    /// When each link's queue will be empty, in each direction. Hosts and ports take turns.
    free_at: Vec<[Nanos; 2]>,
}

impl Links {
    pub fn new(shaping: Shaping) -> Self {
        Self { shaping, port_rates: Vec::new(), free_at: Vec::new() }
    }

    pub fn set_port_rate(&mut self, switch: usize, rate: u64) {
        self.port_rates.resize(self.port_rates.len().max(switch + 1), self.shaping.port);
        self.port_rates[switch] = rate;
    }

    /// Returns when a frame will have crossed link 0 or 1 of its way, unless that queue is full.
    pub fn enqueue(
        &mut self,
        now: Nanos,
        hop: usize,
        from: Node,
        to: Node,
        len: usize,
    ) -> Option<Nanos> {
        let end = match [from, to][hop] {
            Node::Rank(rank) => End::Host(rank),
            Node::Core(_) => End::Port(0),
        };
        self.cross(now, hop, end, len)
    }

    /// Does the same for a frame that leaves `end` in hop 0, or reaches it in hop 1.
    pub fn cross(&mut self, now: Nanos, hop: usize, end: End, len: usize) -> Option<Nanos> {
        let (link, rate) = match end {
            End::Host(host) => (2 * host, self.shaping.worker),
            End::Port(port) => {
                (2 * port + 1, *self.port_rates.get(port).unwrap_or(&self.shaping.port))
            }
        };
        if link >= self.free_at.len() {
            self.free_at.resize(link + 1, [0; 2]);
        }
        let time_for = |bytes: u64| bytes * 8000 / rate;
        let free_at = &mut self.free_at[link][hop];
        let crossed = now.max(*free_at) + time_for(len as u64);
        (crossed - now <= time_for(self.shaping.queue)).then(|| {
            *free_at = crossed;
            crossed
        })
    }
}
