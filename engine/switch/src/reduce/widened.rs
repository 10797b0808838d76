//! Sums and averages that accumulate in a wider float: `f32` in `f64`, and 16 bits in `f32`.

use std::ops::{Add, Div, Mul};

use bytemuck::{Zeroable, cast};

use super::{HEADROOM, Reduction, TILE, Tile};

pub trait Format {
    type Wide: Wide;
    /// A tile's values, in any order that `narrow` undoes.
    type Elements: Zeroable + AsRef<[Self::Wide]> + AsMut<[Self::Wide]>;
    /// Whether a sum of finite values can overflow the wide type.
    const CAN_OVERFLOW: bool = false;

    fn widen(&self, tile: Tile) -> Self::Elements;
    /// Rounds to nearest even, and makes NaNs canonical.
    fn narrow(&self, elements: Self::Elements) -> Tile;
}

pub trait Wide:
    Copy + From<f32> + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn is_finite(self) -> bool;
}

impl Wide for f32 {
    #[inline(always)]
    fn is_finite(self) -> bool {
        self.is_finite()
    }
}

impl Wide for f64 {
    #[inline(always)]
    fn is_finite(self) -> bool {
        self.is_finite()
    }
}

pub struct WidenedSum<F> {
    format: F,
    divisor: Option<f32>,
}

impl<F: Format> WidenedSum<F> {
    pub fn new(format: F, divisor: Option<f32>) -> Self {
        Self { format, divisor }
    }

    /// The wide result for the values times `scale`.
    #[inline(always)]
    fn scaled(&self, scale: f32, tiles: impl Iterator<Item = Tile>) -> F::Elements {
        let mut sums = F::Elements::zeroed();
        // Adding to -0 changes no value, whereas adding to +0 would lose the sign of -0.
        sums.as_mut().fill((-0.0).into());
        for tile in tiles {
            let values = self.format.widen(tile);
            for (sum, &value) in sums.as_mut().iter_mut().zip(values.as_ref()) {
                *sum = *sum + value * scale.into();
            }
        }
        // The quotient never rounds onto a tie of the narrow type, so this is no double rounding.
        if let Some(divisor) = self.divisor {
            for sum in sums.as_mut() {
                *sum = *sum / divisor.into();
            }
        }
        sums
    }
}

impl<F: Format> Reduction for WidenedSum<F> {
    #[inline(always)]
    fn reduce(&self, tiles: impl Iterator<Item = Tile>, again: impl Iterator<Item = Tile>) -> Tile {
        let mut sums = self.scaled(1.0, tiles);
        if F::CAN_OVERFLOW && !all_finite(sums.as_ref()) {
            std::hint::cold_path();
            let small = self.scaled(HEADROOM.recip(), again);
            for (sum, &small) in sums.as_mut().iter_mut().zip(small.as_ref()) {
                *sum = if sum.is_finite() { *sum } else { small * HEADROOM.into() };
            }
        }
        self.format.narrow(sums)
    }
}

/// Unlike `all`, this has no early exit, and so vectorises.
#[inline(always)]
pub fn all_finite(values: &[impl Wide]) -> bool {
    let mut all = true;
    for value in values {
        all &= value.is_finite();
    }
    all
}

/// A float's NaN may change its bits as it passes through code, so this works on integers.
#[inline(always)]
pub fn canonical_bits(value: f32) -> u32 {
    if value.is_nan() { 0x7fc0_0000 } else { value.to_bits() }
}

pub struct F32;

impl Format for F32 {
    type Wide = f64;
    type Elements = [f64; TILE / 4];

    #[inline(always)]
    fn widen(&self, tile: Tile) -> Self::Elements {
        let mut elements = Self::Elements::zeroed();
        for (element, &value) in elements.iter_mut().zip(&cast::<_, [f32; TILE / 4]>(tile)) {
            *element = value.into();
        }
        elements
    }

    #[inline(always)]
    fn narrow(&self, elements: Self::Elements) -> Tile {
        let mut values = [0; TILE / 4];
        for (value, &element) in values.iter_mut().zip(&elements) {
            *value = canonical_bits(element as f32);
        }
        cast(values)
    }
}

/// The even values come first and the odd ones after them, which spares all shuffles.
pub struct Bf16;

const PAIRS: usize = TILE / 4;
const UPPER_HALF: u32 = 0xffff_0000;

impl Format for Bf16 {
    type Wide = f32;
    type Elements = [f32; 2 * PAIRS];
    const CAN_OVERFLOW: bool = true;

    #[inline(always)]
    fn widen(&self, tile: Tile) -> Self::Elements {
        let mut elements = Self::Elements::zeroed();
        for (at, &pair) in cast::<_, [u32; PAIRS]>(tile).iter().enumerate() {
            elements[at] = f32::from_bits(pair << 16);
            elements[PAIRS + at] = f32::from_bits(pair & UPPER_HALF);
        }
        elements
    }

    #[inline(always)]
    fn narrow(&self, elements: Self::Elements) -> Tile {
        let round = |element: f32| {
            let bits = canonical_bits(element);
            bits.wrapping_add(0x7fff + (bits >> 16 & 1))
        };
        let mut pairs = [0; PAIRS];
        for (at, pair) in pairs.iter_mut().enumerate() {
            *pair = round(elements[at]) >> 16 | round(elements[PAIRS + at]) & UPPER_HALF;
        }
        cast(pairs)
    }
}
