//! How many data streams and helpers a comm has.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread::available_parallelism,
};

use nix::sys::resource::{Resource, getrlimit};

use crate::devices::{Device, settings};

/// NCCL has the same limits.
pub const MAX_STREAMS: usize = 64;
const MAX_THREADS: usize = 16;
/// On a slower link, NCCL's thread keeps up alone.
const FAST_MEGABITS: u32 = 10_000;
/// What one thread can be trusted to move through one connection.
const MEGABITS_PER_STREAM: u32 = 12_500;
/// A process with this many data streams has enough comms to fill its links without more.
const MAX_IN_PROCESS: usize = 256;
const AMAZON: u16 = 0x1d0f;
const GOOGLE: u16 = 0x1ae0;

static IN_PROCESS: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
pub struct Width {
    pub streams: usize,
    pub threads: usize,
    /// NCCL's own sockets would have had as many, so neither a budget nor the peer lowers it.
    pub is_fixed: bool,
}

impl Width {
    /// What this end would like for its next comm.
    pub fn wanted(device: &Device) -> Self {
        let (threads, per_thread) =
            (settings::number("NCCL_SOCKET_NTHREADS"), settings::number("NCCL_NSOCKS_PERTHREAD"));
        let for_link = match device.megabits {
            ..FAST_MEGABITS => 0,
            megabits => megabits.div_ceil(MEGABITS_PER_STREAM).clamp(2, 8) as usize,
        };
        // These clouds limit the rate of each connection, and their NICs tell no speed.
        let for_cloud = match device.vendor() {
            Some(AMAZON) => Some((2, 8)),
            Some(GOOGLE) => Some((4, 1)),
            _ => None,
        };
        if threads.is_none() && per_thread.is_none() && for_cloud.is_none() {
            let streams = for_link.min(spare_streams());
            return Self { streams, threads: streams, is_fixed: false };
        }
        let default = for_cloud.unwrap_or((for_link, 1));
        let threads = threads.unwrap_or(default.0).min(MAX_THREADS);
        let streams = threads.saturating_mul(per_thread.unwrap_or(default.1)).min(MAX_STREAMS);
        Self { streams, threads: threads.min(streams), is_fixed: true }
    }

    /// The helpers that this end adds for the comm.
    pub fn helpers(self) -> usize {
        if self.is_fixed { self.threads } else { self.threads.min(spare_cpus()) }
    }

    /// The sender decides, and the receiver's settings come first, as they do in NCCL.
    pub fn agree(sender: Self, receiver: Self) -> Self {
        let is_senders =
            !receiver.is_fixed && (sender.is_fixed || sender.streams < receiver.streams);
        if is_senders { sender } else { receiver }
    }
}

/// The program has a busy thread and so has NCCL. A helper that shares their CPUs only slows them.
pub fn spare_cpus() -> usize {
    available_parallelism().map_or(0, |cpus| cpus.get().saturating_sub(2))
}

fn spare_streams() -> usize {
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft as usize);
    MAX_IN_PROCESS.min(descriptors / 16).saturating_sub(IN_PROCESS.load(Relaxed))
}

/// Counts data streams against the process's budget, from before they exist.
pub struct Claim(usize);

impl Claim {
    pub fn new(width: Width) -> Self {
        IN_PROCESS.fetch_add(width.streams, Relaxed);
        Self(width.streams)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        IN_PROCESS.fetch_sub(self.0, Relaxed);
    }
}
