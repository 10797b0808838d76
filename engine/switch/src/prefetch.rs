//! Asks for a packet's values a little before they are summed.

#![allow(unsafe_code)]

/// It does nothing on CPUs where its gain has not been measured.
#[inline(always)]
pub(crate) fn prefetch(_bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in _bytes.chunks(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 CPU has the instruction, and it changes no memory.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
}
