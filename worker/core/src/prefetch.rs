//! Asks for a call's memory a little before it is used.

#![allow(unsafe_code)]

/// Fetches the cache line at any address. It does nothing on CPUs where its gain has not been measured.
#[inline(always)]
pub fn prefetch<T>(_at: *const T) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(_at.cast()) };
    }
}
