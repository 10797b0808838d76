//! zlib's CRC-32, which the native protocol and RoCE both use.
//!
//! It is the largest cost of a packet in either. `crc32fast` is made for long messages, and can do
//! nothing else in the same pass, so CPUs that have the instructions get a [`Kernel`] for packets.

#[cfg(target_arch = "aarch64")]
mod aarch64;
mod folding;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub use aarch64::Instruction;
pub use folding::Folding;
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512};

pub const BLOCK: usize = 128;

/// Takes a CRC block by block, inside a loop that has other work for those blocks.
///
/// Its code must be inlined into a function that has the CPU's features.
pub trait Kernel: Copy {
    type State: Copy + bytemuck::Zeroable;
    /// The fewest bytes that it can begin with.
    const SHORTEST: usize;

    /// Continues from `crc` with all bytes in front of the first block.
    fn begin(self, crc: u32, bytes: &[u8]) -> Self::State;
    fn absorb(self, state: Self::State, block: &[u8; BLOCK]) -> Self::State;
    fn finish(self, state: Self::State) -> u32;
}

/// The polynomial, with its highest power in the lowest bit and without x³².
const POLYNOMIAL: u32 = 0xedb8_8320;

/// Runs the CRC's state, which is a CRC with its bits flipped, over this many zeros.
pub(crate) const fn after_zeros(mut state: u32, mut bits: usize) -> u32 {
    while bits > 0 {
        state = (state >> 1) ^ if state & 1 == 0 { 0 } else { POLYNOMIAL };
        bits -= 1;
    }
    state
}

/// Undoes [`after_zeros`].
const fn before_zeros(mut state: u32, mut bits: usize) -> u32 {
    while bits > 0 {
        state = if state >> 31 == 0 { state << 1 } else { (state ^ POLYNOMIAL) << 1 | 1 };
        bits -= 1;
    }
    state
}

/// Continues from `crc`, which is 0 at the start.
#[inline(always)]
pub fn update(crc: u32, bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(crc) = x86::update::<false>(crc, bytes, &mut []) {
        return crc;
    }
    let mut hasher = crc32fast::Hasher::new_with_initial(crc);
    hasher.update(bytes);
    hasher.finalize()
}

/// As [`update`], and copies `bytes` to `copy`, which is as long.
#[inline(always)]
pub fn update_and_copy(crc: u32, bytes: &[u8], copy: &mut [u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if let Some(crc) = x86::update::<true>(crc, bytes, copy) {
        return crc;
    }
    // The CRC comes first. It is slow enough to hide the wait for bytes that are not cached.
    let crc = update(crc, bytes);
    copy.copy_from_slice(bytes);
    crc
}

/// Has `N` bytes of a message count as a fixed value, and yet be read in place, in one pass.
///
/// A CRC is linear, so a change to its start can act as a change to any byte.
pub(crate) struct Replacement<const N: usize> {
    places: [usize; N],
    /// For each place, the change for each value that it may hold.
    changes: [[u32; 256]; N],
}

impl<const N: usize> Replacement<N> {
    pub const fn new(places: [usize; N], replacement: u8) -> Self {
        let (mut changes, mut entry) = ([[0; 256]; N], 0);
        while entry < 256 * N {
            let (place, value) = (entry / 256, entry % 256);
            changes[place][value] =
                before_zeros((replacement ^ value as u8) as u32, 8 * places[place]);
            entry += 1;
        }
        Self { places, changes }
    }

    /// What to give [`update`] in place of `crc`, for a message that begins with `bytes`.
    #[inline(always)]
    pub fn start(&self, crc: u32, bytes: &[u8]) -> u32 {
        let changes = self.changes.iter().zip(self.places);
        changes.fold(crc, |crc, (changes, at)| crc ^ changes[usize::from(bytes[at])])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise() -> Vec<u8> {
        (0..9400_u32).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect()
    }

    /// Tries every length in front of two blocks.
    pub(super) fn check_kernel<K: Kernel>(kernel: K) {
        let bytes = noise();
        for len in K::SHORTEST..3 * BLOCK {
            let (bytes, crc) = (&bytes[..len + 2 * BLOCK], (len as u32).wrapping_mul(0x85eb_ca6b));
            let mut hasher = crc32fast::Hasher::new_with_initial(crc);
            hasher.update(bytes);
            let blocks = bytes[len..].as_chunks().0.iter();
            let state =
                blocks.fold(kernel.begin(crc, &bytes[..len]), |it, by| kernel.absorb(it, by));
            assert_eq!(kernel.finish(state), hasher.finalize(), "{len} B");
        }
    }

    #[test]
    fn every_length_and_alignment_gives_the_crc_of_crc32fast_and_an_exact_copy() {
        let bytes = noise();
        for len in (0..700).chain(9000..9200) {
            let (start, crc) = (len * 7 % 130, (len as u32).wrapping_mul(0x85eb_ca6b));
            let (bytes, mut room) = (&bytes[start..][..len], vec![0xee; len + 256]);
            let mut hasher = crc32fast::Hasher::new_with_initial(crc);
            hasher.update(bytes);
            let copied = update_and_copy(crc, bytes, &mut room[128..][..len]);
            assert_eq!([update(crc, bytes), copied], [hasher.finalize(); 2], "{len} B");
            assert_eq!(room, [&[0xee; 128], bytes, &[0xee; 128]].concat(), "{len} B");
        }
    }
}
