//! A cache of the flows whose frames have reached a slot.
//!
//! A *flow* is the frames from one UDP port of a worker to one of the switch's. Up to and including the
//! first byte after the UDP header, they differ only in their IPv4 ids and their checksums. So if a frame equals
//! an accepted one in the rest of those bytes, it would pass the same checks: it is for us, it is
//! well formed, its size is the job's, it is from that rank, and it came by that rank's return path.
//! One comparison then replaces work that costs more than summing 256 B.
//!
//! The cache is direct-mapped: a flow's hash names its one entry, and it evicts whatever was there.
//! A miss only costs time. A false hit would be a wrong sum, so whenever a check might give another
//! answer, the *generation* is raised, and entries of earlier generations no longer match.

use swml_wire::{Datagram, Ethernet};

use crate::{
    PortId,
    arrival::{Arrival, IpVersion, Sender},
};

const ENTRIES: usize = 1 << 12;

/// The first 16 bytes of a frame, which include any VLAN tag, and the 32 from its inner EtherType on.
type Headers = [u64; 6];

/// Clears the IPv4 id, both checksums, and all after SwitchML's size code or RoCE's opcode.
const MASK: [u64; 6] = [
    // These two words have the MACs, and the EtherType or the VLAN tag.
    u64::MAX,
    u64::MAX,
    // This has the EtherType, the version, the TOS and the length, and then the id.
    u64::from_ne_bytes([!0, !0, !0, !0, !0, !0, 0, 0]),
    // This has the fragment field, the TTL, the protocol, the checksum and half of the source.
    u64::from_ne_bytes([!0, !0, !0, !0, 0, 0, !0, !0]),
    // This has the rest of the source, the destination and the source port.
    u64::MAX,
    // This has the destination port, the length, the checksum and two bytes of the payload.
    u64::from_ne_bytes([!0, !0, !0, !0, 0, 0, !0, 0]),
];

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Flow {
    headers: Headers,
    /// The generation in which it was made, with the `PortId` that it arrived on in the low byte.
    key: u64,
    sender: Sender,
    /// The length of its frames, without Ethernet padding.
    len: u16,
}

impl Flow {
    /// This goes word by word, since comparing the arrays would take `headers` out of the registers.
    #[inline(always)]
    fn matches(&self, key: u64, headers: &Headers) -> bool {
        (0..headers.len()).rev().all(|at| self.headers[at] == headers[at]) && self.key == key
    }
}

pub(crate) struct Flows {
    entries: Box<[Flow; ENTRIES]>,
    /// This counts in steps of 256, and is never 0, so that an unused entry matches nothing.
    generation: u64,
    /// The entry that the latest frame was looked up in.
    latest: usize,
}

impl Flows {
    pub fn new() -> Self {
        let entries = vec![Flow::default(); ENTRIES].try_into().unwrap_or_else(|_| unreachable!());
        Self { entries, generation: 1 << PortId::BITS, latest: 0 }
    }

    /// Call this whenever a check might now give another answer.
    pub fn forget_all(&mut self) {
        self.generation += 1 << PortId::BITS;
    }

    #[inline(always)]
    pub fn find<'a>(&mut self, port: PortId, frame: &'a [u8]) -> Option<(Arrival<'a>, Sender)> {
        let (headers, link_len) = headers_of(frame)?;
        let key = self.generation | u64::from(port);
        // Frames of one flow tend to come together, and then the CPU need not wait for the hash.
        let mut flow = &self.entries[self.latest % ENTRIES];
        if !flow.matches(key, &headers) {
            self.latest = index_of(&headers);
            flow = Some(&self.entries[self.latest]).filter(|flow| flow.matches(key, &headers))?;
        }
        let datagram = Datagram::in_checked_packet(frame.get(link_len..flow.len.into())?)?;
        Some((Arrival { port, frame, datagram }, flow.sender))
    }

    /// Caches the flow of an accepted frame, unless the network has marked it for congestion. That
    /// would evict the unmarked flow, and later marks would hit the cache and get no CNP.
    pub fn insert(&mut self, arrival: &Arrival<'_, impl IpVersion>, sender: Sender) {
        let &Arrival { port, frame, datagram } = arrival;
        // The bytes that are compared would not hold all of an IPv6 header.
        if datagram.source.into().is_ipv6() || datagram.met_congestion() {
            return;
        }
        let Some((headers, link_len)) = headers_of(frame) else { return };
        let (key, len) = (self.generation | u64::from(port), link_len + datagram.packet.len());
        self.entries[index_of(&headers)] = Flow { headers, key, sender, len: len as u16 };
    }
}

/// Tells other frames of one frame's flow.
pub(crate) struct Pattern {
    start: [u64; 6],
    /// [`MASK`], for the bytes as they lie in such a frame.
    mask: [u64; 6],
}

impl Pattern {
    const fn mask(link_len: usize) -> [u8; 48] {
        let (mut mask, mut at) = ([0; 48], 0);
        while at < link_len - 2 + 32 {
            let inner = at.saturating_sub(link_len - 2);
            mask[at] = MASK[2 + inner / 8].to_ne_bytes()[inner % 8];
            at += 1;
        }
        mask
    }

    #[inline(always)]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let mask = match headers_of(frame)?.1 {
            Ethernet::HEADER_LEN => const { Self::mask(Ethernet::HEADER_LEN) },
            _ => const { Self::mask(Ethernet::HEADER_LEN + Ethernet::TAG_LEN) },
        };
        let start = frame.first_chunk::<48>()?;
        Some(Self { start: bytemuck::cast(*start), mask: bytemuck::cast(mask) })
    }

    #[inline(always)]
    pub fn matches(&self, frame: &[u8]) -> bool {
        let Some(&start) = frame.first_chunk::<48>() else { return false };
        let start: [u64; 6] = bytemuck::cast(start);
        (0..6).fold(0, |bits, at| bits | (start[at] ^ self.start[at]) & self.mask[at]) == 0
    }
}

/// Returns the masked headers, and where the IPv4 header starts.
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

/// Hashes the last two words, which have the end of the source address, the ports and the length.
#[inline(always)]
fn index_of(headers: &Headers) -> usize {
    let mix = |word: u64| word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(headers[4] ^ mix(headers[5]) >> 32) >> (u64::BITS - ENTRIES.ilog2())) as usize
}
