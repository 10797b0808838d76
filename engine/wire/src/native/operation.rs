//! What a call asks for: a type, an operator and a length.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

/// How the values of all ranks are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Op {
    /// The sum. Integers wrap.
    #[default]
    Sum,
    /// The least value, or NaN if there is one.
    Min,
    /// The greatest value, or NaN if there is one.
    Max,
    /// The sum over the number of ranks, for floats only.
    Avg,
}

impl Op {
    /// The operators, by their numbers on the wire.
    #[doc(hidden)]
    pub const ALL: [Self; 4] = [Self::Sum, Self::Min, Self::Max, Self::Avg];
}

impl fmt::Display for Op {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(["sum", "min", "max", "avg"][*self as usize])
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ValueType {
    #[default]
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
    /// The ranks hold `f32`, and the packets `bf16`.
    F32AsBf16,
}

impl ValueType {
    /// The types, by their numbers on the wire.
    pub const ALL: [Self; 7] = {
        use ValueType::*;
        [I32, I64, F16, Bf16, F32, F64, F32AsBf16]
    };

    /// The bytes of one value in a packet.
    #[inline(always)]
    pub const fn wire_size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 | Self::F32AsBf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I32 | Self::I64)
    }
}

impl fmt::Display for ValueType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(["i32", "i64", "f16", "bf16", "f32", "f64", "f32 as bf16"][*self as usize])
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operation {
    pub value_type: ValueType,
    pub op: Op,
    /// The number of elements. It has 48 bits.
    pub len: u64,
}

impl Operation {
    /// Whether the operator exists for the type.
    #[inline(always)]
    pub fn is_defined(&self) -> bool {
        self.op != Op::Avg || self.value_type.is_float()
    }

    /// How many packets of `payload` bytes the call has. An empty call has one too.
    pub fn blocks(&self, payload: usize) -> u64 {
        self.wire_len().div_ceil(payload as u64).max(1)
    }

    /// Which bytes of the call, as it is on the wire, block `index` has.
    #[inline(always)]
    pub fn bytes_of(&self, index: u32, payload: usize) -> Range<usize> {
        let edge = |index: u64| (index * payload as u64).min(self.wire_len()) as usize;
        edge(index.into())..edge(u64::from(index) + 1)
    }

    /// The bytes of the whole call on the wire.
    #[inline(always)]
    pub fn wire_len(&self) -> u64 {
        self.len * self.value_type.wire_size() as u64
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the {} of {} {}", self.op, self.len, self.value_type)
    }
}
