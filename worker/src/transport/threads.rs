//! The most threads that a rank can afford. The job measures how many of them help.

use swml_worker_core::{Error, membership::Agreement};

use crate::{
    options::Options,
    sys::{allowance, launcher::Launch},
};

/// This many fill a link of 100 Gbit/s.
const MAX_BY_DEFAULT: usize = 8;
/// A thread needs about this many descriptors besides a socket for each share.
const DESCRIPTORS_PER_THREAD: usize = 8;

/// What a rank offers.
pub fn most(options: &Options) -> usize {
    options.threads.unwrap_or_else(|| affordable(options, 1))
}

/// Fails unless a rank can afford to go from `threads` to those of `next`. It may know more of its
/// host by now than when it offered, and its quota may have changed.
pub fn check(options: &Options, threads: usize, next: &Agreement) -> Result<(), Error> {
    let descriptors = next.threads * (DESCRIPTORS_PER_THREAD + next.shares.len());
    if next.threads < threads {
        Ok(())
    } else if next.threads > affordable(options, next.local_ranks.len()) {
        Err(Error::Invalid("this rank has too few CPUs".into()))
    } else if descriptors > allowance::spare_descriptors() {
        Err(Error::Invalid("the process has too few file descriptors left".into()))
    } else {
        Ok(())
    }
}

/// Half of a rank's CPUs are left to the program.
fn affordable(options: &Options, known_on_host: usize) -> usize {
    let ranks = Launch::of_this_process().ranks_on_host().unwrap_or(1).max(known_on_host);
    let cpus = options.cpus_of_host.map_or_else(|| allowance::cpus(ranks), |cpus| cpus / ranks);
    (cpus / 2).clamp(1, MAX_BY_DEFAULT)
}
