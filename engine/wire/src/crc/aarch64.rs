//! AArch64 has an instruction for this very CRC.

#![allow(unsafe_code)]

use std::arch::aarch64::{__crc32b, __crc32d};

use super::{BLOCK, Kernel};

#[derive(Clone, Copy)]
pub struct Instruction(());

impl Instruction {
    /// # Safety
    ///
    /// The CPU must have `crc`.
    pub unsafe fn new() -> Self {
        Self(())
    }

    #[inline(always)]
    fn read(self, state: u32, bytes: &[u8]) -> u32 {
        // SAFETY: `self` exists only on a CPU with the instruction.
        unsafe { read(state, bytes) }
    }
}

#[target_feature(enable = "crc")]
#[inline]
fn read(mut state: u32, bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks();
    for &word in words {
        state = __crc32d(state, u64::from_le_bytes(word));
    }
    for &byte in rest {
        state = __crc32b(state, byte);
    }
    state
}

impl Kernel for Instruction {
    type State = u32;
    const SHORTEST: usize = 0;

    #[inline(always)]
    fn begin(self, crc: u32, bytes: &[u8]) -> u32 {
        self.read(!crc, bytes)
    }

    #[inline(always)]
    fn absorb(self, state: u32, block: &[u8; BLOCK]) -> u32 {
        self.read(state, block)
    }

    #[inline(always)]
    fn finish(self, state: u32) -> u32 {
        !state
    }
}
