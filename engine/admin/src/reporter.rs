//! Makes the [`Status`], and remembers earlier ones in order to work out rates.

use std::sync::{Mutex, MutexGuard};

use swml_control::Switch;

use crate::{
    report::{Rates, Status, Traffic},
    status::{self, MonitorCounts},
    waiting,
};

/// Rates cover at least this many seconds.
const RATE_SPAN: f64 = 0.5;

pub struct Reporter {
    pub switch: Switch,
    history: Mutex<History>,
}

struct History {
    counts: MonitorCounts,
    /// Two earlier statuses, at least [`RATE_SPAN`] apart.
    older: Status,
    newer: Status,
}

impl Reporter {
    pub fn new(switch: Switch) -> Self {
        let counts =
            MonitorCounts { link_downs: vec![0; switch.port_names().len()], lost_events: 0 };
        let first = status::of(&switch.snapshot(false), &counts);
        Self { switch, history: Mutex::new(History { counts, older: first.clone(), newer: first }) }
    }

    pub fn count(&self, change: impl FnOnce(&mut MonitorCounts)) {
        change(&mut self.history().counts);
    }

    pub fn status(&self) -> Status {
        let mut history = self.history();
        let snapshot = self.switch.snapshot(false);
        let mut status = status::of(&snapshot, &history.counts);
        date_drops(&mut status, &history.newer);
        if status.uptime_seconds - history.newer.uptime_seconds >= RATE_SPAN {
            history.older = std::mem::replace(&mut history.newer, status.clone());
        }
        add_rates(&mut status, &history.older);
        waiting::diagnose(&mut status, &snapshot, self.switch.settings().stall_after);
        status
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().expect("a panic ends the process")
    }
}

/// Fills in how long ago each reason's count last rose.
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
        port.rates = rates(port.counters.into(), Some(before.counters.into()));
    }
    for (core, before) in now.cores.iter_mut().zip(&before.cores) {
        core.packets_per_second = rate(core.counters.packets, before.counters.packets);
        core.load = ((core.busy_seconds - before.busy_seconds) / elapsed).min(1.0);
    }
    for (drops, before) in now.drops.iter_mut().zip(&before.drops) {
        drops.per_second = rate(drops.count, before.count);
    }
    for job in &mut now.jobs {
        // A new launch counts from zero.
        let same_launch = before.jobs.iter().find(|earlier| earlier.launch() == job.launch());
        job.rates = rates(job.traffic, same_launch.map(|earlier| earlier.traffic));
        for worker in now.workers.iter_mut().filter(|worker| worker.job == job.job) {
            let mut earlier = before.workers.iter().filter(|_| same_launch.is_some());
            let earlier =
                earlier.find(|other| (other.job, other.rank) == (worker.job, worker.rank));
            worker.rates = rates(worker.traffic, earlier.map(|earlier| earlier.traffic));
        }
    }
}
