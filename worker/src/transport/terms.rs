//! The most that a rank can do: its payload and its window.

use std::net::IpAddr;

use swml_proto::DescribeResponse;
use swml_wire::{MAX_SLOTS, MAX_WORKERS, native};
use swml_worker_core::Error;

use crate::options::Options;

/// Values in flight per core of the switch, or per thread. More only pushes them out of the CPU caches.
const WINDOW_BYTES: usize = 512 << 10;
/// The stock worker's window, which the switch's default ring is sized for.
const WINDOW_PACKETS: usize = 256;
/// This is 10 Gbit/s for 5 ms, and about what a daemon has room for with two ranks.
const LONG_PATH_BYTES: usize = 6 << 20;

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

/// The most that a long path may have in flight. The daemon cuts that to a job's memory.
pub fn slots(options: &Options, payload: usize) -> usize {
    options.window.unwrap_or((LONG_PATH_BYTES / payload).min(MAX_SLOTS))
}

/// The payload of the native protocol, which fills `mtu` on the way `to` a share unless the options
/// say otherwise.
pub fn payload(
    options: &Options,
    to: IpAddr,
    switch_mtu: usize,
    mtu: usize,
) -> Result<usize, Error> {
    let payload =
        options.payload.unwrap_or(native::payload_towards(to, mtu).max(native::MIN_PAYLOAD));
    let limit = native::payload_towards(to, switch_mtu);
    check_fit(payload, native::overhead(to), limit, mtu).map(|()| payload)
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
