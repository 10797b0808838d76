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
    /// A link that has been idle passes this much time's worth of frames at once, as a shaper does.
    pub burst: Nanos,
}

/// What a link attaches to the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Host(usize),
    Port(usize),
}

pub struct Links {
    shaping: Shaping,
    /// The rates that have been set, the latest last.
    rates: Vec<(End, u64)>,
    /// When each link's queue will be empty, in each direction. Hosts and ports take turns.
    free_at: Vec<[Nanos; 2]>,
}

impl Links {
    pub fn new(shaping: Shaping) -> Self {
        Self { shaping, rates: Vec::new(), free_at: Vec::new() }
    }

    pub fn set_rate(&mut self, end: End, rate: u64) {
        self.rates.push((end, rate));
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
            End::Port(port) => (2 * port + 1, self.shaping.port),
        };
        let rate = self.rates.iter().rfind(|it| it.0 == end).map_or(rate, |it| it.1);
        if link >= self.free_at.len() {
            self.free_at.resize(link + 1, [0; 2]);
        }
        let time_for = |bytes: u64| bytes * 8000 / rate;
        let free_at = &mut self.free_at[link][hop];
        let paid = now.saturating_sub(self.shaping.burst).max(*free_at) + time_for(len as u64);
        (paid <= now + time_for(self.shaping.queue)).then(|| {
            *free_at = paid;
            paid.max(now)
        })
    }
}
