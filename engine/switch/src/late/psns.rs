//! Tells a late RoCE packet by its PSN.
//!
//! A NIC counts every packet of a queue pair, retransmissions too. The Tofino takes any PSN in a
//! message's first packet, so a sender in software may choose one, or start again.

use swml_wire::roce::{self, Write};

use super::{Numbering, fingerprint};

/// With one message in flight, losses never leave a gap of this many PSNs.
const LONGEST_GAP: i32 = 1 << 16;

/// What one queue pair has sent, from the first message that arrived.
#[derive(Clone, Copy, Default)]
pub(crate) struct Psns {
    /// How many PSNs lead up to and include the newest. It is 0 before that message.
    count: u64,
    newest: u32,
    /// The fingerprint of that message's first packet.
    first: u32,
}

/// A packet, and who sent it.
#[derive(Clone, Copy)]
pub(crate) struct RoceSuspect<'a> {
    pub numbering: &'a Numbering,
    pub psn: u32,
    pub write: &'a Write,
    pub values: &'a [u8],
}

impl Psns {
    /// Whether the packet may go to its slot. `insists` is
    /// [`convinces`](crate::insistence::Insistence::convinces).
    #[inline(always)]
    pub fn admits(&mut self, packet: RoceSuspect<'_>, insists: impl FnOnce(u32) -> bool) -> bool {
        let ahead = roce::psn_distance(packet.psn, self.newest);
        // This is the packet's place in the count, from 0.
        let place = self.count.cast_signed() - 1 + i64::from(ahead);
        let is_possible = ahead < LONGEST_GAP && place > -i64::from(LONGEST_GAP);
        if self.count > 0 && ahead > 0 && is_possible {
            (self.newest, self.count) = (packet.psn, place.cast_unsigned() + 1);
            return true;
        }
        !packet.numbering.is_trusted()
            || self.admits_other(packet, is_possible.then_some(place), insists)
    }

    /// The packet has no `place` if a NIC cannot have sent it.
    #[cold]
    fn admits_other(
        &mut self,
        RoceSuspect { numbering, psn, write, values }: RoceSuspect<'_>,
        place: Option<i64>,
        insists: impl FnOnce(u32) -> bool,
    ) -> bool {
        let immediate = write.immediate.map(|it| (it.message_id, it.exponents));
        let print = write.reth.map(|reth| fingerprint(values, (reth.rkey, immediate)));
        if self.count == 0 {
            if let Some(first) = print {
                *self = Self { count: 1, newest: psn, first };
            }
            return true;
        }
        let is_meant = match (place, print) {
            (None, _) => true,
            (Some(_), None) => false,
            // Whatever was sent before the first message that arrived was that same message.
            (Some(..=0), Some(print)) if print != self.first => true,
            (Some(_), Some(print)) => insists(print ^ self.newest),
        };
        if is_meant {
            numbering.distrust();
        }
        is_meant
    }
}
