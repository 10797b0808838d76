//! RoCEv2's invariant CRC. A `packet` here runs from the IPv4 header to the end of the ICRC.

use crc32fast::Hasher;

pub use crate::roce_lengths::ICRC_LEN as LEN;
use crate::{Datagram, PayloadSize, crc, ipv4, roce_lengths::BTH_LEN};

/// Eight bytes of ones stand in for InfiniBand's local route header.
const LRH_LEN: usize = 8;
/// The headers that hold fields which routers may change: IPv4, UDP and the BTH.
const MASKED_LEN: usize = Datagram::HEADERS_LEN + BTH_LEN;
const MUTABLE_BYTES: [usize; 7] = [
    ipv4::TOS,
    ipv4::TTL,
    ipv4::CHECKSUM,
    ipv4::CHECKSUM + 1,
    ipv4::UDP_CHECKSUM,
    ipv4::UDP_CHECKSUM + 1,
    Datagram::HEADERS_LEN + 4,
];

/// The CRC before a packet's first byte. The first four ones clear its state, and the rest set it.
const AFTER_LRH: u32 = !crc::after_zeros(u32::MAX, 8 * (LRH_LEN - 4));

static AS_ONES: crc::Replacement<7> = crc::Replacement::new(MUTABLE_BYTES, 0xff);

/// The CRC of the start of a packet, at least up to the end of its BTH.
#[inline(always)]
fn checksum(bytes: &[u8]) -> u32 {
    crc::update(AS_ONES.start(AFTER_LRH, &bytes[..MASKED_LEN]), bytes)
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
    crc::update(0, values)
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
