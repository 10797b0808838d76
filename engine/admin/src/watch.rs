//! Readings of the switch, with the memory that rates need.

use std::sync::{Mutex, MutexGuard};

use swml_control::Switch;

use crate::{
    report::{Rates, Status, Traffic},
    status, waiting,
};

/// Rates cover at least this many seconds.
const RATE_SPAN: f64 = 0.5;

pub struct Watch {
    pub switch: Switch,
    memory: Mutex<Memory>,
}

/// What the monitor counts, since the switch does not.
pub struct Tallies {
    /// By port.
    pub link_downs: Vec<u64>,
    pub lost_events: u64,
}

struct Memory {
    tallies: Tallies,
    /// Two earlier readings, at least [`RATE_SPAN`] apart.
    older: Status,
    newer: Status,
}

impl Watch {
    pub fn new(switch: Switch) -> Self {
        let tallies = Tallies { link_downs: vec![0; switch.port_names().len()], lost_events: 0 };
        let first = status::of(&switch.snapshot(false), &tallies);
        Self { switch, memory: Mutex::new(Memory { tallies, older: first.clone(), newer: first }) }
    }

    pub fn tally(&self, change: impl FnOnce(&mut Tallies)) {
        change(&mut self.memory().tallies);
    }

    pub fn status(&self) -> Status {
        let mut memory = self.memory();
        let snapshot = self.switch.snapshot(false);
        let mut status = status::of(&snapshot, &memory.tallies);
        date_drops(&mut status, &memory.newer);
        if status.uptime_seconds - memory.newer.uptime_seconds >= RATE_SPAN {
            memory.older = std::mem::replace(&mut memory.newer, status.clone());
        }
        add_rates(&mut status, &memory.older);
        waiting::diagnose(&mut status, &snapshot, self.switch.settings().stall_after);
        status
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().expect("a panic ends the process")
    }
}

fn date_drops(now: &mut Status, before: &Status) {
    let elapsed = now.uptime_seconds - before.uptime_seconds;
    for (drops, before) in now.drops.iter_mut().zip(&before.drops) {
        let last = before.last_seconds.map(|seconds| seconds + elapsed);
        drops.last_seconds = if drops.count > before.count { Some(0.0) } else { last };
    }
}

fn add_rates(now: &mut Status, before: &Status) {
    let elapsed = (now.uptime_seconds - before.uptime_seconds).max(f64::MIN_POSITIVE);
    let rate = |now: u64, before: u64| (now.saturating_sub(before) as f64 / elapsed).round() as u64;
    let rates = |now: Traffic, before: Option<Traffic>| {
        let before = before.unwrap_or_default();
        Rates {
            rx_packets_per_second: rate(now.rx_packets, before.rx_packets),
            tx_packets_per_second: rate(now.tx_packets, before.tx_packets),
            rx_bits_per_second: rate(now.rx_bytes, before.rx_bytes).saturating_mul(8),
            tx_bits_per_second: rate(now.tx_bytes, before.tx_bytes).saturating_mul(8),
        }
    };

    for (port, before) in now.ports.iter_mut().zip(&before.ports) {
        port.rates = rates(port.data.into(), Some(before.data.into()));
    }
    for (core, before) in now.cores.iter_mut().zip(&before.cores) {
        core.packets_per_second = rate(core.packets, before.packets);
        core.load = ((core.busy_seconds - before.busy_seconds) / elapsed).min(1.0);
    }
    for (drops, before) in now.drops.iter_mut().zip(&before.drops) {
        drops.per_second = rate(drops.count, before.count);
    }
    for job in &mut now.jobs {
        // A new run counts from zero.
        let same_run = before.jobs.iter().find(|earlier| earlier.run() == job.run());
        job.rates = rates(job.traffic, same_run.map(|earlier| earlier.traffic));
        for worker in now.workers.iter_mut().filter(|worker| worker.job == job.job) {
            let mut earlier = before.workers.iter().filter(|_| same_run.is_some());
            let earlier =
                earlier.find(|other| (other.job, other.rank) == (worker.job, worker.rank));
            worker.rates = rates(worker.traffic, earlier.map(|earlier| earlier.traffic));
        }
    }
}
