//! A call's memory, whoever owns it and whatever its type.

use std::{collections::VecDeque, ops::Range};

use bytemuck::{cast_slice, cast_slice_mut};
use swml_wire::native::{Operation, ValueType};

use crate::{Error, protocol::bf16};

/// The values of a call in progress.
pub trait Tensor: Send {
    /// Fails if no switch could do what the call asks.
    fn operation(&mut self) -> Result<Operation, Error>;

    /// The input, unless the call is in place, and the output.
    fn buffers(&mut self) -> (Option<&[u8]>, &mut [u8]);

    fn finish(self: Box<Self>, outcome: Result<(), Error>);
}

/// The calls that have begun and not finished, the oldest first.
pub type Tensors<'a> = VecDeque<Box<dyn Tensor + 'a>>;

impl dyn Tensor + '_ {
    /// Fills `wire` with the input's `bytes`, which count as they are on the wire.
    #[inline]
    pub fn copy_to(&mut self, value_type: ValueType, bytes: Range<usize>, wire: &mut [u8]) {
        match value_type {
            ValueType::F32AsBf16 => bf16::narrow(cast_slice(&self.input()[doubled(bytes)]), wire),
            _ => wire.copy_from_slice(&self.input()[bytes]),
        }
    }

    /// Returns those bytes, and copies them to `room` only if they must be converted.
    #[inline]
    #[must_use]
    pub fn read<'a>(
        &'a mut self,
        value_type: ValueType,
        bytes: Range<usize>,
        room: &'a mut [u8],
    ) -> &'a [u8] {
        if value_type != ValueType::F32AsBf16 {
            return &self.input()[bytes];
        }
        let room = &mut room[..bytes.len()];
        self.copy_to(value_type, bytes, room);
        room
    }

    fn input(&mut self) -> &[u8] {
        let (input, output) = self.buffers();
        input.unwrap_or(output)
    }

    #[inline]
    pub fn write(&mut self, value_type: ValueType, bytes: Range<usize>, wire: &[u8]) {
        let (_, output) = self.buffers();
        match value_type {
            ValueType::F32AsBf16 => bf16::widen(wire, cast_slice_mut(&mut output[doubled(bytes)])),
            _ => output[bytes].copy_from_slice(wire),
        }
    }
}

fn doubled(bytes: Range<usize>) -> Range<usize> {
    2 * bytes.start..2 * bytes.end
}
