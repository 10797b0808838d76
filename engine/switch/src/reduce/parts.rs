//! Sums and averages in two steps: each host adds its ranks' values into a *part*, and a share adds
//! the parts.
//!
//! A part must hold whatever the whole can. So it is always a sum, which cannot underflow, and only
//! the share divides. A value that would overflow travels divided by [`HEADROOM`], and has its bit
//! set in the *marks* that then follow the values. A part thus has its type's precision at any size.

use arrayvec::ArrayVec;
use half::{bf16, f16};
use multiversion::multiversion;
use swml_wire::{
    MAX_WORKERS,
    native::{MAX_PAYLOAD, Op, ValueType, marks_len},
};

use super::{
    HEADROOM,
    compensated::{divide, two_sum},
    elementwise::{BF16_INFINITY, Element, F16_INFINITY, F32_INFINITY, F64_INFINITY},
    reduce, reduce_on_this_cpu,
};

/// Puts the part of the ranks with `inputs` at the start of `room`, and returns its length. It is
/// longer than an input only if it has marks.
pub fn make_part(value_type: ValueType, op: Op, inputs: &[&[u8]], room: &mut [u8]) -> usize {
    let (op, len) = (if op == Op::Avg { Op::Sum } else { op }, inputs[0].len());
    reduce(value_type, op, inputs, &mut room[..len]);
    if op == Op::Sum && has_infinity(value_type, &room[..len]) {
        return len + mark_overflows(value_type, inputs, room);
    }
    len
}

/// Returns the length of the marks, which is 0 if every infinity came from an input.
#[cold]
#[inline(never)]
fn mark_overflows(value_type: ValueType, inputs: &[&[u8]], room: &mut [u8]) -> usize {
    let (len, size) = (inputs[0].len(), value_type.wire_size());
    let scaled = &mut [0; MAX_PAYLOAD][..len];
    reduce_on_this_cpu(value_type, Op::Avg, inputs, HEADROOM as usize, scaled);
    let (values, marks) = room[..len + marks_len(len / size)].split_at_mut(len);
    marks.fill(0);
    for (at, (value, scaled)) in values.chunks_mut(size).zip(scaled.chunks(size)).enumerate() {
        if decode(value_type, value).is_infinite() && decode(value_type, scaled).is_finite() {
            value.copy_from_slice(scaled);
            marks[at / 8] |= 1 << (at % 8);
        }
    }
    if marks.iter().any(|&byte| byte != 0) { marks.len() } else { 0 }
}

/// As [`reduce`], for the `parts` of a job's `ranks`. Those longer than `result` have marks.
pub fn reduce_parts(
    value_type: ValueType,
    op: Op,
    parts: &[&[u8]],
    ranks: usize,
    result: &mut [u8],
) {
    let (len, size) = (result.len(), value_type.wire_size());
    let values: ArrayVec<_, MAX_WORKERS> = parts.iter().map(|part| &part[..len]).collect();
    reduce_on_this_cpu(value_type, op, &values, ranks, result);
    let has_marks = parts.iter().any(|part| part.len() > len);
    if !(matches!(op, Op::Sum | Op::Avg) && (has_marks || has_infinity(value_type, result))) {
        return;
    }
    std::hint::cold_path();
    let divisor = if op == Op::Avg { ranks as f64 } else { 1.0 };
    for (at, value) in result.chunks_mut(size).enumerate() {
        let terms = parts.iter().map(|part| Term {
            bytes: &part[at * size..][..size],
            is_marked: part.get(len + at / 8).is_some_and(|byte| byte >> (at % 8) & 1 == 1),
        });
        if (terms.clone().any(|term| term.is_marked) || decode(value_type, value).is_infinite())
            && terms.clone().all(|term| decode(value_type, term.bytes).is_finite())
        {
            encode(value_type, add_large(value_type, terms, divisor), value);
        }
    }
}

/// One value of one part.
#[derive(Clone, Copy)]
struct Term<'a> {
    bytes: &'a [u8],
    is_marked: bool,
}

impl Term<'_> {
    /// A value in this term's unit, divided by [`HEADROOM`].
    fn scaled(self, value: f64) -> f64 {
        if self.is_marked { value } else { value / f64::from(HEADROOM) }
    }
}

/// The quotient for finite terms, which may be too large for any type until they have cancelled.
fn add_large<'a>(
    value_type: ValueType,
    terms: impl Iterator<Item = Term<'a>> + Clone,
    divisor: f64,
) -> f64 {
    let fits = |value: f64| {
        let bytes = &mut [0; 8][..value_type.wire_size()];
        encode(value_type, value, bytes);
        decode(value_type, bytes).is_finite()
    };
    let values = terms.clone().map(|term| term.scaled(decode(value_type, term.bytes)));
    let total = quotient(values.clone(), divisor);
    if fits(total) {
        return total;
    }
    // The rounding of the parts may be all that took the total out of range. So it overflows only
    // if it also does when each part is taken back by half a step.
    let half_steps = terms.map(|term| {
        let (bits, value) = (bits_of(term.bytes), decode(value_type, term.bytes));
        let neighbour = if value * total.signum() > 0.0 { bits - 1 } else { bits ^ 1 };
        term.scaled((value - value_of(value_type, neighbour)).copysign(-total) / 2.0)
    });
    let least = quotient(values.chain(half_steps), divisor);
    if fits(least) { greatest(value_type).copysign(total) } else { total }
}

/// The compensated sum of values that have been scaled, over `divisor` and at its true size.
fn quotient(scaled: impl Iterator<Item = f64>, divisor: f64) -> f64 {
    let (sum, excess) = scaled.fold((0.0, 0.0), |(sum, excess), value| {
        let (sum, more) = two_sum(sum, value);
        (sum, excess + more)
    });
    divide(sum, excess, divisor) * f64::from(HEADROOM)
}

fn greatest(value_type: ValueType) -> f64 {
    match value_type {
        ValueType::F16 => f16::MAX.into(),
        ValueType::Bf16 | ValueType::F32AsBf16 => bf16::MAX.into(),
        ValueType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    }
}

fn bits_of(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

fn value_of(value_type: ValueType, bits: u64) -> f64 {
    match value_type {
        ValueType::F16 => f16::from_bits(bits as u16).to_f64_const(),
        ValueType::Bf16 | ValueType::F32AsBf16 => bf16::from_bits(bits as u16).to_f64_const(),
        ValueType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

fn decode(value_type: ValueType, bytes: &[u8]) -> f64 {
    value_of(value_type, bits_of(bytes))
}

/// The `const` conversions use no instruction of the CPU's, and so give the same bits everywhere.
fn encode(value_type: ValueType, value: f64, bytes: &mut [u8]) {
    let bits = match value_type {
        ValueType::F16 => f16::from_f64_const(value).to_bits().into(),
        ValueType::Bf16 | ValueType::F32AsBf16 => bf16::from_f64_const(value).to_bits().into(),
        ValueType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    };
    bytes.copy_from_slice(&bits.to_le_bytes()[..bytes.len()]);
}

#[cfg_attr(not(no_avx512), multiversion(targets("x86_64+avx512bw", "x86_64+avx2")))]
#[cfg_attr(no_avx512, multiversion(targets("x86_64+avx2")))]
pub fn has_infinity(value_type: ValueType, values: &[u8]) -> bool {
    /// Unlike `any`, this has no early exit, and so vectorises.
    #[inline(always)]
    fn find<T: Element>(infinity: T, values: &[u8]) -> bool {
        let elements = values.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>);
        elements.fold(false, |is_found, bits| is_found | (bits.magnitude() == infinity))
    }
    match value_type {
        ValueType::I32 | ValueType::I64 | ValueType::Byte => false,
        ValueType::F32AsMxfp8 | ValueType::Bf16AsMxfp8 => false,
        ValueType::F16 => find(F16_INFINITY, values),
        ValueType::Bf16 | ValueType::F32AsBf16 => find(BF16_INFINITY, values),
        ValueType::F32 => find(F32_INFINITY, values),
        ValueType::F64 => find(F64_INFINITY, values),
    }
}
