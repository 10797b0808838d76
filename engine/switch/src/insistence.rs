//! Tells a sender that waits for an answer from a network that repeats a packet.

use bytemuck::{Pod, Zeroable};

use crate::Nanos;

/// Counts how often a rank's packet has been dropped as a copy, with nothing new from it between.
///
/// A network's copies soon stop coming. A sender that waits for an answer goes on.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Insistence {
    counted_at: Nanos,
    packet: u32,
    count: u32,
}

impl Insistence {
    /// Copies that come closer together count once, so it takes a second to convince.
    const SPACING: Nanos = 250_000_000;
    const CONVINCING: u32 = 5;

    /// `packet` is a hash of the packet and of how far its rank has come.
    pub fn convinces(&mut self, packet: u32, now: Nanos) -> bool {
        if self.count == 0 || self.packet != packet {
            *self = Self { counted_at: now, packet, count: 1 };
        } else if now >= self.counted_at + Self::SPACING {
            (self.counted_at, self.count) = (now, self.count + 1);
        }
        self.count >= Self::CONVINCING
    }
}
