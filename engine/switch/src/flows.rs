//! A cache of the flows whose frames have reached a slot.
//!
//! Up to the first byte after UDP, the frames of a flow differ only in their ids and checksums. So
//! one comparison with an accepted frame stands in for parsing, finding the sender and checking its
//! path, which together cost more than summing 256 B.

use swml_wire::{Datagram, Ethernet};

use crate::{PortId, directory::Sender, pipeline::Arrival};

/// Each flow has one place, and takes it from any other that hashes there.
const PLACES: usize = 1 << 12;

/// The first 16 bytes of a frame, and the 32 from its inner EtherType on.
type Headers = [u64; 6];

/// Clears the IPv4 id, both checksums, and all after SwitchML's size code or RoCE's opcode.
const MASK: Headers = [
    u64::MAX,
    u64::MAX,
    u64::from_ne_bytes([!0, !0, !0, !0, !0, !0, 0, 0]),
    u64::from_ne_bytes([!0, !0, !0, !0, 0, 0, !0, !0]),
    u64::MAX,
    u64::from_ne_bytes([!0, !0, !0, !0, 0, 0, !0, 0]),
];

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Flow {
    headers: Headers,
    /// The cache's generation, plus the port.
    tag: u64,
    sender: Sender,
    /// Of its frames, without Ethernet padding.
    len: u16,
}

impl Flow {
    /// Word by word, since comparing the arrays would take `headers` out of the registers.
    #[inline(always)]
    fn is(&self, tag: u64, headers: &Headers) -> bool {
        (0..headers.len()).rev().all(|at| self.headers[at] == headers[at]) && self.tag == tag
    }
}

pub(crate) struct Flows {
    places: Box<[Flow; PLACES]>,
    /// A multiple of 256, above 0.
    generation: u64,
    /// The place of the latest frame's flow.
    latest: usize,
}

impl Flows {
    pub fn new() -> Self {
        let places = vec![Flow::default(); PLACES].try_into().unwrap_or_else(|_| unreachable!());
        Self { places, generation: 1 << PortId::BITS, latest: 0 }
    }

    /// For whenever a check might now end otherwise.
    pub fn forget_all(&mut self) {
        self.generation += 1 << PortId::BITS;
    }

    #[inline(always)]
    pub fn find<'a>(&mut self, port: PortId, frame: &'a [u8]) -> Option<(Arrival<'a>, Sender)> {
        let (headers, link_len) = headers_of(frame)?;
        let tag = self.generation | u64::from(port);
        // Within a flow's run of frames, the CPU need not wait for the hash to find the job.
        let mut flow = &self.places[self.latest % PLACES];
        if !flow.is(tag, &headers) {
            self.latest = place_of(&headers);
            flow = Some(&self.places[self.latest]).filter(|flow| flow.is(tag, &headers))?;
        }
        let datagram = Datagram::in_checked_packet(frame.get(link_len..flow.len.into())?)?;
        Some((Arrival { port, frame, datagram }, flow.sender))
    }

    /// A frame marked CE stays out. It would take the place of its unmarked flow, and later marks
    /// would pass unseen.
    pub fn insert(&mut self, &Arrival { port, frame, datagram }: &Arrival<'_>, sender: Sender) {
        if datagram.met_congestion() {
            return;
        }
        let Some((headers, link_len)) = headers_of(frame) else { return };
        let (tag, len) = (self.generation | u64::from(port), link_len + datagram.packet.len());
        self.places[place_of(&headers)] = Flow { headers, tag, sender, len: len as u16 };
    }
}

/// Also returns where the IPv4 header starts.
#[inline(always)]
fn headers_of(frame: &[u8]) -> Option<(Headers, usize)> {
    let start = frame.first_chunk::<48>()?;
    let is_tagged = start[12..14] == Ethernet::VLAN.to_be_bytes();
    let link_len = Ethernet::HEADER_LEN + if is_tagged { Ethernet::TAG_LEN } else { 0 };
    let word = |index: usize| {
        let at = if index < 2 { 8 * index } else { link_len - 2 + 8 * (index - 2) };
        u64::from_ne_bytes(*start[at..].first_chunk().expect("it is in `start`")) & MASK[index]
    };
    Some(([word(0), word(1), word(2), word(3), word(4), word(5)], link_len))
}

/// The last two words have the end of the source address, the ports and the length.
#[inline(always)]
fn place_of(headers: &Headers) -> usize {
    let mix = |word: u64| word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(headers[4] ^ mix(headers[5]) >> 32) >> (u64::BITS - PLACES.ilog2())) as usize
}
