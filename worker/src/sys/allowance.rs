//! How many CPUs and file descriptors a rank may use.

use std::{fs, num::NonZero, thread};

use nix::{
    sched::{sched_getaffinity, sched_setaffinity},
    sys::resource::{Resource, getrlimit},
    unistd::{Pid, getppid},
};

/// The CPUs of one of a host's `ranks`.
///
/// Ranks that are bound to CPUs of their own have those, and others share their launcher's. Either
/// way they share the cgroup's quota.
pub fn cpus(ranks: usize) -> usize {
    let own = available();
    if ranks == 1 { own } else { own.min(of_launcher().unwrap_or(own) / ranks) }
}

/// The least of this thread's affinity and the quotas of its cgroups, v1 or v2.
fn available() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

/// The standard library tells a quota only together with an affinity, so a thread borrows that.
fn of_launcher() -> Option<usize> {
    let affinity = sched_getaffinity(getppid()).ok()?;
    let ask = move || sched_setaffinity(Pid::from_raw(0), &affinity).ok().map(|()| available());
    thread::Builder::new().spawn(ask).ok()?.join().ok()?
}

/// How many more descriptors the process can open before it has used half of its limit.
pub fn spare_descriptors() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft as usize);
    (limit / 2).saturating_sub(fs::read_dir("/proc/self/fd").map_or(0, Iterator::count))
}

#[cfg(test)]
mod tests {
    use nix::sched::{CpuSet, sched_getcpu};

    use super::*;

    #[test]
    fn ranks_share_their_launchers_cpus_unless_each_has_its_own() {
        let all = available();
        assert_eq!([1, 2, all + 1].map(cpus), [all, all / 2, 0]);
        let mut one = CpuSet::new();
        one.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &one).unwrap();
        assert_eq!([1, all, all + 1].map(cpus), [1, 1, 0]);
    }
}
