//! The vector sum: one safe loop, compiled for each instruction set and chosen once.
#![allow(unsafe_code)]

type Add = unsafe fn(&mut [u8], &[u8]);

/// A way to add big-endian 32-bit values that this CPU can run.
#[derive(Clone, Copy, Debug)]
pub struct Adder {
    name: &'static str,
    add: Add,
}

impl Adder {
    /// Those that this CPU can run, slowest first.
    pub fn available() -> Vec<Self> {
        let variants: &[(bool, &str, Add)] = &[
            (true, "portable", add_words),
            #[cfg(target_arch = "x86_64")]
            (is_x86_feature_detected!("avx2"), "avx2", add_avx2),
            #[cfg(target_arch = "x86_64")]
            (is_x86_feature_detected!("avx512bw"), "avx512", add_avx512),
            #[cfg(target_arch = "aarch64")]
            (std::arch::is_aarch64_feature_detected!("neon"), "neon", add_neon),
        ];
        let usable = variants.iter().filter(|(detected, ..)| *detected);
        usable.map(|&(_, name, add)| Self { name, add }).collect()
    }

    pub fn fastest() -> Self {
        Self::available().pop().expect("the portable variant runs anywhere")
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    /// Adds `values` to `sums`, wrapping. Both are one payload long.
    #[inline(always)]
    pub fn add(self, sums: &mut [u8], values: &[u8]) {
        debug_assert!(sums.len() == values.len());
        // SAFETY: only `available` makes an `Adder`, and only if the CPU has its instructions.
        unsafe { (self.add)(sums, values) }
    }
}

/// Keep this one flat loop: given blocks of a fixed size, LLVM uses AVX-512's slow gathers.
#[inline(always)]
fn add_words(sums: &mut [u8], values: &[u8]) {
    for (sum, value) in sums.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
        *sum = u32::from_be_bytes(*sum).wrapping_add(u32::from_be_bytes(*value)).to_be_bytes();
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn add_avx2(sums: &mut [u8], values: &[u8]) {
    add_words(sums, values);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw")]
fn add_avx512(sums: &mut [u8], values: &[u8]) {
    add_words(sums, values);
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "neon")]
fn add_neon(sums: &mut [u8], values: &[u8]) {
    add_words(sums, values);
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
    fn each_variant_equals_the_reference_at_each_size_and_alignment() {
        let mut random = fastrand::Rng::with_seed(1);
        for adder in Adder::available() {
            for (size, offset) in PayloadSize::all().flat_map(|s| (0..64).map(move |o| (s, o))) {
                let mut bytes = |len| (0..len).map(|_| random.u8(..)).collect::<Vec<_>>();
                let (mut sums, values) = (bytes(size.bytes()), bytes(offset + size.bytes()));
                let mut expected = sums.clone();
                reference(&mut expected, &values[offset..]);
                adder.add(&mut sums, &values[offset..]);
                assert_eq!(sums, expected, "{} at {size}", adder.name());
            }
        }
    }
}
