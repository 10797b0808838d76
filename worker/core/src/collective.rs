//! The one descriptor of a call, and the piece of its memory that a thread works on.

// A call outlives the function that starts it, so the compiler cannot check its borrows.
#![allow(unsafe_code)]

use std::{ops::Range, ptr::NonNull, slice, time::Duration};

use bytemuck::{cast_slice, cast_slice_mut};
use swml_wire::native::{Op, Operation, ValueType};

use crate::{Error, bf16, tofino};

/// Values are copied into packets as they are.
const _: () = assert!(cfg!(target_endian = "little"));

/// What a call does, and to which memory. Whatever exists of this type has been checked.
#[derive(Debug)]
pub struct Collective {
    operation: Operation,
    input: *const u8,
    output: *mut u8,
    bytes: usize,
}

// SAFETY: its maker has lent the memory to the call, whichever threads run that.
unsafe impl Send for Collective {}

impl Collective {
    /// Describes an allreduce of `count` elements, which is in place if the pointers are equal.
    ///
    /// # Safety
    ///
    /// Each pointer must be null, or have `count` elements until the call has ended. Meanwhile,
    /// nothing but the same worker's calls may write either buffer or read the output.
    pub unsafe fn allreduce(
        input: *const u8,
        output: *mut u8,
        count: usize,
        value_type: ValueType,
        op: Op,
    ) -> Result<Self, Error> {
        let operation = Operation { value_type, op, len: count as u64 };
        let (size, nothing) = (size_in_memory(value_type), NonNull::<u64>::dangling().as_ptr());
        let (input, output) = if count == 0 {
            (nothing.cast_const().cast(), nothing.cast())
        } else {
            (input, output)
        };
        let bytes = count.saturating_mul(size);
        for (name, start) in [("input", input), ("output", output.cast_const())] {
            let problem = if start.is_null() {
                "must not be NULL".into()
            } else if !start.addr().is_multiple_of(size) {
                format!("must be aligned to {size} bytes")
            } else if start.addr().saturating_add(bytes) > isize::MAX as usize {
                format!("cannot have {count} elements: check the count")
            } else {
                continue;
            };
            return Err(Error::Invalid(format!("`{name}` {problem}")));
        }
        let problem = if !operation.is_defined() {
            format!("avg is for floats, not {value_type}: take the sum, and divide")
        } else if (1..bytes).contains(&input.addr().abs_diff(output.addr())) {
            "`input` and `output` overlap: pass the same buffer, or separate ones".into()
        } else {
            return Ok(Self { operation, input, output, bytes });
        };
        Err(Error::Invalid(problem))
    }

    /// The length of each buffer.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn operation(&self) -> Operation {
        self.operation
    }

    /// Whether either call writes what the other reads or writes.
    #[inline]
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = |own: usize, its: usize| own < its + other.bytes && its < own + self.bytes;
        overlap(self.output.addr(), other.output.addr())
            | overlap(self.output.addr(), other.input.addr())
            | overlap(self.input.addr(), other.output.addr())
    }

    /// `wire` counts bytes as they are on the wire.
    ///
    /// # Safety
    ///
    /// The piece must be dropped before the call ends, and no other piece that exists may write
    /// its memory or read its output.
    pub(crate) unsafe fn piece(
        &self,
        call: u64,
        wire: Range<usize>,
        timeout: Option<Duration>,
    ) -> Piece {
        assert!(wire.end as u64 <= self.operation.wire_len());
        let Self { operation, input, output, .. } = *self;
        Piece { call, timeout, operation, wire, input, output }
    }
}

fn size_in_memory(value_type: ValueType) -> usize {
    if value_type == ValueType::F32AsBf16 { size_of::<f32>() } else { value_type.wire_size() }
}

/// How a job's calls travel, which decides what they can be.
#[derive(Clone, Copy, Debug, Default)]
pub struct Format {
    /// The bytes of values in a block.
    pub block: usize,
    /// For the Tofino's format, it says why that is in use, and so what to change.
    pub tofino: Option<&'static str>,
}

impl Format {
    pub(crate) fn check(
        self,
        operation @ Operation { value_type, op, .. }: Operation,
    ) -> Result<(), Error> {
        let is_plain = op == Op::Sum && matches!(value_type, ValueType::I32 | ValueType::F32);
        let most = self.tofino.map_or(u32::MAX.into(), |_| tofino::MAX_BLOCKS);
        Err(Error::Invalid(match self.tofino {
            Some(why) if !is_plain => format!(
                "the Tofino's format has only the sum of i32 and f32, not the {op} of {value_type}; {why}"
            ),
            _ if operation.blocks(self.block) > most => {
                format!("a call has at most {most} packets: split the slice")
            }
            _ => return Ok(()),
        }))
    }
}

/// Consecutive values of a call. Its methods count bytes as they are on the wire, from the call's start.
pub struct Piece {
    pub(crate) call: u64,
    /// The call's timeout, unless that is the one which the rank joined with.
    pub(crate) timeout: Option<Duration>,
    operation: Operation,
    wire: Range<usize>,
    input: *const u8,
    output: *mut u8,
}

// SAFETY: a piece stands for a shared and an exclusive reference to bytes.
unsafe impl Send for Piece {}

impl Piece {
    pub fn operation(&self) -> Operation {
        self.operation
    }

    #[inline]
    pub(crate) fn copy_to(&self, bytes: Range<usize>, wire: &mut [u8]) {
        match self.operation.value_type {
            ValueType::F32AsBf16 => bf16::narrow(cast_slice(self.input(bytes)), wire),
            _ => wire.copy_from_slice(self.input(bytes)),
        }
    }

    /// Returns the input's bytes, and copies them to `room` only if they must be converted.
    #[inline]
    pub(crate) fn read<'a>(&'a self, bytes: Range<usize>, room: &'a mut [u8]) -> &'a [u8] {
        if self.operation.value_type != ValueType::F32AsBf16 {
            return self.input(bytes);
        }
        let room = &mut room[..bytes.len()];
        self.copy_to(bytes, room);
        room
    }

    #[inline]
    pub(crate) fn write(&mut self, bytes: Range<usize>, wire: &[u8]) {
        match self.operation.value_type {
            ValueType::F32AsBf16 => bf16::widen(wire, cast_slice_mut(self.output_at(bytes))),
            _ => self.output_at(bytes).copy_from_slice(wire),
        }
    }

    /// The results of these bytes, as they are in memory.
    pub(crate) fn output(&self, bytes: Range<usize>) -> &[u8] {
        let Range { start, end } = self.in_memory(bytes);
        // SAFETY: the bytes are this piece's, which nobody else writes.
        unsafe { slice::from_raw_parts(self.output.add(start), end - start) }
    }

    /// Turns results in memory back into the bits that they had on the wire.
    pub(crate) fn narrow_results(operation: Operation, results: &[u8]) -> Vec<u8> {
        match operation.value_type {
            ValueType::F32AsBf16 => results.chunks(4).flat_map(|it| [it[2], it[3]]).collect(),
            _ => results.into(),
        }
    }

    /// Returns the output. The first time, it gets a copy of the input.
    pub fn in_place(&mut self) -> &mut [u8] {
        if self.input != self.output {
            let Range { start, end } = self.in_memory(self.wire.clone());
            // SAFETY: the bytes are this piece's, and the buffers are apart.
            unsafe {
                self.input.add(start).copy_to_nonoverlapping(self.output.add(start), end - start)
            };
            self.input = self.output;
        }
        self.output_at(self.wire.clone())
    }

    #[inline]
    fn input(&self, bytes: Range<usize>) -> &[u8] {
        let Range { start, end } = self.in_memory(bytes);
        // SAFETY: the bytes are this piece's, which nobody else writes.
        unsafe { slice::from_raw_parts(self.input.add(start), end - start) }
    }

    #[inline]
    fn output_at(&mut self, bytes: Range<usize>) -> &mut [u8] {
        let Range { start, end } = self.in_memory(bytes);
        // SAFETY: the bytes are this piece's, which nobody else reads or writes.
        unsafe { slice::from_raw_parts_mut(self.output.add(start), end - start) }
    }

    #[inline]
    fn in_memory(&self, Range { start, end }: Range<usize>) -> Range<usize> {
        assert!(self.wire.start <= start && start <= end && end <= self.wire.end);
        let widening = 1 + usize::from(self.operation.value_type == ValueType::F32AsBf16);
        widening * start..widening * end
    }
}
