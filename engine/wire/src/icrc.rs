//! RoCEv2's invariant CRC. A `packet` here runs from the IPv4 header to the end of the ICRC.

use crc32fast::Hasher;

use crate::{Datagram, PayloadSize, ipv4, roce};

pub const LEN: usize = 4;

/// Eight bytes of ones stand in for InfiniBand's local route header.
const LRH_LEN: usize = 8;
/// The headers that hold fields which routers may change: IPv4, UDP and the BTH.
const MASKED_LEN: usize = Datagram::HEADERS_LEN + roce::BTH_LEN;
const MUTABLE_BYTES: [usize; 7] = [
    ipv4::TOS,
    ipv4::TTL,
    ipv4::CHECKSUM,
    ipv4::CHECKSUM + 1,
    ipv4::UDP_CHECKSUM,
    ipv4::UDP_CHECKSUM + 1,
    Datagram::HEADERS_LEN + 4,
];

const POLYNOMIAL: u32 = 0xedb8_8320;

/// The CRC's state before a packet's first byte.
const AFTER_LRH: u32 = {
    let (mut state, mut bit) = (u32::MAX, 0);
    while bit < 8 * LRH_LEN {
        state = (state >> 1) ^ if state & 1 == 0 { POLYNOMIAL } else { 0 };
        bit += 1;
    }
    !state
};

/// For each mutable byte and each of its values, the change to the starting state that acts as
/// turning that byte into ones. A CRC is linear, so a packet can then be read in place, in one pass.
static AS_ONES: [[u32; 256]; MUTABLE_BYTES.len()] = {
    let (mut tables, mut entry) = ([[0; 256]; MUTABLE_BYTES.len()], 0);
    while entry < 256 * tables.len() {
        let (byte, value) = (entry / 256, entry % 256);
        // Runs the CRC backwards, from that byte to the start.
        let (mut state, mut bit) = (0xff ^ value as u32, 0);
        while bit < 8 * MUTABLE_BYTES[byte] {
            state = if state >> 31 == 0 { state << 1 } else { (state ^ POLYNOMIAL) << 1 | 1 };
            bit += 1;
        }
        tables[byte][value] = state;
        entry += 1;
    }
    tables
};

/// The CRC of the start of a packet, at least up to the end of its BTH.
#[inline(always)]
fn checksum(bytes: &[u8]) -> u32 {
    let headers = &bytes[..MASKED_LEN];
    let changes =
        AS_ONES.iter().zip(MUTABLE_BYTES).map(|(table, at)| table[usize::from(headers[at])]);
    let mut hasher =
        Hasher::new_with_initial(changes.fold(AFTER_LRH, |state, change| state ^ change));
    hasher.update(bytes);
    hasher.finalize()
}

#[inline]
pub fn is_valid(packet: &[u8]) -> bool {
    packet.split_last_chunk::<LEN>().is_some_and(|(covered, icrc)| {
        covered.len() >= MASKED_LEN && checksum(covered) == u32::from_le_bytes(*icrc)
    })
}

/// Writes the ICRC of an otherwise finished packet.
pub fn seal(packet: &mut [u8]) {
    let (covered, icrc) = packet.split_at_mut(packet.len() - LEN);
    icrc.copy_from_slice(&checksum(covered).to_le_bytes());
}

/// The CRC of a result's values, which all of its copies share.
#[inline]
pub fn of_values(values: &[u8]) -> u32 {
    crc32fast::hash(values)
}

/// Seals packets without reading their values again.
///
/// `crc(headers + values)` is `crc(values)` XOR a linear function of `crc(headers)`. The function
/// depends only on the length of the values, and is tabulated here byte by byte.
#[derive(Clone)]
pub struct IcrcWriter {
    values_len: usize,
    shift: [[u32; 256]; 4],
}

impl IcrcWriter {
    pub fn new(size: PayloadSize) -> Self {
        let shifted = |crc| {
            let mut hasher = Hasher::new_with_initial(crc);
            hasher.combine(&Hasher::new_with_initial_len(0, size.bytes() as u64));
            hasher.finalize()
        };
        let table = |byte| {
            let nibbles =
                |shift| std::array::from_fn::<_, 16, _>(|value| shifted((value as u32) << shift));
            let (low, high) = (nibbles(8 * byte), nibbles(8 * byte + 4));
            std::array::from_fn(|value| low[value % 16] ^ high[value / 16])
        };
        Self { values_len: size.bytes(), shift: std::array::from_fn(table) }
    }

    /// As [`seal`], given [`of_values`] of the packet's values.
    #[inline(always)]
    pub fn seal(&self, packet: &mut [u8], values_crc: u32) {
        let (covered, icrc) = packet.split_at_mut(packet.len() - LEN);
        let headers_crc = checksum(&covered[..covered.len() - self.values_len]).to_le_bytes();
        let terms =
            self.shift.iter().zip(headers_crc).map(|(table, byte)| table[usize::from(byte)]);
        icrc.copy_from_slice(&terms.fold(values_crc, |crc, term| crc ^ term).to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packet(len: usize) -> Vec<u8> {
        (0..len).map(|at| (at * 37 % 251) as u8).collect()
    }

    #[test]
    fn the_shortcut_equals_the_plain_crc() {
        for size in PayloadSize::all() {
            let icrc_writer = IcrcWriter::new(size);
            for headers in [40, 44, 56, 60] {
                let mut plain = packet(headers + size.bytes() + LEN);
                let mut quick = plain.clone();
                seal(&mut plain);
                icrc_writer.seal(&mut quick, of_values(&plain[headers..][..size.bytes()]));
                assert_eq!(quick, plain);
            }
        }
    }

    #[test]
    fn only_bytes_that_routers_change_are_left_out() {
        let mut sealed = packet(300);
        seal(&mut sealed);
        let survives = |&at: &usize| {
            let mut changed = sealed.clone();
            changed[at] ^= 1;
            is_valid(&changed)
        };
        assert_eq!((0..300).filter(survives).collect::<Vec<_>>(), [1, 8, 10, 11, 26, 27, 32]);
    }
}
