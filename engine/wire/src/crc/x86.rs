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

            /// Takes a message that is at least a vector long.
            #[target_feature(enable = $feature, enable = "vpclmulqdq")]
            fn update<const COPIES: bool>(self, crc: u32, bytes: &[u8], copy: &mut [u8]) -> u32 {
                read::<_, COPIES>(Folding(self), crc, bytes, copy)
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
            fn barrett(self, parts: $vector, a_and_b: [u64; 2]) -> u32 {
                let parts: [__m128i; size_of::<$vector>() / 16] = cast(parts);
                // SAFETY: as above.
                unsafe {
                    let mut sum = _mm_setzero_si128();
                    for part in parts {
                        sum = _mm_xor_si128(sum, part);
                    }
                    let quotient = _mm_clmulepi64_si128::<0x00>(sum, cast(a_and_b));
                    let multiple = _mm_clmulepi64_si128::<0x10>(quotient, cast(a_and_b));
                    cast::<_, [u32; 4]>(_mm_xor_si128(sum, multiple))[2]
                }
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
    // SAFETY: the CPU has the features that have been detected.
    unsafe {
        match Avx512::detect().filter(|_| bytes.len() >= size_of::<__m512i>() && !cfg!(no_avx512)) {
            Some(cpu) => Some(cpu.update::<COPIES>(crc, bytes, copy)),
            None if bytes.len() < size_of::<__m256i>() => None,
            None => Avx2::detect().map(|cpu| cpu.update::<COPIES>(crc, bytes, copy)),
        }
    }
}

#[inline(always)]
fn read<K: Kernel, const COPIES: bool>(kernel: K, crc: u32, bytes: &[u8], copy: &mut [u8]) -> u32 {
    let (front, blocks) = bytes.split_at((bytes.len() - K::SHORTEST) % BLOCK + K::SHORTEST);
    let (mut state, blocks) = (kernel.begin(crc, front), blocks.as_chunks().0);
    if COPIES {
        let (start, rooms) = copy[..bytes.len()].split_at_mut(front.len());
        start.copy_from_slice(front);
        for (block, room) in blocks.iter().zip(rooms.as_chunks_mut().0) {
            (state, *room) = (kernel.absorb(state, block), *block);
        }
    } else {
        for block in blocks {
            state = kernel.absorb(state, block);
        }
    }
    kernel.finish(state)
}
