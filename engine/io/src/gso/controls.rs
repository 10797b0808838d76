//! The control messages that go with a message, in either direction.

use std::iter;

/// A `cmsghdr` is a length of one word, a level and a kind. Each message starts at a whole word.
const WORD: usize = size_of::<usize>();
const HEADER_LEN: usize = size_of::<libc::cmsghdr>();

/// Room for a segment size, a traffic class, and a local address in the forms of both IP versions.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct Controls(pub [u8; 120]);

impl Controls {
    pub const EMPTY: Self = Self([0; _]);

    /// Writes a message at `at`, and returns where the next one goes.
    #[inline]
    pub fn put(&mut self, at: usize, (level, kind): (i32, i32), value: &[u8]) -> usize {
        let len = HEADER_LEN + value.len();
        let message = &mut self.0[at..at + len];
        message[..WORD].copy_from_slice(&len.to_ne_bytes());
        message[WORD..][..4].copy_from_slice(&level.to_ne_bytes());
        message[WORD + 4..HEADER_LEN].copy_from_slice(&kind.to_ne_bytes());
        message[HEADER_LEN..].copy_from_slice(value);
        at + len.next_multiple_of(WORD)
    }

    /// The level, the kind and the value of each message in the first `len` bytes.
    #[inline]
    pub fn read(&self, len: usize) -> impl Iterator<Item = ((i32, i32), &[u8])> {
        let mut rest = self.0.get(..len).unwrap_or_default();
        iter::from_fn(move || {
            let (&len, after) = rest.split_first_chunk()?;
            let (&level, after) = after.split_first_chunk()?;
            let (len, kind) = (usize::from_ne_bytes(len), *after.first_chunk()?);
            let value = rest.get(HEADER_LEN..len)?;
            rest = rest.get(len.next_multiple_of(WORD)..).unwrap_or_default();
            Some(((i32::from_ne_bytes(level), i32::from_ne_bytes(kind)), value))
        })
    }
}
