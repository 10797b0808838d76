//! The vector sum: one safe loop, compiled for each instruction set.

// `multiversion` calls each variant only on a CPU that has its features.
#![allow(unsafe_code)]

use multiversion::{multiversion, target::match_target};

/// Adds the big-endian 32-bit `values` to `sums`, wrapping. Both are one payload long.
///
/// Keep this one flat loop: given blocks of a fixed size, LLVM uses AVX-512's slow gathers.
#[cfg_attr(not(no_avx512), multiversion(targets("x86_64+avx512bw", "x86_64+avx2", "aarch64+neon")))]
#[cfg_attr(no_avx512, multiversion(targets("x86_64+avx2")))]
pub fn add(sums: &mut [u8], values: &[u8]) {
    add_inline(sums, values);
}

/// As [`add`], with the instruction set of its caller.
#[inline(always)]
pub(crate) fn add_inline(sums: &mut [u8], values: &[u8]) {
    debug_assert!(sums.len() == values.len());
    for (sum, value) in sums.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
        *sum = u32::from_be_bytes(*sum).wrapping_add(u32::from_be_bytes(*value)).to_be_bytes();
    }
}

/// `multiversion` cannot take a lifetime in a signature.
type Name = &'static str;

/// Names the variant of [`add`] that this CPU gets.
#[cfg_attr(not(no_avx512), multiversion(targets("x86_64+avx512bw", "x86_64+avx2", "aarch64+neon")))]
#[cfg_attr(no_avx512, multiversion(targets("x86_64+avx2")))]
pub fn instruction_set() -> Name {
    match_target! {
        "x86_64+avx512bw" => "avx512",
        "x86_64+avx2" => "avx2",
        "aarch64+neon" => "neon",
        _ => "portable",
    }
}

#[cfg(test)]
mod tests {
    use swml_wire::PayloadSize;

    use super::*;

    /// Schoolbook addition, byte by byte, with the carry dropped at each value's top.
    fn reference(sums: &mut [u8], values: &[u8]) {
        let mut carry = 0;
        for at in (0..sums.len()).rev() {
            let total = u16::from(sums[at]) + u16::from(values[at]) + carry;
            sums[at] = total as u8;
            carry = if at % 4 == 0 { 0 } else { total >> 8 };
        }
    }

    #[test]
    fn the_sum_equals_the_reference_at_each_size_and_alignment() {
        let mut random = fastrand::Rng::with_seed(1);
        for (size, offset) in PayloadSize::all().flat_map(|s| (0..64).map(move |o| (s, o))) {
            let mut bytes = |len| (0..len).map(|_| random.u8(..)).collect::<Vec<_>>();
            let (mut sums, values) = (bytes(size.bytes()), bytes(offset + size.bytes()));
            let mut expected = sums.clone();
            reference(&mut expected, &values[offset..]);
            add(&mut sums, &values[offset..]);
            assert_eq!(sums, expected, "{} at {size}", instruction_set());
        }
    }
}
