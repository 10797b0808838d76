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
/// An `f32` has this many more bits of fraction than a code.
const DROPPED_BITS: u32 = FRACTION_BITS - 3;
const BIAS: u32 = 127;
const GREATEST_CODE: f32 = 448.0;
const LEAST_NORMAL_CODE: f32 = 1.0 / 64.0;
/// A group with this scale has steps of 2^−125, so a subnormal `f32` rounds to zero.
const LEAST_SCALE: u32 = 11;
/// Every value of a group with this scale is NaN.
const NAN_SCALE: u8 = 255;
/// The bits of 448 · 2^119. With a higher scale, a code could stand for more than an `f32` holds.
const GREATEST: u32 = 0x7f60_0000;

/// A type in memory. Every value of MXFP8 is exact in each.
trait Held: Copy + Default {
    fn to_f32(self) -> f32;
    fn from_f32(value: f32) -> Self;
}

impl Held for f32 {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        self
    }

    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        value
    }
}

/// The bytes of a `bf16`.
impl Held for [u8; 2] {
    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(u16::from_le_bytes(self)) << 16)
    }

    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        ((value.to_bits() >> 16) as u16).to_le_bytes()
    }
}

on_this_cpu! {
    /// Rounds to nearest even. `body` has the values' [length on the wire](swml_wire::native::ValueType::wire_len).
    pub fn encode_f32(values: &[f32], body: &mut [u8]) |_f16| encode(values, body)
}

on_this_cpu! {
    pub fn encode_bf16(values: &[[u8; 2]], body: &mut [u8]) |_f16| encode(values, body)
}

on_this_cpu! {
    pub fn decode_f32(body: &[u8], values: &mut [f32]) |f16| decode(&f16, body, values)
}

on_this_cpu! {
    pub fn decode_bf16(body: &[u8], values: &mut [[u8; 2]]) |f16| decode(&f16, body, values)
}

#[inline(always)]
fn encode<T: Held>(values: &[T], body: &mut [u8]) {
    let (scales, codes) = body.split_at_mut(values.len().div_ceil(GROUP));
    let (whole, rest) = values.as_chunks::<GROUP>();
    let mut last = [T::default(); GROUP];
    last[..rest.len()].copy_from_slice(rest);
    for (at, (scale, codes)) in scales.iter_mut().zip(codes.as_chunks_mut().0).enumerate() {
        let mut values = [0.0; GROUP];
        for (value, held) in values.iter_mut().zip(whole.get(at).unwrap_or(&last)) {
            *value = held.to_f32();
        }
        (*scale, *codes) = encode_group(&values);
    }
}

#[inline(always)]
fn decode<T: Held>(f16: &impl Convert, body: &[u8], values: &mut [T]) {
    let (scales, codes) = body.split_at(values.len().div_ceil(GROUP));
    let (whole, rest) = values.as_chunks_mut::<GROUP>();
    let mut last = [T::default(); GROUP];
    for (at, (&scale, codes)) in scales.iter().zip(codes.as_chunks().0).enumerate() {
        let values = decode_group(f16, scale, codes);
        for (held, &value) in whole.get_mut(at).unwrap_or(&mut last).iter_mut().zip(&values) {
            *held = T::from_f32(value);
        }
    }
    rest.copy_from_slice(&last[..rest.len()]);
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
        (*scale, *codes) = encode_group(&sums);
    }
}

/// The scale is the least at which no value exceeds the greatest code.
#[inline(always)]
fn encode_group(values: &Values) -> (u8, Codes) {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    if largest > GREATEST {
        return (NAN_SCALE, [0; GROUP]);
    }
    let steps_up = (largest + (BIAS << FRACTION_BITS)).saturating_sub(GREATEST_CODE.to_bits());
    let scale = steps_up.div_ceil(1 << FRACTION_BITS).max(LEAST_SCALE);
    let factor = f32::from_bits((2 * BIAS - scale) << FRACTION_BITS);

    let mut codes = [0; GROUP];
    for (code, value) in codes.iter_mut().zip(values) {
        let magnitude = value.abs() * factor;
        let binade =
            (magnitude.to_bits() & f32::INFINITY.to_bits()).max(LEAST_NORMAL_CODE.to_bits());
        // The last bit of this sum is worth one step of the code, so the addition rounds for us.
        let steps =
            (magnitude + f32::from_bits(binade + (DROPPED_BITS << FRACTION_BITS))).to_bits();
        let below = (binade - LEAST_NORMAL_CODE.to_bits()) >> DROPPED_BITS;
        *code = ((below + steps) | (value.to_bits() >> 24 & 0x80)) as u8;
    }
    (scale as u8, codes)
}

/// A code's bits are those of an `f16` that is 2^8 times smaller, which CPUs can convert.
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

/// What each scale multiplies those `f16` by.
static FACTORS: [f32; 256] = {
    let (mut factors, mut scale) = ([f32::NAN; 256], 0);
    while scale + 8 <= 2 * BIAS {
        factors[scale as usize] = f32::from_bits((scale + 8) << FRACTION_BITS);
        scale += 1;
    }
    factors
};
