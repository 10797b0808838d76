//! Between `f16` and `f32`, with each CPU's own instructions. LLVM does not find them by itself.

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

#[cfg(target_arch = "x86_64")]
pub struct Avx512(());

#[cfg(target_arch = "x86_64")]
impl Avx512 {
    /// # Safety
    ///
    /// The CPU must have AVX-512F.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

#[cfg(target_arch = "x86_64")]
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
}

#[cfg(target_arch = "x86_64")]
pub struct F16c(());

#[cfg(target_arch = "x86_64")]
impl F16c {
    /// # Safety
    ///
    /// The CPU must have F16C.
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
}
