//! Keeps a child that the process forks out of its parent's jobs.
//!
//! The others learn of a rank's death when its connections close, so a child closes its copies at
//! once. It also has none of the parent's threads, so it must never drop what would wait for them.

// Only the C library can run code at a fork.
#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::{
        Once, OnceLock,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use nix::libc;
use swml_worker_core::Error;

/// How many forks lie between the process that first used this module and this one.
static GENERATION: AtomicU64 = AtomicU64::new(0);
/// A list that only grows, since a child cannot take a lock that another thread may have held.
static SOCKETS: OnceLock<Box<Entry>> = OnceLock::new();

/// The latest of our sockets that had this descriptor.
struct Entry {
    descriptor: RawFd,
    /// The kernel never gives two sockets one cookie, so a socket that closes need not be removed.
    cookie: AtomicU64,
    next: OnceLock<Box<Entry>>,
}

/// Has every child give its copy of `socket` up.
pub fn close_in_children(socket: &impl AsFd) {
    watch_forks();
    let (descriptor, mut link) = (socket.as_fd().as_raw_fd(), &SOCKETS);
    loop {
        let new = || Box::new(Entry { descriptor, cookie: 0.into(), next: OnceLock::new() });
        let entry = link.get_or_init(new);
        if entry.descriptor == descriptor {
            return entry.cookie.store(cookie(descriptor).unwrap_or(0), SeqCst);
        }
        link = &entry.next;
    }
}

fn watch_forks() {
    static ONCE: Once = Once::new();
    // SAFETY: the handler neither locks nor allocates, as a child of a threaded process must not.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(enter_child)) });
}

extern "C" fn enter_child() {
    GENERATION.fetch_add(1, SeqCst);
    for entry in std::iter::successors(SOCKETS.get(), |entry| entry.next.get()) {
        if cookie(entry.descriptor) == Some(entry.cookie.load(SeqCst)) {
            // SAFETY: the socket is ours. Its number stays open, so its owner remains valid.
            unsafe {
                let dummy = libc::eventfd(0, libc::EFD_CLOEXEC);
                libc::dup3(dummy, entry.descriptor, libc::O_CLOEXEC);
                libc::close(dummy);
            }
        }
    }
}

fn cookie(descriptor: RawFd) -> Option<u64> {
    let (mut cookie, mut len) = (0_u64, size_of::<u64>() as libc::socklen_t);
    let value = (&raw mut cookie).cast();
    // SAFETY: the kernel writes at most `len` bytes, and refuses a descriptor that is no socket.
    let status =
        unsafe { libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_COOKIE, value, &mut len) };
    (status == 0).then_some(cookie)
}

/// A value that only the process which made it uses and drops.
#[derive(Clone)]
pub struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    generation: u64,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        watch_forks();
        Self { value: ManuallyDrop::new(value), generation: GENERATION.load(SeqCst) }
    }

    #[inline]
    pub fn get(&self) -> Result<&T, Error> {
        let refusal =
            "this process is a fork of the one that joined the job: make calls in that one";
        (!self.is_inherited()).then_some(&*self.value).ok_or_else(|| Error::Invalid(refusal.into()))
    }

    fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(SeqCst)
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: nothing uses the value after its wrapper has been dropped.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
