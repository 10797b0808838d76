//! Makes the [`Status`], and remembers earlier ones in order to work out rates.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
};

use swml_control::Switch;
use swml_switch::Nanos;

use crate::{
    report::{JobState, LinkState, Rates, Status, Traffic, Worker},
    status::{self, MonitorCounts},
    waiting,
};

/// Rates cover at least this many seconds.
const RATE_SPAN: f64 = 0.5;
/// A job without data for this many seconds is idle.
const IDLE_AFTER: f64 = 1.0;

pub struct Reporter {
    pub switch: Switch,
    history: Mutex<History>,
}

struct History {
    counts: MonitorCounts,
    /// When each port was first seen to be unable to send, if it is.
    outages: Vec<Option<Nanos>>,
    /// Two earlier statuses, at least [`RATE_SPAN`] apart.
    older: Status,
    newer: Status,
}

impl Reporter {
    pub fn new(switch: Switch) -> Self {
        let counts =
            MonitorCounts { link_downs: vec![0; switch.port_names().len()], lost_events: 0 };
        let first = status::of(&switch.snapshot(), &counts);
        let outages = vec![None; first.ports.len()];
        Self {
            switch,
            history: Mutex::new(History { counts, outages, older: first.clone(), newer: first }),
        }
    }

    pub fn count(&self, change: impl FnOnce(&mut MonitorCounts)) {
        change(&mut self.history().counts);
    }

    pub fn status(&self) -> Status {
        let mut history = self.history();
        let snapshot = self.switch.snapshot();
        let mut status = status::of(&snapshot, &history.counts);
        date_drops(&mut status, &history.newer);
        date_data(&mut status, &history.newer);
        if status.uptime_seconds - history.newer.uptime_seconds >= RATE_SPAN {
            history.older = std::mem::replace(&mut history.newer, status.clone());
        }
        add_rates(&mut status, &history.older);
        for (since, port) in history.outages.iter_mut().zip(&status.ports) {
            let is_out = port.link != LinkState::Up || port.fault.is_some();
            *since = is_out.then(|| since.unwrap_or(snapshot.time));
        }
        waiting::diagnose(
            &mut status,
            &snapshot,
            &history.outages,
            self.switch.settings().stall_after,
        );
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

/// Fills in how long ago each rank last sent data, and so which jobs are active. The cores note
/// only the time of its last frame, and a rank that waits keeps sending queries.
fn date_data(now: &mut Status, before: &Status) {
    let elapsed = now.uptime_seconds - before.uptime_seconds;
    let earlier: BTreeMap<_, _> = before.launches().map(|(job, its)| (job.launch(), its)).collect();
    for (job, workers) in now.launches_mut() {
        let earlier = earlier.get(&job.launch()).copied().unwrap_or_default();
        for worker in workers {
            let packets = worker.traffic.rx_packets;
            let same = find(earlier, worker.rank).filter(|it| it.traffic.rx_packets == packets);
            worker.last_data_seconds = match same {
                Some(same) => same.last_data_seconds.map(|seconds| seconds + elapsed),
                None => worker.last_heard_seconds.filter(|_| packets > 0),
            };
            if job.state == JobState::Idle
                && worker.last_data_seconds.is_some_and(|seconds| seconds < IDLE_AFTER)
            {
                job.state = JobState::Active;
            }
        }
    }
}

fn find(workers: &[Worker], rank: usize) -> Option<&Worker> {
    workers.binary_search_by_key(&rank, |worker| worker.rank).ok().map(|at| &workers[at])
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
    let earlier: BTreeMap<_, _> = before.launches().map(|it| (it.0.launch(), it)).collect();
    for (job, workers) in now.launches_mut() {
        // A new launch counts from zero.
        let same_launch = earlier.get(&job.launch());
        job.rates = rates(job.traffic, same_launch.map(|(earlier, _)| earlier.traffic));
        for worker in workers {
            let earlier = same_launch.and_then(|(_, earlier)| find(earlier, worker.rank));
            worker.rates = rates(worker.traffic, earlier.map(|earlier| earlier.traffic));
        }
    }
}
