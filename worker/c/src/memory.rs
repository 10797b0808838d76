//! Tells host memory from a GPU's, without loading or starting any GPU library.
//!
//! CUDA and Level Zero keep the CPU out of device memory, so the kernel can tell. Pinned and managed
//! memory passes, and works. Only ROCm lets the CPU into a GPU's own memory, and has to be asked.

use std::{ffi::c_void, ptr};

use nix::{errno::Errno, libc};
use swml_worker::Error;

use crate::rocm;

pub fn check(start: *const c_void, bytes: usize, name: &str) -> Result<(), Error> {
    is_on_host(start, bytes).then_some(()).ok_or_else(|| {
        Error::Invalid(format!(
            "`{name}` is GPU memory, or the CPU cannot read its {bytes} bytes: copy the values to \
             host memory, or check the pointer and the count"
        ))
    })
}

/// An allocation is of one kind throughout, so only the ends are tried.
pub fn is_on_host(start: *const c_void, bytes: usize) -> bool {
    bytes == 0
        || is_readable(start)
            && is_readable(start.wrapping_byte_add(bytes - 1))
            && !rocm::is_on_gpu(start)
}

/// This futex operation only compares a word, and fails where a load would raise a signal. Unlike
/// `process_vm_readv`, it passes every container's filter, and reads what a driver has mapped.
fn is_readable(address: *const c_void) -> bool {
    const COMPARE: libc::c_int = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    let (word, unused) = (address.map_addr(|address| address & !3), 0_u32);
    // SAFETY: The kernel checks the addresses, writes nothing, and wakes and moves no waiter.
    let status = unsafe {
        libc::syscall(libc::SYS_futex, word, COMPARE, 0, 0_usize, ptr::from_ref(&unused), 0)
    };
    Errno::result(status) != Err(Errno::EFAULT)
}
