//! Checks the ranks' datagrams, sums them and takes the result's check, all in one pass.
//!
//! The CRC and the sum need different units of the CPU, and so run side by side. Tiles are counted
//! from a datagram's end, so that its odd bytes lie at the front, beside its header.

use std::cell::Cell;

use arrayvec::ArrayVec;
use bytemuck::Zeroable;
use multiversion::{multiversion, target::match_target};
use swml_wire::{
    MAX_WORKERS,
    crc::{self, Kernel},
    native::{self, HEADER_LEN, Op, ValueType},
};

use super::{
    Reduction, TILE, Tile, elementwise, f16, reduce_on_this_cpu, tile_at,
    widened::{Bf16, F32, WidenedSum},
};
use crate::prefetch::prefetch;

/// Held frames have left the core's cache. Long ones are asked for this many tiles early.
const AHEAD: usize = 4;

/// One rank's values.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub values: &'a [u8],
    /// The datagram that they end, if that has yet to be checked.
    pub unchecked: Option<&'a [u8]>,
}

/// One round's reduction.
pub struct Sum<'a> {
    pub value_type: ValueType,
    pub op: Op,
    pub inputs: &'a [Input<'a>],
    /// An average is divided by this.
    pub ranks: usize,
    /// A datagram that has its header, and gets its values and its check.
    pub result: &'a mut [u8],
    /// This is empty, or gets the same bytes.
    pub twin: &'a mut [u8],
}

impl Sum<'_> {
    /// As [`reduce`](super::reduce). It returns false, and leaves the result undefined, if an input is
    /// damaged.
    #[inline(always)]
    pub fn check_and_seal(mut self) -> bool {
        in_one_pass(&mut self).unwrap_or_else(|| self.in_steps())
    }

    #[inline(never)]
    pub(super) fn in_steps(self) -> bool {
        let Self { value_type, op, inputs, ranks, result, twin } = self;
        if !inputs.iter().filter_map(|input| input.unchecked).all(native::is_intact) {
            return false;
        }
        let mut values = ArrayVec::<_, MAX_WORKERS>::new();
        values.extend(inputs.iter().map(|input| input.values));
        reduce_on_this_cpu(value_type, op, &values, ranks, &mut result[HEADER_LEN..]);
        let check = match twin {
            [] => crc::update(0, result),
            _ => crc::update_and_copy(0, result, twin),
        };
        set_checks(result, twin, check);
        true
    }
}

#[inline(always)]
fn set_checks(result: &mut [u8], twin: &mut [u8], check: u32) {
    native::set_check(result, check);
    if !twin.is_empty() {
        native::set_check(twin, check);
    }
}

/// Returns `None` if there is no such pass for this operation, this length or this CPU.
#[cfg_attr(
    not(no_avx512),
    multiversion(targets(
        "x86_64+avx512bw+avx512dq+avx512vl+vpclmulqdq",
        "x86_64+avx2+f16c+vpclmulqdq",
        "aarch64+neon+crc"
    ))
)]
#[cfg_attr(no_avx512, multiversion(targets("x86_64+avx2+f16c+vpclmulqdq")))]
fn in_one_pass(sum: &mut Sum) -> Option<bool> {
    match_target! {
        // SAFETY: this variant runs only on a CPU with these features.
        "x86_64+avx512bw" => unsafe {
            sum_with(crc::Folding(crc::Avx512::new()), f16::Avx512::new(), sum)
        },
        // SAFETY: as above.
        "x86_64+avx2+vpclmulqdq" => unsafe {
            sum_with(crc::Folding(crc::Avx2::new()), f16::F16c::new(), sum)
        },
        // SAFETY: as above.
        "aarch64+crc" => sum_with(unsafe { crc::Instruction::new() }, f16::Neon, sum),
        _ => {
            let _ = sum;
            None
        },
    }
}

/// Only the sums of gradients have one pass, since each is compiled twice for each CPU.
#[inline(always)]
fn sum_with(kernel: impl Kernel, f16: impl f16::Convert, sum: &mut Sum<'_>) -> Option<bool> {
    if !matches!(sum.op, Op::Sum | Op::Avg) || sum.result.len() < HEADER_LEN + 2 * TILE {
        return None;
    }
    let divisor = (sum.op == Op::Avg).then_some(sum.ranks as f32);
    Some(match sum.value_type {
        ValueType::F32 if sum.op == Op::Sum && sum.inputs.len() == 2 => {
            run(kernel, elementwise::sum_of_two(), sum)
        }
        ValueType::F32 => run(kernel, WidenedSum::new(F32, divisor), sum),
        ValueType::F16 => run(kernel, WidenedSum::new(f16::F16(f16), divisor), sum),
        ValueType::Bf16 | ValueType::F32AsBf16 => run(kernel, WidenedSum::new(Bf16, divisor), sum),
        _ => return None,
    })
}

#[inline(always)]
fn run<K: Kernel>(kernel: K, reduction: impl Reduction, sum: &mut Sum<'_>) -> bool {
    let (inputs, result, twin) = (sum.inputs, &mut *sum.result, &mut *sum.twin);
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
        let tiles = values[front - HEADER_LEN..].as_chunks().0;
        streams.push(match unchecked.map(|datagram| datagram.split_at(front)) {
            Some((front, rest)) => {
                let crc = Cell::new(native::begin_check(kernel, front));
                Stream { tiles, unchecked: rest.as_chunks().0, crc }
            }
            None => Stream { tiles, unchecked: &[], crc: Cell::new(Zeroable::zeroed()) },
        });
    }
    let (front, rest) = result.split_at_mut(front);
    let (twin_front, twin_rest) = twin.split_at_mut_checked(front.len()).unwrap_or_default();
    let (mut crc, twin_rooms) = (native::begin_check(kernel, front), twin_rest.as_chunks_mut().0);
    for (index, room) in rest.as_chunks_mut().0.iter_mut().enumerate() {
        let tiles = Absorbing { kernel, streams: streams.iter(), index };
        let tile = reduction.reduce(tiles, streams.iter().map(|stream| stream.tiles[index]));
        (*room, crc) = (tile, kernel.absorb(crc, &tile));
        if let Some(room) = twin_rooms.get_mut(index) {
            *room = tile;
        }
    }
    twin_front.copy_from_slice(&front[..twin_front.len()]);
    set_checks(front, twin_front, kernel.finish(crc));

    let mut are_intact = true;
    for (input, stream) in inputs.iter().zip(&streams) {
        if let Some(datagram) = input.unchecked {
            are_intact &= kernel.finish(stream.crc.get()) == native::check_of(datagram);
        }
    }
    are_intact
}

struct Stream<'a, State> {
    tiles: &'a [Tile],
    /// The same tiles or none. If the compiler knew that, it would share their loads, and shuffle.
    unchecked: &'a [Tile],
    crc: Cell<State>,
}

/// Yields each rank's tile, and has its CRC absorb it. A `map` might not be inlined.
struct Absorbing<'a, K: Kernel> {
    kernel: K,
    streams: std::slice::Iter<'a, Stream<'a, K::State>>,
    index: usize,
}

impl<K: Kernel> Iterator for Absorbing<'_, K> {
    type Item = Tile;

    #[inline(always)]
    fn next(&mut self) -> Option<Tile> {
        let Stream { tiles, unchecked, crc } = self.streams.next()?;
        if let Some(tile) = unchecked.get(self.index) {
            crc.set(self.kernel.absorb(crc.get(), tile));
        }
        if let Some(later) = unchecked.get(self.index + AHEAD) {
            prefetch(later);
        }
        Some(tiles[self.index])
    }
}
