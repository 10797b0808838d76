use std::fmt;

/// Bytes of values in one packet: `128 << code`, from 128 to 4096.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PayloadSize(u8);

impl PayloadSize {
    pub const MIN: Self = Self(0);
    pub const MAX: Self = Self(5);

    #[inline]
    pub const fn from_code(code: u32) -> Option<Self> {
        if code <= Self::MAX.0 as u32 { Some(Self(code as u8)) } else { None }
    }

    pub fn from_bytes(bytes: usize) -> Option<Self> {
        Self::all().find(|size| size.bytes() == bytes)
    }

    /// Every size, smallest first.
    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        (Self::MIN.0..=Self::MAX.0).map(Self)
    }

    /// The largest size that fits an IP packet of `mtu` bytes behind `overhead` bytes of headers.
    pub fn largest_within(mtu: usize, overhead: usize) -> Option<Self> {
        Self::all().rfind(|size| overhead + size.bytes() <= mtu)
    }

    #[inline]
    pub const fn code(self) -> u8 {
        self.0
    }

    #[inline]
    pub const fn bytes(self) -> usize {
        128 << self.0
    }

    /// How many 32-bit values that is.
    #[inline]
    pub const fn elements(self) -> usize {
        self.bytes() / 4
    }
}

impl fmt::Display for PayloadSize {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} B", self.bytes())
    }
}
