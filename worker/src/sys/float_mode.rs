//! Keeps the program's floating-point mode out of the sums.
//!
//! A rank adds other ranks' values on the program's threads, and on threads that inherit from those.
//! Flushing to zero or another rounding there would change every rank's result, and a trap would
//! end the process.

#![allow(unsafe_code)]

use std::{ffi::c_int, marker::PhantomData, ptr};

/// Room for the C library's `fenv_t` on any CPU.
type Environment = [u64; 8];

const FE_DFL_ENV: *const Environment = ptr::without_provenance(usize::MAX);

unsafe extern "C" {
    fn fegetenv(environment: *mut Environment) -> c_int;
    fn fesetenv(environment: *const Environment) -> c_int;
}

/// This thread has IEEE 754's default mode until it is dropped.
pub struct DefaultFloatMode {
    saved: Environment,
    on_this_thread: PhantomData<*const ()>,
}

impl DefaultFloatMode {
    pub fn enter() -> Self {
        let mut saved = Environment::default();
        // SAFETY: `saved` is large enough, and the default mode is the one that Rust assumes.
        unsafe {
            fegetenv(&mut saved);
            fesetenv(FE_DFL_ENV);
        }
        Self { saved, on_this_thread: PhantomData }
    }
}

impl Drop for DefaultFloatMode {
    fn drop(&mut self) {
        // SAFETY: this is what the thread had before.
        unsafe { fesetenv(&self.saved) };
    }
}
