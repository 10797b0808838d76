//! The most that a rank can do: its payload, its window and its threads.

use std::{num::NonZero, thread};

use swml_proto::DescribeResponse;
use swml_wire::{MAX_WORKERS, native};
use swml_worker_core::Error;

use crate::{
    options::Options,
    sys::{networks, routes::Attachment},
};

/// Values in flight per core of the switch, or per thread. More only pushes them out of the CPU caches.
const WINDOW_BYTES: usize = 512 << 10;
/// The stock worker's window, which the switch's default ring is sized for.
const WINDOW_PACKETS: usize = 256;
/// This is about what one thread sends and receives.
const MEGABITS_PER_THREAD: usize = 12_500;
const MAX_BY_DEFAULT: usize = 8;

/// The most packets that this rank would have in flight, if its buffers were no limit.
pub fn window(
    options: &Options,
    switch: Option<&DescribeResponse>,
    payload: usize,
    threads: usize,
) -> usize {
    let mut per_core = (WINDOW_BYTES / payload).min(WINDOW_PACKETS);
    if threads > 1 {
        per_core = per_core.next_power_of_two();
    }
    let fitting = switch.map_or(per_core * threads, |switch| {
        let share_of_ring = switch.ring_size as usize / options.workers.min(MAX_WORKERS);
        (per_core * threads.max(switch.cores as usize))
            .min(share_of_ring)
            .min(switch.max_slots as usize)
    });
    options.window.unwrap_or(fitting.max(options.packets_per_message))
}

/// The payload of the native protocol, which fills `mtu` unless the options say otherwise.
pub fn payload(options: &Options, switch_mtu: usize, mtu: usize) -> Result<usize, Error> {
    let payload = options.payload.unwrap_or(native::payload_within(mtu).max(native::MIN_PAYLOAD));
    let limit = native::payload_within(switch_mtu);
    check_fit(payload, native::OVERHEAD, limit, mtu).map(|()| payload)
}

/// `limit` is the largest payload that the switch takes.
pub fn check_fit(payload: usize, overhead: usize, limit: usize, mtu: usize) -> Result<(), Error> {
    let needed = payload + overhead;
    let problem = if payload > limit {
        format!(
            "the switch takes payloads of at most {limit} B, not {payload} B: choose a smaller \
             one, or raise the switch's MTU to {needed}"
        )
    } else if needed > mtu {
        format!(
            "a payload of {payload} B needs an MTU of {needed}, and the path to the switch has \
             {mtu}: choose a smaller payload, or raise the MTU"
        )
    } else {
        return Ok(());
    };
    Err(Error::Invalid(problem))
}

/// What a rank offers, if it sends by `attachment`.
pub fn threads(options: &Options, attachment: &Attachment, has_daemon: bool) -> usize {
    options.threads.unwrap_or_else(|| {
        // Loopback leads to a meeting point on this host, but the sums leave by another interface.
        let is_local = attachment.interface.is_loopback && !has_daemon;
        let outward = if is_local { networks::outward() } else { Vec::new() };
        let link = networks::megabits_per_second(outward.first().unwrap_or(&attachment.interface));
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        filling(link / options.senders_on_host(), cpus)
    })
}

/// Half of the CPUs are left to the program.
fn filling(megabits: usize, cpus: usize) -> usize {
    (megabits / MEGABITS_PER_THREAD).min(cpus / 2).clamp(1, MAX_BY_DEFAULT)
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
}
