//! What ranks tell each other through the switch, in the flags of their data.

/// What a rank has found out about the path. A result has the gravest that any rank has sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    #[default]
    Clear,
    /// The packets that it took for lost were only late.
    Mistake,
    Loss,
    /// It loses more than a path does by chance.
    Overflow,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Feedback {
    pub signal: Signal,
    /// The bits that it takes to count from the rank's oldest block without a result to this one.
    pub lead_bits: u8,
}

impl Feedback {
    /// `lead` is below the number of slots.
    #[inline(always)]
    pub fn new(signal: Signal, lead: u64) -> Self {
        Self { signal, lead_bits: (u64::BITS - lead.leading_zeros()) as u8 }
    }

    /// No rank lacks the result of a block that is further than this before the packet's.
    #[inline(always)]
    pub fn lead(self) -> u64 {
        (1 << self.lead_bits) - 1
    }

    /// What holds for the ranks of both.
    #[inline(always)]
    pub fn merge(self, other: Self) -> Self {
        Self {
            signal: self.signal.max(other.signal),
            lead_bits: self.lead_bits.max(other.lead_bits),
        }
    }

    #[inline(always)]
    pub(super) fn from_flags(flags: u8) -> Self {
        use Signal::*;
        Self {
            signal: [Clear, Mistake, Loss, Overflow][usize::from(flags & 3)],
            lead_bits: flags >> 4,
        }
    }

    #[inline(always)]
    pub(super) fn flags(self) -> u8 {
        self.signal as u8 | self.lead_bits << 4
    }
}
