//! How many threads a rank sends with, and how they divide a window.

use std::{num::NonZero, thread};

use swml_io::ethtool::Ethtool;

use crate::{Error, Options, host::Attachment};

/// This is about what one thread sends and receives.
const MEGABITS_PER_THREAD: usize = 12_500;
const MAX_BY_DEFAULT: usize = 8;
/// With fewer slots than this, a thread would spend its time on system calls.
const LEAST_SLOTS: usize = 8;
/// Each thread has a socket for each share, and a process often has only 1,024 descriptors.
const MAX_PATHS: usize = 256;
/// This many threads fill a port of 400 Gbit/s. More would only overflow its queue, since each keeps
/// a packet in flight.
const THREADS_PER_SHARE: usize = 32;

/// What a rank offers, if it sends by `attachment`.
pub fn wanted(options: &Options, attachment: &Attachment) -> Result<usize, Error> {
    Ok(options.chosen_threads()?.unwrap_or_else(|| {
        let ethtool = Ethtool::open(&attachment.interface.name).ok();
        let link = ethtool.and_then(|it| it.megabits_per_second()).unwrap_or(0) as usize;
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        filling(link / options.senders_on_host(), cpus)
    }))
}

/// Half of the CPUs are left to the program.
fn filling(megabits: usize, cpus: usize) -> usize {
    (megabits / MEGABITS_PER_THREAD).min(cpus / 2).clamp(1, MAX_BY_DEFAULT)
}

/// How many of the `agreed` threads a job uses. All ranks have the same arguments.
pub fn usable(agreed: usize, least_window: usize, senders: usize, shares: usize) -> usize {
    let filling_the_shares = THREADS_PER_SHARE * shares / senders;
    agreed.min(least_window / LEAST_SLOTS).min(MAX_PATHS / shares).min(filling_the_shares).max(1)
}

/// The slots of each thread. As a power of two, they never straddle a stripe of the switch.
pub fn slots_each(window: usize, threads: usize) -> usize {
    if threads == 1 { window } else { 1 << (window / threads).ilog2() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_there_are_threads_for_the_link_on_half_of_the_cpus() {
        let links = [0, 10_000, 25_000, 40_000, 100_000, 400_000];
        assert_eq!(links.map(|link| filling(link, 64)), [1, 1, 2, 3, 8, 8]);
        assert_eq!([1, 2, 4, 12].map(|cpus| filling(100_000, cpus)), [1, 1, 2, 6]);
    }

    #[test]
    fn many_senders_to_few_shares_have_fewer_threads() {
        assert_eq!([2, 8, 16, 32, 128].map(|senders| usable(8, 1024, senders, 1)), [8, 4, 2, 1, 1]);
        assert_eq!([2, 8, 32, 128].map(|shares| usable(8, 1024, 32, shares)), [2, 8, 8, 2]);
    }
}
