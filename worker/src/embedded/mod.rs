//! What the ranks of a job do for themselves when it embeds shares.
//!
//! Ranks that share a kernel and a network namespace are a *host*. Its lowest rank is its *leader*,
//! and the others are *followers*. The leader reduces the host's values as it sends them, and runs
//! the host's share. Without a daemon, rank 0 also runs the place where the ranks meet.

mod follower;
mod leader;
mod link;
mod meeting_point;
mod server;
mod share;
mod values;

use std::{fs, os::unix::fs::MetadataExt};

pub use follower::FollowerEngine;
pub use leader::Followers;
pub use link::HostKey;
pub use meeting_point::MeetingPoint;
pub use server::JOB;
pub use share::EmbeddedShare;
pub use values::HostValues;

use crate::{Error, error::failed_to};

/// A number that two threads have in common if they can reach each other's abstract sockets.
pub fn host_id() -> Result<u64, Error> {
    let read = || -> std::io::Result<_> {
        let boot = fs::read("/proc/sys/kernel/random/boot_id")?;
        let namespace = fs::metadata("/proc/thread-self/ns/net")?.ino();
        let [low, high] = [&boot[..], &boot[boot.len() / 2..]].map(crc32fast::hash);
        Ok((u64::from(high) << 32 | u64::from(low)) ^ namespace)
    };
    read().map_err(failed_to("tell from /proc which ranks share this host"))
}
