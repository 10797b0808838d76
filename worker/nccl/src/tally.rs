//! The two lines by which the first node says what swml does for a program that knows nothing of it.

use std::{
    process,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use nix::libc;
use swml_front::summary;
use swml_worker::Worker;

use crate::net;

static REDUCED: AtomicU64 = AtomicU64::new(0);
/// A child that the process forks inherits the handler for its exit, and must stay silent.
static SPEAKER: OnceLock<u32> = OnceLock::new();

pub fn announce(worker: &Worker) {
    summary::announce(worker);
    if SPEAKER.set(process::id()).is_ok() {
        // SAFETY: The library is never unloaded, so the handler is still there at exit.
        unsafe { libc::atexit(report) };
    }
}

pub fn count(bytes: usize) {
    REDUCED.fetch_add(bytes as u64, Relaxed);
}

extern "C" fn report() {
    if SPEAKER.get() == Some(&process::id()) {
        summary::report(REDUCED.load(Relaxed), net::bytes_sent(), "TCP");
    }
}
