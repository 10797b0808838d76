//! Between the user's values and the big-endian integers on the wire.

// `multiversion` calls each variant only on a CPU that has its features.
#![allow(unsafe_code)]

use multiversion::multiversion;

use crate::prefetch::prefetch;

pub type Word = [u8; 4];

/// The least exponent, which a block of zeros and denormals has.
const MIN_EXPONENT: i32 = -126;
/// Adding this to an `f64` below 2^51 leaves the nearest integer in its low bits. Unlike a cast,
/// it vectorises.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// Values that are converted between two prefetches.
const STRIDE: usize = 64;

/// The marks for +∞ and -∞. NaN gets both. In a sum of marks, each half of the word counts ranks.
const UPWARD: u32 = 1;
const DOWNWARD: u32 = 1 << 16;

/// How far an `f32` result in the Tofino's format can be from `sum`, the exact sum over `workers`
/// ranks. It holds in the native protocol too, unless a host sends a part for several ranks.
///
/// `largest` is the greatest finite magnitude on any rank in the same packet, or RoCE message.
/// The greatest magnitude in the whole call may be given instead, for a looser bound.
pub fn float_error_bound(workers: usize, largest: f32, sum: f64) -> f64 {
    let fixed_point = workers as f64 * f64::from(largest.max(f32::MIN_POSITIVE)) / limit(workers);
    let rounding = (sum.abs() + fixed_point).max(f32::MIN_POSITIVE.into()) / f64::from(1 << 24);
    fixed_point + rounding
}

/// The greatest integer that every rank can send without overflow. As it is whole, no rounding
/// takes a value past it.
fn limit(workers: usize) -> f64 {
    (i32::MAX as usize / workers) as f64
}

/// The factor that turns magnitudes below `2^exponent` into integers that can be summed.
pub fn scale(workers: usize, exponent: i32) -> f64 {
    limit(workers) * f64::from_bits(((1023 - exponent) as u64) << 52)
}

/// The least `e` with every magnitude below `2^e`. It is 129 if one is not finite.
#[multiversion(targets("x86_64+avx2"))]
pub fn exponent(values: &[f32]) -> i32 {
    let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    (largest >> 23) as i32 + MIN_EXPONENT
}

/// Returns the [`exponent`] of the finite values alone.
pub fn finite_exponent(values: &[f32]) -> i32 {
    let finite = values.iter().filter(|value| value.is_finite());
    exponent(&[finite.fold(0.0, |largest, value| value.abs().max(largest))])
}

#[multiversion(targets("x86_64+avx2"))]
pub fn write_integers(values: &[i32], words: &mut [Word]) {
    for (words, values) in words.chunks_mut(STRIDE).zip(values.chunks(STRIDE)) {
        prefetch_next_page(values);
        for (word, value) in words.iter_mut().zip(values) {
            *word = value.to_be_bytes();
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
pub fn read_integers(words: &[Word], values: &mut [i32]) {
    for (values, words) in values.chunks_mut(STRIDE).zip(words.chunks(STRIDE)) {
        prefetch_next_page(values);
        for (value, word) in values.iter_mut().zip(words) {
            *value = i32::from_be_bytes(*word);
        }
    }
}

/// Blocks mostly come in order, but the CPU's own prefetcher stops at the end of each page.
#[inline(always)]
fn prefetch_next_page(values: &[i32]) {
    for line in (0..STRIDE).step_by(16) {
        prefetch(values.as_ptr().wrapping_add(1024 + line));
    }
}

/// What is written for a value that is not finite means nothing: [`read_floats`] skips its sum.
#[multiversion(targets("x86_64+avx2"))]
pub fn write_floats(values: &[f32], scale: f64, words: &mut [Word]) {
    for (word, &value) in words.iter_mut().zip(values) {
        *word = ((f64::from(value) * scale + ROUNDER).to_bits() as u32).to_be_bytes();
    }
}

/// Leaves alone the values that are not finite, which [`read_marks`] has already settled.
#[multiversion(targets("x86_64+avx2"))]
pub fn read_floats(words: &[Word], scale: f64, values: &mut [f32]) {
    let step = scale.recip();
    for (value, word) in values.iter_mut().zip(words) {
        let sum = (f64::from(i32::from_be_bytes(*word)) * step) as f32;
        *value = if value.is_finite() { sum } else { *value };
    }
}

/// Says which values are infinite or NaN.
pub fn write_marks(values: &[f32], words: &mut [Word]) {
    for (word, &value) in words.iter_mut().zip(values) {
        let mark = match value {
            f32::INFINITY => UPWARD,
            f32::NEG_INFINITY => DOWNWARD,
            _ if value.is_nan() => UPWARD | DOWNWARD,
            _ => 0,
        };
        *word = mark.to_be_bytes();
    }
}

/// Gives each value that some rank marked the sum that IEEE 754 would.
pub fn read_marks(words: &[Word], values: &mut [f32]) {
    for (value, word) in values.iter_mut().zip(words) {
        let marks = u32::from_be_bytes(*word);
        *value = match (marks % DOWNWARD, marks / DOWNWARD) {
            (0, 0) => *value,
            (_, 0) => f32::INFINITY,
            (0, _) => f32::NEG_INFINITY,
            _ => f32::NAN,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_values_of_every_exponent_sum_without_overflow() {
        for workers in 1..=swml_wire::MAX_WORKERS {
            for field in 0..255 {
                let largest = f32::from_bits(field << 23 | 0x7f_ffff);
                let mut words = [[0; 4]; 2];
                let scale = scale(workers, exponent(&[largest]));
                write_floats(&[largest, -largest], scale, &mut words);
                let [up, down] = words.map(i32::from_be_bytes);
                assert_eq!(up, -down);
                let sum = up.checked_mul(workers as i32);
                assert!(sum.is_some_and(|sum| sum > i32::MAX / 2), "{workers} x {largest:e}");
            }
        }
    }
}
