//! The part of a call's memory that one thread works on.

// A call outlives the function that starts it, so the compiler cannot check its borrows.
#![allow(unsafe_code)]

use std::{ops::Range, slice, time::Duration};

use bytemuck::{cast_slice, cast_slice_mut};
use swml_switch::reduce::mxfp8;
use swml_wire::native::{Operation, Pattern, ValueType};

use crate::{bf16, prefetch::prefetch};

const CACHE_LINE: usize = 64;
/// The CPU fetches the rest of a longer block by itself.
const PREFETCHED_LINES: usize = 32;

/// Consecutive blocks of a call. A `form` says how a block's values are laid out outside memory.
pub struct Piece {
    pub(crate) call: u64,
    /// The call's timeout, unless that is the one which the rank joined with.
    pub(crate) timeout: Option<Duration>,
    pub(crate) operation: Operation,
    pub(crate) rank: usize,
    pub(crate) payload: usize,
    pub(crate) blocks: Range<u32>,
    pub(crate) input: *const u8,
    pub(crate) output: *mut u8,
}

// SAFETY: a piece stands for a shared and an exclusive reference to bytes.
unsafe impl Send for Piece {}

impl Piece {
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// Whether this rank has values for the block.
    #[inline]
    pub(crate) fn gives(&self, index: u32) -> bool {
        !self.operation.pattern.is_gather() || self.owns(index)
    }

    /// Whether the block's result belongs in this rank's output.
    #[inline]
    pub(crate) fn takes(&self, index: u32) -> bool {
        !matches!(self.operation.pattern, Pattern::ReduceScatter(_)) || self.owns(index)
    }

    #[inline]
    fn owns(&self, index: u32) -> bool {
        self.operation.segment_of(index) == self.rank
    }

    /// The bytes that a block has in `form`.
    #[inline]
    pub(crate) fn len_of(&self, index: u32, form: ValueType) -> usize {
        form.wire_len(self.operation.elements_of(index, self.payload).len())
    }

    #[inline]
    pub(crate) fn copy_to(&self, index: u32, form: ValueType, to: &mut [u8]) {
        pack(form, self.input(index), to);
    }

    /// Returns the block's input, and copies it to `room` only if it must be converted.
    #[inline]
    pub(crate) fn read<'a>(&'a self, index: u32, form: ValueType, room: &'a mut [u8]) -> &'a [u8] {
        if !form.is_lossy() {
            return self.input(index);
        }
        let room = &mut room[..self.len_of(index, form)];
        self.copy_to(index, form, room);
        room
    }

    #[inline]
    pub(crate) fn write(&mut self, index: u32, form: ValueType, result: &[u8]) {
        let Range { start, end } = self.output_bytes(index);
        // SAFETY: the bytes are this piece's, which nobody else reads or writes.
        unpack(form, result, unsafe {
            slice::from_raw_parts_mut(self.output.add(start), end - start)
        });
    }

    /// Asks the CPU for the start of a block's place in the output, if this piece has that.
    #[inline]
    pub(crate) fn prefetch_output(&self, index: u32) {
        if self.blocks.contains(&index) && self.takes(index) {
            for at in self.output_bytes(index).step_by(CACHE_LINE).take(PREFETCHED_LINES) {
                prefetch(self.output.wrapping_add(at));
            }
        }
    }

    /// Gives a block that this rank has sent to an all-gather its place in the output.
    #[inline]
    pub(crate) fn gather_own(&mut self, index: u32) {
        let (from, to) =
            (self.input(index), self.output.wrapping_add(self.output_bytes(index).start));
        if from.as_ptr() != to {
            // SAFETY: the bytes are this piece's, and buffers that are not the same are apart.
            unsafe { to.copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        }
    }

    /// Returns a block's result as it was on the wire, or with the same values at least.
    pub(crate) fn result<'a>(&'a self, index: u32, room: &'a mut [u8]) -> &'a [u8] {
        let (Range { start, end }, form) = (self.output_bytes(index), self.operation.value_type);
        // SAFETY: the bytes are this piece's, which nobody else writes.
        let output = unsafe { slice::from_raw_parts(self.output.add(start), end - start) };
        if !form.is_lossy() {
            return output;
        }
        let room = &mut room[..self.len_of(index, form)];
        pack(form, output, room);
        room
    }

    /// Returns an allreduce's output. The first time, it gets a copy of the input.
    pub fn in_place(&mut self) -> &mut [u8] {
        assert!(!self.operation.pattern.has_owners());
        let start = self.output_bytes(self.blocks.start).start;
        let len = self.output_bytes(self.blocks.end - 1).end - start;
        if self.input != self.output {
            // SAFETY: the bytes are this piece's, and the buffers are apart.
            unsafe { self.input.add(start).copy_to_nonoverlapping(self.output.add(start), len) };
            self.input = self.output;
        }
        // SAFETY: the bytes are this piece's, which nobody else reads or writes.
        unsafe { slice::from_raw_parts_mut(self.output.add(start), len) }
    }

    #[inline]
    fn input(&self, index: u32) -> &[u8] {
        assert!(self.gives(index));
        let Range { start, end } = self.bytes(index, !self.operation.pattern.is_gather());
        // SAFETY: the bytes are this piece's, which nobody else writes.
        unsafe { slice::from_raw_parts(self.input.add(start), end - start) }
    }

    #[inline]
    fn output_bytes(&self, index: u32) -> Range<usize> {
        assert!(self.takes(index));
        self.bytes(index, self.operation.pattern.is_gather())
    }

    /// Where the block lies in a buffer that has only its segment, or all of them.
    #[inline]
    fn bytes(&self, index: u32, has_all_segments: bool) -> Range<usize> {
        assert!(self.blocks.contains(&index));
        let Operation { value_type, len, .. } = self.operation;
        let segment = if has_all_segments { self.operation.segment_of(index) } else { 0 };
        let Range { start, end } = self.operation.elements_of(index, self.payload);
        let at = |element| (segment * len as usize + element) * value_type.in_memory().wire_size();
        at(start)..at(end)
    }
}

#[inline]
pub(crate) fn pack(form: ValueType, values: &[u8], to: &mut [u8]) {
    match form {
        ValueType::F32AsBf16 => bf16::narrow(cast_slice(values), to),
        ValueType::F32AsMxfp8 => mxfp8::encode_f32(cast_slice(values), to),
        ValueType::Bf16AsMxfp8 => mxfp8::encode_bf16(cast_slice(values), to),
        _ => to.copy_from_slice(values),
    }
}

#[inline]
pub(crate) fn unpack(form: ValueType, from: &[u8], values: &mut [u8]) {
    match form {
        ValueType::F32AsBf16 => bf16::widen(from, cast_slice_mut(values)),
        ValueType::F32AsMxfp8 => mxfp8::decode_f32(from, cast_slice_mut(values)),
        ValueType::Bf16AsMxfp8 => mxfp8::decode_bf16(from, cast_slice_mut(values)),
        _ => values.copy_from_slice(from),
    }
}
