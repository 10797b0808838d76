//! MXFP8: 8-bit floats with a power of two for each group, as `docs/concepts/floats.md` describes.
//!
//! ```text
//! body  = a scale for each group, and then a code for each value
//! value = the code as E4M3, times 2^(scale − 127)
//! ```
//!
//! Multiplying by a power of two is exact, and nothing here depends on a subnormal `f32`. So every
//! instruction set gives the same bits.

#[cfg(test)]
mod exact;
#[cfg(test)]
mod tests;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use swml_wire::native::MXFP8_GROUP as GROUP;

use super::{f16::Convert, on_this_cpu};

type Values = [f32; GROUP];
type Codes = [u8; GROUP];

const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
/// The bits of an `f32` below a code's three, the one that makes a tie, and one more.
const STICKY: u32 = (1 << (FRACTION_BITS - 5)) - 1;
const BIAS: u32 = 127;
/// A code's bits are those of an `f16` that is this many powers of two smaller, which CPUs can convert.
const F16_STEPS: u32 = 8;
/// A group with this scale has steps of 2^−125, so a subnormal `f32` rounds to zero.
const LEAST_SCALE: u32 = 11;
const LEAST: u32 = greatest_at(LEAST_SCALE);
/// Every value of a group with this scale is NaN.
const NAN_SCALE: u8 = 255;
/// A higher scale would need a subnormal factor.
const GREATEST: u32 = greatest_at(2 * BIAS - F16_STEPS - 1);

/// The bits of the `f32` that the greatest code stands for.
const fn greatest_at(scale: u32) -> u32 {
    448_f32.to_bits() + (scale << FRACTION_BITS) - (BIAS << FRACTION_BITS)
}

/// A type in memory. Every value of MXFP8 is exact in each.
trait Held: Copy + Default {
    fn widen(group: &[Self; GROUP]) -> Values;
    fn narrow(values: &Values) -> [Self; GROUP];
}

impl Held for f32 {
    #[inline(always)]
    fn widen(group: &Values) -> Values {
        *group
    }

    #[inline(always)]
    fn narrow(values: &Values) -> Values {
        *values
    }
}

/// The bytes of a `bf16`.
impl Held for [u8; 2] {
    #[inline(always)]
    fn widen(group: &[Self; GROUP]) -> Values {
        let (short, mut wide): ([u16; GROUP], _) = (cast(*group), [0; GROUP]);
        for at in 0..GROUP {
            wide[at] = u32::from(short[at]) << 16;
        }
        cast(wide)
    }

    #[inline(always)]
    fn narrow(values: &Values) -> [Self; GROUP] {
        let mut short = [0; GROUP];
        for at in 0..GROUP {
            short[at] = (values[at].to_bits() >> 16) as u16;
        }
        cast(short)
    }
}

on_this_cpu! {
    /// Rounds to nearest even. `body` has the values' [length on the wire](swml_wire::native::ValueType::wire_len).
    pub fn encode_f32(values: &[f32], body: &mut [u8]) |f16| encode(&f16, values, body)
}

on_this_cpu! {
    pub fn encode_bf16(values: &[[u8; 2]], body: &mut [u8]) |f16| encode(&f16, values, body)
}

on_this_cpu! {
    pub fn decode_f32(body: &[u8], values: &mut [f32]) |f16| decode(&f16, body, values)
}

on_this_cpu! {
    pub fn decode_bf16(body: &[u8], values: &mut [[u8; 2]]) |f16| decode(&f16, body, values)
}

#[inline(always)]
fn encode<T: Held>(f16: &impl Convert, values: &[T], body: &mut [u8]) {
    let (scales, codes) = body.split_at_mut(values.len().div_ceil(GROUP));
    let ((whole, rest), codes) = (values.as_chunks(), codes.as_chunks_mut().0);
    for ((scale, codes), group) in scales.iter_mut().zip(&mut *codes).zip(whole) {
        (*scale, *codes) = encode_group(f16, &T::widen(group));
    }
    if !rest.is_empty() {
        let mut last = [T::default(); GROUP];
        last[..rest.len()].copy_from_slice(rest);
        (scales[whole.len()], codes[whole.len()]) = encode_group(f16, &T::widen(&last));
    }
}

#[inline(always)]
fn decode<T: Held>(f16: &impl Convert, body: &[u8], values: &mut [T]) {
    let (scales, codes) = body.split_at(values.len().div_ceil(GROUP));
    let ((whole, rest), codes) = (values.as_chunks_mut(), codes.as_chunks().0);
    for ((&scale, codes), group) in scales.iter().zip(codes).zip(&mut *whole) {
        *group = T::narrow(&decode_group(f16, scale, codes));
    }
    if !rest.is_empty() {
        let last = T::narrow(&decode_group(f16, scales[whole.len()], &codes[whole.len()]));
        rest.copy_from_slice(&last[..rest.len()]);
    }
}

/// Adds in `f32` in the order of `inputs`, and rounds once.
#[inline(always)]
pub(super) fn sum(f16: &impl Convert, inputs: &[&[u8]], divisor: Option<f32>, result: &mut [u8]) {
    let groups = result.len() / (GROUP + 1);
    let (scales, codes) = result.split_at_mut(groups);
    for (at, (scale, codes)) in scales.iter_mut().zip(codes.as_chunks_mut().0).enumerate() {
        // Adding to -0 changes no value, whereas adding to +0 would lose the sign of -0.
        let mut sums = [-0.0; GROUP];
        for input in inputs {
            let codes = bytemuck::from_bytes(&input[groups + at * GROUP..][..GROUP]);
            for (sum, &value) in sums.iter_mut().zip(&decode_group(f16, input[at], codes)) {
                *sum += value;
            }
        }
        if let Some(divisor) = divisor {
            for sum in &mut sums {
                *sum /= divisor;
            }
        }
        (*scale, *codes) = encode_group(f16, &sums);
    }
}

/// The scale is the least at which no value exceeds the greatest code.
#[inline(always)]
fn encode_group<C: Convert>(f16: &C, values: &Values) -> (u8, Codes) {
    let largest = f16.largest_magnitude(values);
    if largest > GREATEST {
        std::hint::cold_path();
        return (NAN_SCALE, [0; GROUP]);
    }
    let above_least = largest.max(LEAST) - LEAST;
    let scale = LEAST_SCALE + ((above_least + (1 << FRACTION_BITS) - 1) >> FRACTION_BITS);
    let factor = f32::from_bits((2 * BIAS - F16_STEPS - scale) << FRACTION_BITS);

    // With one bit left for all that lie below a tie, the way through `f16` is no second rounding.
    let mut scaled = [0.0; GROUP];
    for (scaled, value) in scaled.iter_mut().zip(values) {
        let bits = value.to_bits();
        *scaled = f32::from_bits((bits | ((bits & STICKY) + STICKY)) & !STICKY) * factor;
    }
    let mut halves = [0_u8; 2 * GROUP];
    for (narrow, &wide) in cast_slice_mut(&mut halves).iter_mut().zip(cast_slice(&scaled)) {
        *narrow = f16.narrow(wide);
    }
    let mut codes = [0; GROUP];
    for (code, &half) in codes.iter_mut().zip(&cast::<_, [u16; GROUP]>(halves)) {
        // The highest bit of the exponent is 0, so the sign can take its place.
        let rounded = half + 0x3f + (half >> 7 & 1);
        *code = ((rounded | (half >> 1 & 0x4000)) >> 7) as u8;
    }
    (scale as u8, codes)
}

#[inline(always)]
fn decode_group<C: Convert>(f16: &C, scale: u8, codes: &Codes) -> Values {
    let mut halves = [0; GROUP];
    for (half, &code) in halves.iter_mut().zip(codes) {
        *half = (i16::from(code as i8) << 7) & !0x4000;
    }
    let (halves, mut values): ([u8; 2 * GROUP], Values) = (cast(halves), [0.0; GROUP]);
    for (wide, &narrow) in cast_slice_mut(&mut values).iter_mut().zip(cast_slice(&halves)) {
        *wide = f16.widen(narrow);
    }
    let factor = FACTORS[usize::from(scale)];
    for value in &mut values {
        *value *= factor;
    }
    values
}

/// What each scale multiplies a code's `f16` by.
static FACTORS: [f32; 256] = {
    let (mut factors, mut scale) = ([f32::NAN; 256], 0);
    while scale + F16_STEPS <= 2 * BIAS {
        factors[scale as usize] = f32::from_bits((scale + F16_STEPS) << FRACTION_BITS);
        scale += 1;
    }
    factors
};
