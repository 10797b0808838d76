//! Checks the ranks' datagrams, sums them and takes the result's check, all in one pass.
//!
//! The CRC and the sum need different units of the CPU, and so run side by side. Tiles are counted
//! from a datagram's end, so that its odd bytes lie at the front, beside its header.

use std::cell::Cell;

use arrayvec::ArrayVec;
use multiversion::{multiversion, target::match_target};
use swml_wire::{
    MAX_WORKERS,
    crc::{self, Kernel},
    native::{self, HEADER_LEN, Op, ValueType},
};

use super::{
    Reduction, TILE, Tile, elementwise, f16, tile_at,
    widened::{Bf16, F32, WidenedSum},
};

/// One rank's values.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a [u8],
    /// The datagram that they end, if that has yet to be checked.
    pub unchecked: Option<&'a [u8]>,
}

/// As [`reduce`](super::reduce), into the datagram `result`, which has its header and gets its check.
/// An average is divided by `ranks`.
///
/// It returns false, and leaves `result` undefined, if an input is damaged, or if there is no
/// such pass for this operation, this length or this CPU.
#[cfg_attr(
    not(no_avx512),
    multiversion(targets(
        "x86_64+avx512bw+avx512dq+avx512vl+vpclmulqdq",
        "x86_64+avx2+f16c+vpclmulqdq",
        "aarch64+neon+crc"
    ))
)]
#[cfg_attr(no_avx512, multiversion(targets("x86_64+avx2+f16c+vpclmulqdq")))]
pub fn check_sum_seal(
    value_type: ValueType,
    op: Op,
    inputs: &[Input],
    ranks: usize,
    result: &mut [u8],
) -> bool {
    let call = (value_type, op, inputs, ranks, result);
    match_target! {
        // SAFETY: this variant runs only on a CPU with these features.
        "x86_64+avx512bw" => unsafe {
            sum_with(crc::Folding::<_, 1>(crc::Avx512::new()), f16::Avx512::new(), call)
        },
        // SAFETY: as above.
        "x86_64+avx2+vpclmulqdq" => unsafe {
            sum_with(crc::Folding::<_, 1>(crc::Avx2::new()), f16::F16c::new(), call)
        },
        // SAFETY: as above.
        "aarch64+crc" => sum_with(unsafe { crc::Instruction::new() }, f16::Neon, call),
        _ => {
            let _ = call;
            false
        },
    }
}

/// Only the sums of gradients have one pass, since each is compiled twice for each CPU.
#[inline(always)]
fn sum_with(
    kernel: impl Kernel,
    f16: impl f16::Convert,
    (value_type, op, inputs, ranks, result): (ValueType, Op, &[Input<'_>], usize, &mut [u8]),
) -> bool {
    let divisor = (op == Op::Avg).then_some(ranks as f32);
    match value_type {
        _ if !matches!(op, Op::Sum | Op::Avg) || result.len() < HEADER_LEN + 2 * TILE => false,
        ValueType::F32 if op == Op::Sum && inputs.len() == 2 => {
            run(kernel, elementwise::sum_of_two(), inputs, result)
        }
        ValueType::F32 => run(kernel, WidenedSum::new(F32, divisor), inputs, result),
        ValueType::F16 => run(kernel, WidenedSum::new(f16::F16(f16), divisor), inputs, result),
        ValueType::Bf16 | ValueType::F32AsBf16 => {
            run(kernel, WidenedSum::new(Bf16, divisor), inputs, result)
        }
        _ => false,
    }
}

#[inline(always)]
fn run<K: Kernel>(
    kernel: K,
    reduction: impl Reduction,
    inputs: &[Input<'_>],
    result: &mut [u8],
) -> bool {
    let shortest = K::SHORTEST.max(HEADER_LEN);
    let front = (result.len() - shortest) % TILE + shortest;
    let tiles_at = |start| inputs.iter().map(move |input| tile_at(input.values, start));
    let mut start = 0;
    while HEADER_LEN + start < front {
        let tile = reduction.reduce(tiles_at(start), tiles_at(start));
        result[HEADER_LEN + start..][..TILE].copy_from_slice(&tile);
        start += TILE;
    }

    let mut streams = ArrayVec::<_, MAX_WORKERS>::new();
    for &Input { values, unchecked } in inputs {
        let crc = match unchecked {
            Some(datagram) => Some(Cell::new(native::begin_check(kernel, &datagram[..front]))),
            None => None,
        };
        streams.push(Stream { values, crc });
    }
    let (front, rest) = result.split_at_mut(front);
    let (mut crc, mut start) = (native::begin_check(kernel, front), front.len() - HEADER_LEN);
    for room in rest.as_chunks_mut().0 {
        let tiles = Absorbing { kernel, streams: streams.iter(), start };
        *room = reduction.reduce(tiles, tiles_at(start));
        (crc, start) = (kernel.absorb(crc, room), start + TILE);
    }
    native::set_check(front, kernel.finish(crc));

    let mut are_intact = true;
    for (input, stream) in inputs.iter().zip(&streams) {
        if let (Some(datagram), Some(crc)) = (input.unchecked, &stream.crc) {
            are_intact &= kernel.finish(crc.get()) == native::check_of(datagram);
        }
    }
    are_intact
}

struct Stream<'a, State> {
    values: &'a [u8],
    crc: Option<Cell<State>>,
}

/// Yields each rank's tile, and has its CRC absorb it. A `map` might not be inlined.
struct Absorbing<'a, K: Kernel> {
    kernel: K,
    streams: std::slice::Iter<'a, Stream<'a, K::State>>,
    start: usize,
}

impl<K: Kernel> Iterator for Absorbing<'_, K> {
    type Item = Tile;

    #[inline(always)]
    fn next(&mut self) -> Option<Tile> {
        let Stream { values, crc } = self.streams.next()?;
        let tile = bytemuck::from_bytes(&values[self.start..][..TILE]);
        if let Some(crc) = crc {
            crc.set(self.kernel.absorb(crc.get(), tile));
        }
        Some(*tile)
    }
}
