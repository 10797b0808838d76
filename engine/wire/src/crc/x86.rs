//! Carry-less multiplication on the x86 CPUs that have it for wide vectors.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{
    BLOCK, Kernel,
    folding::{Folding, Multiplier},
};

macro_rules! multiplier {
    ($name:ident($vector:ty), $feature:tt, $multiply:ident, $and:ident, $xor:ident) => {
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $name {
            /// # Safety
            ///
            #[doc = concat!("The CPU must have `", $feature, "` and `vpclmulqdq`.")]
            pub unsafe fn new() -> Self {
                Self(())
            }

            #[inline(always)]
            fn detect() -> Option<Self> {
                (is_x86_feature_detected!($feature) && is_x86_feature_detected!("vpclmulqdq"))
                    .then_some(Self(()))
            }

            /// Takes a message of 32 bytes or more.
            #[target_feature(enable = $feature, enable = "vpclmulqdq")]
            fn update<const COPIES: bool>(self, crc: u32, bytes: &[u8], copy: &mut [u8]) -> u32 {
                if bytes.len() < BLOCK {
                    let short = Folding::<_, 1>(Avx2(()));
                    return short.finish(short.read::<COPIES>(crc, bytes, copy));
                }
                let long = Folding::<_, { BLOCK / size_of::<$vector>() }>(self);
                long.finish(long.read::<COPIES>(crc, bytes, copy))
            }
        }

        impl Multiplier for $name {
            type Vector = $vector;

            #[inline(always)]
            fn fold(self, words: $vector, factors: $vector, addend: $vector) -> $vector {
                // SAFETY: `self` exists only on a CPU with these instructions.
                unsafe {
                    let low = $xor($multiply::<0x00>(words, factors), addend);
                    $xor(low, $multiply::<0x11>(words, factors))
                }
            }

            #[inline(always)]
            fn repeat(self, factors: [u64; 2]) -> $vector {
                cast([factors; size_of::<$vector>() / 16])
            }

            #[inline(always)]
            fn select(self, bytes: $vector, mask: $vector, first: u32) -> $vector {
                let mut words = [0; size_of::<$vector>() / 4];
                words[0] = first;
                // SAFETY: as above.
                unsafe { $xor($and(bytes, mask), cast(words)) }
            }

            #[inline(always)]
            fn product(self, a: u64, b: u64) -> u128 {
                // SAFETY: as above.
                cast(unsafe { _mm_clmulepi64_si128::<0x00>(cast([a, 0]), cast([b, 0])) })
            }
        }
    };
}

multiplier!(Avx2(__m256i), "avx2", _mm256_clmulepi64_epi128, _mm256_and_si256, _mm256_xor_si256);
multiplier!(
    Avx512(__m512i),
    "avx512bw",
    _mm512_clmulepi64_epi128,
    _mm512_and_si512,
    _mm512_xor_si512
);

/// Returns `None`, and does nothing, if the CPU or the length does not suit it.
#[inline(always)]
pub fn update<const COPIES: bool>(crc: u32, bytes: &[u8], copy: &mut [u8]) -> Option<u32> {
    if bytes.len() < size_of::<__m256i>() {
        return None;
    }
    // SAFETY: the CPU has the features that have been detected.
    unsafe {
        match Avx512::detect().filter(|_| !cfg!(no_avx512)) {
            Some(cpu) => Some(cpu.update::<COPIES>(crc, bytes, copy)),
            None => Avx2::detect().map(|cpu| cpu.update::<COPIES>(crc, bytes, copy)),
        }
    }
}
