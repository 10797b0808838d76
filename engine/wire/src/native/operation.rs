//! What a call asks for: a pattern, a type, an operator and a length.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

use super::ValueType;

/// Consecutive packets of one length, from and to the same hosts, can be sent as one. So a segment
/// of at least this many bytes is taken this many blocks at a time.
const LEAST_STRIPED_BYTES: usize = 64 << 10;
const STRIPE: u32 = 8;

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

/// Who gives which values, and who gets which results.
///
/// The last two have a *segment* of values for each of this many ranks, which *owns* it. Their
/// blocks take the segments in turn, so that a long run of blocks loads all ranks alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pattern {
    #[default]
    Allreduce,
    /// Only the owner gets a block's result.
    ReduceScatter(u16),
    /// Only the owner gives a block's values, which are its result.
    AllGather(u16),
}

impl Pattern {
    #[inline(always)]
    pub fn segments(self) -> u32 {
        match self {
            Self::Allreduce => 1,
            Self::ReduceScatter(ranks) | Self::AllGather(ranks) => ranks.into(),
        }
    }

    #[inline(always)]
    pub fn has_owners(self) -> bool {
        self != Self::Allreduce
    }

    #[inline(always)]
    pub fn is_gather(self) -> bool {
        matches!(self, Self::AllGather(_))
    }

    /// Whether a sender's packet has values.
    #[inline(always)]
    pub fn sends_values(self, is_owner: bool) -> bool {
        is_owner || !self.is_gather()
    }

    /// Whether a sender is answered with the result, rather than with a receipt.
    #[inline(always)]
    pub fn gets_values(self, is_owner: bool) -> bool {
        !self.has_owners() || is_owner != self.is_gather()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operation {
    pub pattern: Pattern,
    pub value_type: ValueType,
    /// An all-gather has the default.
    pub op: Op,
    /// The number of elements in each segment.
    pub len: u64,
}

impl Operation {
    pub const MAX_LEN: u64 = (1 << 40) - 1;

    pub const fn allreduce(value_type: ValueType, op: Op, len: u64) -> Self {
        Self { pattern: Pattern::Allreduce, value_type, op, len }
    }

    /// Whether the pattern and the operator exist for the type.
    #[inline(always)]
    pub fn is_defined(&self) -> bool {
        let Self { pattern, value_type, op, .. } = *self;
        match op {
            _ if pattern.is_gather() => op == Op::default() && !value_type.is_lossy(),
            _ if value_type == ValueType::Byte => false,
            Op::Sum => true,
            Op::Avg => value_type.is_float(),
            Op::Min | Op::Max => !value_type.is_mxfp8(),
        }
    }

    /// How many consecutive blocks have one owner. Empty blocks fill a segment's last stripe.
    #[inline(always)]
    pub fn stripe(&self) -> u32 {
        let is_long = self.value_type.wire_len(self.len as usize) >= LEAST_STRIPED_BYTES;
        if self.pattern.has_owners() && is_long { STRIPE } else { 1 }
    }

    /// How many packets of `payload` bytes the call has. An empty call has one too.
    pub fn blocks(&self, payload: usize) -> u64 {
        let of_segment = self.len.div_ceil(self.value_type.count_within(payload) as u64);
        (of_segment.next_multiple_of(self.stripe().into()) * u64::from(self.pattern.segments()))
            .max(1)
    }

    /// The segment that block `index` is of, which is its owner's rank.
    #[inline(always)]
    pub fn segment_of(&self, index: u32) -> usize {
        self.locate(index).0 as usize
    }

    /// A block's segment, and its index among that segment's blocks.
    #[inline(always)]
    fn locate(&self, index: u32) -> (u32, u32) {
        if !self.pattern.has_owners() {
            return (0, index);
        }
        let (stripe, segments) = (self.stripe(), self.pattern.segments());
        (index / stripe % segments, index / stripe / segments * stripe + index % stripe)
    }

    /// Which elements of its segment block `index` has.
    #[inline(always)]
    pub fn elements_of(&self, index: u32, payload: usize) -> Range<usize> {
        let (_, row) = self.locate(index);
        let count = self.value_type.count_within(payload) as u64;
        let edge = |row: u64| (row * count).min(self.len) as usize;
        edge(row.into())..edge(u64::from(row) + 1)
    }

    /// The bytes of block `index` in a packet.
    #[inline(always)]
    pub fn block_len(&self, index: u32, payload: usize) -> usize {
        self.value_type.wire_len(self.elements_of(index, payload).len())
    }

    /// The bytes of all blocks.
    #[inline(always)]
    pub fn wire_len(&self) -> u64 {
        self.value_type.wire_len(self.len as usize) as u64 * u64::from(self.pattern.segments())
    }

    /// It is as in a header, where bit 23 is left for a flag.
    #[inline(always)]
    pub fn to_bits(self) -> u64 {
        let (pattern, ranks) = match self.pattern {
            Pattern::Allreduce => (0, 0),
            Pattern::ReduceScatter(ranks) => (1, ranks),
            Pattern::AllGather(ranks) => (2, ranks),
        };
        let what = pattern << 6 | (self.op as u64) << 4 | self.value_type as u64;
        self.len << 24 | u64::from(ranks) << 8 | what
    }

    #[inline(always)]
    pub fn from_bits(bits: u64) -> Option<Self> {
        let pattern = match (bits >> 6 & 3, (bits >> 8) as u16 & 0x7fff) {
            (0, 0) => Pattern::Allreduce,
            (1, ranks @ 1..) => Pattern::ReduceScatter(ranks),
            (2, ranks @ 1..) => Pattern::AllGather(ranks),
            _ => return None,
        };
        let value_type = *ValueType::ALL.get(bits as usize & 15)?;
        Some(Self { pattern, value_type, op: Op::ALL[bits as usize >> 4 & 3], len: bits >> 24 })
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pattern, value_type, op, len } = self;
        match pattern {
            Pattern::Allreduce => write!(out, "the {op} of {len} {value_type}"),
            Pattern::ReduceScatter(ranks) => {
                write!(out, "the scattered {op} of {ranks} × {len} {value_type}")
            }
            Pattern::AllGather(ranks) => {
                write!(out, "the all-gather of {ranks} × {len} {value_type}")
            }
        }
    }
}
