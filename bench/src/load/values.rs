//! The values that the ranks send. Each sends a multiple of one sequence, so the sum is a multiple
//! too.

use std::ops::Range;

use super::{Format, Job, Packet};

/// One packet in this many is written and checked whole. The rest have only their ends written and
/// checked, or the generator would be slower than the switch.
const WHOLE_EVERY: u32 = 16;
const END_LEN: usize = 8;
/// A packet of floats starts at one of this many places in their sequence.
const STARTS: usize = 1021;

pub enum Values {
    Integers,
    /// The sequence for each factor. A native packet has a CRC, so it is always written whole.
    Floats(Vec<Vec<u8>>),
}

impl Values {
    pub fn new(job: &Job) -> Self {
        let Format::Native { payload, .. } = job.format else { return Self::Integers };
        let multiple = |factor: u32| {
            let indices = 0..(STARTS + payload / 4) as u32;
            indices.flat_map(|index| ((index * factor) as f32).to_le_bytes()).collect()
        };
        Self::Floats((0..=job.sum_factor()).map(multiple).collect())
    }

    #[inline]
    pub fn write(&self, packet: Packet, factor: u32, values: &mut [u8]) {
        if let Self::Floats(multiples) = self {
            return values.copy_from_slice(&floats(multiples, packet, factor)[..values.len()]);
        }
        for part in checked_parts(packet, values.len()) {
            for (index, word) in values[part.clone()].as_chunks_mut().0.iter_mut().enumerate() {
                *word = integer(packet, factor, part.start + 4 * index);
            }
        }
    }

    #[inline]
    pub fn are_in(&self, packet: Packet, factor: u32, values: &[u8]) -> bool {
        checked_parts(packet, values.len()).into_iter().all(|part| {
            if let Self::Floats(multiples) = self {
                return values[part.clone()] == floats(multiples, packet, factor)[part];
            }
            let words = values[part.clone()].as_chunks().0.iter().enumerate();
            words.fold(true, |ok, (index, word)| {
                ok & (*word == integer(packet, factor, part.start + 4 * index))
            })
        })
    }
}

impl Packet {
    pub fn is_checked_whole(self) -> bool {
        self.round.wrapping_add(self.slot.into()) % WHOLE_EVERY == 0
    }

    /// Only 16 bits of the round count, since a RoCE reply has no more.
    fn seed(self) -> u32 {
        self.round << 16 | u32::from(self.slot)
    }
}

fn integer(packet: Packet, factor: u32, byte: usize) -> [u8; 4] {
    let seed = packet.seed().wrapping_add(byte as u32);
    seed.wrapping_mul(0x9e37_79b9).wrapping_mul(factor).to_be_bytes()
}

fn floats(multiples: &[Vec<u8>], packet: Packet, factor: u32) -> &[u8] {
    &multiples[factor as usize][4 * (packet.seed() as usize % STARTS)..]
}

/// The parts of a packet's `len` bytes that are checked.
fn checked_parts(packet: Packet, len: usize) -> [Range<usize>; 2] {
    [0..if packet.is_checked_whole() { len - END_LEN } else { END_LEN }, len - END_LEN..len]
}
