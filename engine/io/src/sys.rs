//! Socket calls that no safe wrapper offers.

use std::{
    io, mem,
    os::fd::{AsFd, AsRawFd},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use libc::c_int;
use nix::{
    errno::Errno,
    sys::socket::{setsockopt, sockopt},
};

/// A C structure for which every bit pattern is valid.
///
/// # Safety
/// The type must hold only integers and raw pointers.
pub unsafe trait Plain: Sized {
    fn zeroed() -> Self {
        // SAFETY: the trait's contract.
        unsafe { mem::zeroed() }
    }
}

macro_rules! plain {
    ($($type:ty),*) => {
        // SAFETY: each of the types below holds only integers and raw pointers.
        $(unsafe impl Plain for $type {})*
    };
}
plain!(libc::ifreq, libc::mmsghdr, libc::sockaddr_ll, libc::sockaddr_nl);
plain!(u32, [u32; 9], libc::tpacket_stats, libc::xdp_mmap_offsets, libc::xdp_statistics);

pub fn set_option<T>(socket: impl AsFd, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes, which is all of `value`.
    Errno::result(unsafe { libc::setsockopt(fd, level, name, ptr::from_ref(value).cast(), len) })?;
    Ok(())
}

pub fn option<T: Plain>(socket: impl AsFd, level: c_int, name: c_int) -> io::Result<T> {
    let mut value = T::zeroed();
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, and any bytes make a valid `T`.
    Errno::result(unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut len) })?;
    Ok(value)
}

pub fn bind<T>(socket: impl AsFd, address: &T) -> Result<(), Errno> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes, which is all of `address`.
    Errno::result(unsafe { libc::bind(fd, ptr::from_ref(address).cast(), len) }).map(drop)
}

/// Only a privileged process may exceed `net.core.wmem_max`. Others get that much.
pub fn set_send_buffer(socket: impl AsFd, len: usize) -> Result<(), Errno> {
    setsockopt(&socket, sockopt::SndBufForce, &len)
        .or_else(|_| setsockopt(&socket, sockopt::SndBuf, &len))
}

/// Only a privileged process may exceed `net.core.rmem_max`. Others get that much.
pub fn set_receive_buffer(socket: impl AsFd, len: usize) -> Result<(), Errno> {
    setsockopt(&socket, sockopt::RcvBufForce, &len)
        .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &len))
}

/// Asks the kernel to send what is in a socket's mapped ring.
pub fn kick(socket: impl AsFd) -> Result<(), Errno> {
    use nix::sys::socket::{MsgFlags, send};
    send(socket.as_fd().as_raw_fd(), &[], MsgFlags::MSG_DONTWAIT).map(drop)
}

/// A count of rare events, which lanes raise and their device reads.
#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    #[cold]
    pub fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    pub fn clear(&self) {
        self.0.store(0, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// What a port's transmitters count for their device.
#[derive(Clone, Default)]
pub struct TxCounters {
    /// Frames that were given up.
    pub lost: Counter,
    /// Frames that a system call said were dropped, which the interface may count as well.
    pub reported: Counter,
}
