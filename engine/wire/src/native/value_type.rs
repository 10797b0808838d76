//! The types of values, and the room that they take in a packet.

use std::fmt;

/// MXFP8 has one byte for each value of a *group* of this many, and one for the group's scale.
pub const MXFP8_GROUP: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ValueType {
    #[default]
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
    /// The ranks hold the first type, and the packets the second.
    F32AsBf16,
    F32AsMxfp8,
    Bf16AsMxfp8,
    /// It can only be gathered.
    Byte,
}

impl ValueType {
    /// The types, by their numbers on the wire.
    pub const ALL: [Self; 10] = {
        use ValueType::*;
        [I32, I64, F16, Bf16, F32, F64, F32AsBf16, F32AsMxfp8, Bf16AsMxfp8, Byte]
    };

    /// The type that the ranks hold.
    #[inline(always)]
    pub const fn in_memory(self) -> Self {
        match self {
            Self::F32AsBf16 | Self::F32AsMxfp8 => Self::F32,
            Self::Bf16AsMxfp8 => Self::Bf16,
            _ => self,
        }
    }

    /// The bytes of one value in a packet, without any scale.
    #[inline(always)]
    pub const fn wire_size(self) -> usize {
        match self {
            Self::F32AsMxfp8 | Self::Bf16AsMxfp8 | Self::Byte => 1,
            Self::F16 | Self::Bf16 | Self::F32AsBf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// The bytes of `count` values in a packet. Zeros fill MXFP8's last group.
    #[inline(always)]
    pub const fn wire_len(self, count: usize) -> usize {
        match self.is_mxfp8() {
            true => count.div_ceil(MXFP8_GROUP) * (MXFP8_GROUP + 1),
            false => count * self.wire_size(),
        }
    }

    /// How many values fit in `bytes` of a packet.
    #[inline(always)]
    pub const fn count_within(self, bytes: usize) -> usize {
        match self.is_mxfp8() {
            true => bytes / (MXFP8_GROUP + 1) * MXFP8_GROUP,
            false => bytes >> self.wire_size().trailing_zeros(),
        }
    }

    #[inline(always)]
    pub const fn is_mxfp8(self) -> bool {
        matches!(self, Self::F32AsMxfp8 | Self::Bf16AsMxfp8)
    }

    /// Whether its values are rounded on the way.
    #[inline(always)]
    pub fn is_lossy(self) -> bool {
        self != self.in_memory()
    }

    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I32 | Self::I64 | Self::Byte)
    }
}

impl fmt::Display for ValueType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F32AsBf16 => out.write_str("f32 as bf16"),
            Self::F32AsMxfp8 | Self::Bf16AsMxfp8 => write!(out, "{} as mxfp8", self.in_memory()),
            Self::Byte => out.write_str("bytes"),
            _ => out.write_str(["i32", "i64", "f16", "bf16", "f32", "f64"][*self as usize]),
        }
    }
}
