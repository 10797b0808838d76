//! The instructions of each CPU that LLVM does not find by itself, most of them for `f16`.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable, cast};

use super::{
    TILE, Tile,
    widened::{Format, canonical_bits},
};

/// Converts one vector.
pub trait Convert {
    type Narrow: Pod;
    type Wide: Pod;

    fn widen(&self, values: Self::Narrow) -> Self::Wide;
    /// Rounds to nearest even.
    fn narrow(&self, values: Self::Wide) -> Self::Narrow;

    /// The bits of the largest magnitude, in which NaN lies above infinity.
    #[inline(always)]
    fn largest_magnitude(&self, values: &[f32; 32]) -> u32 {
        values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits()))
    }
}

pub struct F16<C>(pub C);

impl<C: Convert> Format for F16<C> {
    type Wide = f32;
    type Elements = [f32; TILE / 2];

    #[inline(always)]
    fn widen(&self, tile: Tile) -> Self::Elements {
        let mut elements = Self::Elements::zeroed();
        let vectors = bytemuck::cast_slice::<_, C::Narrow>(&tile);
        for (wide, &narrow) in bytemuck::cast_slice_mut(&mut elements).iter_mut().zip(vectors) {
            *wide = self.0.widen(narrow);
        }
        elements
    }

    #[inline(always)]
    fn narrow(&self, elements: Self::Elements) -> Tile {
        let mut canonical = [0; TILE / 2];
        for (bits, &element) in canonical.iter_mut().zip(&elements) {
            *bits = canonical_bits(element);
        }
        let mut tile = [0; TILE];
        let vectors = bytemuck::cast_slice::<_, C::Wide>(&canonical);
        for (narrow, &wide) in bytemuck::cast_slice_mut(&mut tile).iter_mut().zip(vectors) {
            *narrow = self.0.narrow(wide);
        }
        tile
    }
}

#[cfg_attr(target_arch = "aarch64", allow(dead_code))]
pub struct Portable;

impl Convert for Portable {
    type Narrow = [u8; 2];
    type Wide = f32;

    #[inline(always)]
    fn widen(&self, value: Self::Narrow) -> f32 {
        half::f16::from_le_bytes(value).to_f32_const()
    }

    #[inline(always)]
    fn narrow(&self, value: f32) -> Self::Narrow {
        half::f16::from_f32_const(value).to_le_bytes()
    }
}

#[cfg(all(target_arch = "x86_64", not(no_avx512)))]
pub struct Avx512(());

#[cfg(all(target_arch = "x86_64", not(no_avx512)))]
impl Avx512 {
    /// # Safety
    ///
    /// The CPU must have AVX-512F.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

#[cfg(all(target_arch = "x86_64", not(no_avx512)))]
impl Convert for Avx512 {
    type Narrow = [u8; 32];
    type Wide = [f32; 16];

    #[inline(always)]
    fn widen(&self, values: Self::Narrow) -> Self::Wide {
        // SAFETY: `self` exists only on a CPU with AVX-512F.
        cast(unsafe { _mm512_cvtph_ps(cast(values)) })
    }

    #[inline(always)]
    fn narrow(&self, values: Self::Wide) -> Self::Narrow {
        // SAFETY: `self` exists only on a CPU with AVX-512F.
        cast(unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)) })
    }

    #[inline(always)]
    fn largest_magnitude(&self, values: &[f32; 32]) -> u32 {
        let [a, b]: [__m512i; 2] = cast(*values);
        // SAFETY: `self` exists only on a CPU with AVX-512F.
        unsafe {
            let unsigned = _mm512_max_epu32(_mm512_slli_epi32::<1>(a), _mm512_slli_epi32::<1>(b));
            _mm512_reduce_max_epu32(unsigned) >> 1
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub struct F16c(());

#[cfg(target_arch = "x86_64")]
impl F16c {
    /// # Safety
    ///
    /// The CPU must have F16C and AVX2.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

#[cfg(target_arch = "x86_64")]
impl Convert for F16c {
    type Narrow = [u8; 16];
    type Wide = [f32; 8];

    #[inline(always)]
    fn widen(&self, values: Self::Narrow) -> Self::Wide {
        // SAFETY: `self` exists only on a CPU with F16C.
        cast(unsafe { _mm256_cvtph_ps(cast(values)) })
    }

    #[inline(always)]
    fn narrow(&self, values: Self::Wide) -> Self::Narrow {
        // SAFETY: `self` exists only on a CPU with F16C.
        cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)) })
    }

    #[inline(always)]
    fn largest_magnitude(&self, values: &[f32; 32]) -> u32 {
        let [a, b, c, d]: [__m256i; 4] = cast(*values);
        // SAFETY: `self` exists only on a CPU with AVX2.
        unsafe {
            let [a, b] = [_mm256_slli_epi32::<1>(a), _mm256_slli_epi32::<1>(b)];
            let [c, d] = [_mm256_slli_epi32::<1>(c), _mm256_slli_epi32::<1>(d)];
            let eight = _mm256_max_epu32(_mm256_max_epu32(a, b), _mm256_max_epu32(c, d));
            let four =
                _mm_max_epu32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
            let two = _mm_max_epu32(four, _mm_shuffle_epi32::<0b1110>(four));
            _mm_cvtsi128_si32(_mm_max_epu32(two, _mm_shuffle_epi32::<1>(two))) as u32 >> 1
        }
    }
}

#[cfg(target_arch = "aarch64")]
pub struct Neon;

#[cfg(target_arch = "aarch64")]
impl Convert for Neon {
    type Narrow = [u8; 8];
    type Wide = [f32; 4];

    #[inline(always)]
    fn widen(&self, values: Self::Narrow) -> Self::Wide {
        // SAFETY: every AArch64 that runs Linux has NEON.
        cast(unsafe { vcvt_f32_f16(vreinterpret_f16_u8(cast(values))) })
    }

    #[inline(always)]
    fn narrow(&self, values: Self::Wide) -> Self::Narrow {
        // SAFETY: every AArch64 that runs Linux has NEON.
        cast(unsafe { vreinterpret_u8_f16(vcvt_f16_f32(cast(values))) })
    }

    #[inline(always)]
    fn largest_magnitude(&self, values: &[f32; 32]) -> u32 {
        // SAFETY: every AArch64 that runs Linux has NEON.
        unsafe {
            let mut largest = vdupq_n_u32(0);
            for four in cast::<_, [uint32x4_t; 8]>(*values) {
                largest = vmaxq_u32(largest, vshlq_n_u32::<1>(four));
            }
            vmaxvq_u32(largest) >> 1
        }
    }
}
