//! The native protocol's arithmetic: one pass over the ranks' values, in rank order.
//!
//! The pass takes a tile of each rank at a time, so that partial results stay in registers. Every
//! instruction set does the same IEEE 754 operations on each value, and so gives the same bits.

// `multiversion` calls each variant only on a CPU that has its features.
#![allow(unsafe_code)]

mod compensated;
mod elementwise;
#[cfg(test)]
mod exact;
mod f16;
pub mod mxfp8;
mod one_pass;
mod parts;
#[cfg(test)]
mod tests;
mod widened;

use swml_wire::native::{Op, ValueType};

pub use self::parts::{make_part, reduce_parts};
use self::{
    compensated::CompensatedSum,
    elementwise::{BF16_INFINITY, F16_INFINITY, F32_INFINITY, F64_INFINITY},
    f16::F16,
    widened::{Bf16, F32, WidenedSum},
};
pub(crate) use self::{
    one_pass::{Input, Sum},
    parts::has_infinity,
};

const _: () = assert!(cfg!(target_endian = "little"), "tiles are cast to values as they are");

/// Once widened, a tile fills half of AVX2's or NEON's registers.
const TILE: usize = 128;
type Tile = [u8; TILE];

/// With its values divided by this, no sum over the ranks of a job can overflow.
const HEADROOM: f32 = 2.0 * swml_limits::MAX_RANKS as f32;

/// Combines the little-endian values of `inputs`, which are in rank order and as long as `result`.
///
/// Integers wrap. A float sum or average is rounded once, from a wider type, and every NaN comes
/// out as the positive quiet one without a payload. An undefined operation leaves `result` alone.
pub fn reduce(value_type: ValueType, op: Op, inputs: &[&[u8]], result: &mut [u8]) {
    debug_assert!(inputs.iter().all(|input| input.len() == result.len()));
    reduce_on_this_cpu(value_type, op, inputs, inputs.len(), result);
}

/// Defines a function with a variant for each instruction set, in which `$f16` is that one's own.
macro_rules! on_this_cpu {
    ($(#[$doc:meta])* $vis:vis fn $name:ident($($parameter:tt)*) |$f16:ident| $body:expr) => {
        $(#[$doc])*
        #[cfg_attr(not(no_avx512), multiversion::multiversion(targets(
            "x86_64+avx512bw+avx512dq+avx512vl",
            "x86_64+avx2+f16c",
            "aarch64+neon"
        )))]
        #[cfg_attr(no_avx512, multiversion::multiversion(targets("x86_64+avx2+f16c")))]
        $vis fn $name($($parameter)*) {
            let $f16 = multiversion::target::match_target! {
                // SAFETY: this variant runs only on a CPU with AVX-512.
                "x86_64+avx512bw" => unsafe { $crate::reduce::f16::Avx512::new() },
                // SAFETY: this variant runs only on a CPU with AVX2 and F16C.
                "x86_64+avx2+f16c" => unsafe { $crate::reduce::f16::F16c::new() },
                "aarch64+neon" => $crate::reduce::f16::Neon,
                _ => $crate::reduce::f16::Portable,
            };
            $body
        }
    };
}
use on_this_cpu;

on_this_cpu! {
    /// An average is divided by `ranks`.
    fn reduce_on_this_cpu(
        value_type: ValueType,
        op: Op,
        inputs: &[&[u8]],
        ranks: usize,
        result: &mut [u8],
    ) |f16| reduce_with(f16, value_type, op, inputs, ranks, result)
}

#[inline(always)]
fn reduce_with(
    f16: impl f16::Convert,
    value_type: ValueType,
    op: Op,
    inputs: &[&[u8]],
    ranks: usize,
    result: &mut [u8],
) {
    use ValueType as Type;
    let divisor = (op == Op::Avg).then_some(ranks as f32);
    match (value_type, op) {
        (Type::I32, Op::Sum) => run(elementwise::integers(i32::wrapping_add), inputs, result),
        (Type::I32, Op::Min) => run(elementwise::integers(i32::min), inputs, result),
        (Type::I32, Op::Max) => run(elementwise::integers(i32::max), inputs, result),
        (Type::I64, Op::Sum) => run(elementwise::integers(i64::wrapping_add), inputs, result),
        (Type::I64, Op::Min) => run(elementwise::integers(i64::min), inputs, result),
        (Type::I64, Op::Max) => run(elementwise::integers(i64::max), inputs, result),
        (Type::F16, Op::Sum | Op::Avg) => run(WidenedSum::new(F16(f16), divisor), inputs, result),
        (Type::F16, Op::Min) => run(elementwise::minimum(F16_INFINITY), inputs, result),
        (Type::F16, Op::Max) => run(elementwise::maximum(F16_INFINITY), inputs, result),
        (Type::Bf16 | Type::F32AsBf16, Op::Sum | Op::Avg) => {
            run(WidenedSum::new(Bf16, divisor), inputs, result)
        }
        (Type::Bf16 | Type::F32AsBf16, Op::Min) => {
            run(elementwise::minimum(BF16_INFINITY), inputs, result)
        }
        (Type::Bf16 | Type::F32AsBf16, Op::Max) => {
            run(elementwise::maximum(BF16_INFINITY), inputs, result)
        }
        (Type::F32, Op::Sum) if inputs.len() == 2 => run(elementwise::sum_of_two(), inputs, result),
        (Type::F32, Op::Sum | Op::Avg) => run(WidenedSum::new(F32, divisor), inputs, result),
        (Type::F32, Op::Min) => run(elementwise::minimum(F32_INFINITY), inputs, result),
        (Type::F32, Op::Max) => run(elementwise::maximum(F32_INFINITY), inputs, result),
        (Type::F64, Op::Sum | Op::Avg) => run(CompensatedSum { divisor }, inputs, result),
        (Type::F64, Op::Min) => run(elementwise::minimum(F64_INFINITY), inputs, result),
        (Type::F64, Op::Max) => run(elementwise::maximum(F64_INFINITY), inputs, result),
        (Type::F32AsMxfp8 | Type::Bf16AsMxfp8, Op::Sum | Op::Avg) => {
            mxfp8::sum(&f16, inputs, divisor, result)
        }
        _ => {}
    }
}

/// One operator on one type. Its code must be inlined to get the caller's instruction set.
trait Reduction {
    /// It takes all of `tiles`, and `again`, which has the same, only after an overflow.
    fn reduce(&self, tiles: impl Iterator<Item = Tile>, again: impl Iterator<Item = Tile>) -> Tile;
}

#[inline(always)]
fn run(reduction: impl Reduction, inputs: &[&[u8]], result: &mut [u8]) {
    let Some(last) = result.len().checked_sub(TILE) else {
        let tiles = inputs.iter().map(|input| padded(input));
        let tile = reduction.reduce(tiles.clone(), tiles);
        return result.copy_from_slice(&tile[..result.len()]);
    };
    for start in (0..result.len()).step_by(TILE) {
        // The last tile overlaps the one before, which is quicker than padding it.
        let start = start.min(last);
        let tiles = inputs.iter().map(|input| tile_at(input, start));
        let tile = reduction.reduce(tiles.clone(), tiles);
        result[start..][..TILE].copy_from_slice(&tile);
    }
}

#[inline(always)]
fn tile_at(input: &[u8], start: usize) -> Tile {
    *bytemuck::from_bytes(&input[start..][..TILE])
}

#[inline(always)]
fn padded(input: &[u8]) -> Tile {
    let mut tile = [0; TILE];
    tile[..input.len()].copy_from_slice(input);
    tile
}
