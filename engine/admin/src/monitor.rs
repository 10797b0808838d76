//! The thread that turns readings and notices into events and warnings.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use crossbeam_channel::{Receiver, Sender, select, tick};
use swml_control::{Diagnoses, Notice};
use swml_events::{Event, Publisher, Reading, Trap};
use swml_switch::Published;
use tracing::{info, warn};

use crate::{
    report::{JobLabel, LinkState, Status, label},
    reporter::Reporter,
    stock::StockWarnings,
};

/// The longest time between two looks for stalls. Rates depend on these readings too.
const CHECK_EVERY: Duration = Duration::from_millis(500);
/// A worker is told this many characters at most.
const MAX_DIAGNOSIS_LEN: usize = 2000;

/// Dropping it publishes a last reading, so that the events add up to the totals.
pub struct Monitor(Option<(Sender<()>, JoinHandle<()>)>);

impl Monitor {
    pub fn start(reporter: Arc<Reporter>, publisher: Publisher) -> io::Result<Self> {
        let (stop, stopped) = crossbeam_channel::bounded(0);
        let state = MonitorThread {
            published: vec![BTreeMap::new(); reporter.switch.port_names().len()],
            published_at: 0.0,
            is_fabric_up: false,
            stalled: BTreeSet::new(),
            stock_warnings: StockWarnings::default(),
            reporter,
            publisher,
        };
        let thread = thread::Builder::new().name("swml-monitor".into());
        Ok(Self(Some((stop, thread.spawn(move || state.run(&stopped))?))))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

struct MonitorThread {
    reporter: Arc<Reporter>,
    publisher: Publisher,
    /// For each port and each counter's name, what the events so far add up to.
    published: Vec<BTreeMap<&'static str, u64>>,
    published_at: f64,
    is_fabric_up: bool,
    /// The stalls that have been reported: the job, and whether it is in set-up.
    stalled: BTreeSet<(JobLabel, bool)>,
    stock_warnings: StockWarnings,
}

impl MonitorThread {
    fn run(mut self, stopped: &Receiver<()>) {
        let switch = self.reporter.switch.clone();
        let settings = switch.settings();
        let checks = tick(CHECK_EVERY.min(settings.stall_after / 2));
        let readings = tick(settings.event_interval);
        self.check();
        loop {
            select! {
                recv(stopped) -> _ => break,
                recv(switch.notices()) -> notice => notice.into_iter().for_each(|n| self.trap(n)),
                recv(checks) -> _ => self.check(),
                recv(readings) -> _ => self.publish_ports(),
            }
        }
        switch.notices().try_iter().for_each(|notice| self.trap(notice));
        self.check();
        self.publish_ports();
    }

    fn trap(&mut self, notice: Notice) {
        let trap = match notice {
            Notice::WorkerJoined { job, rank, ip } => {
                Trap::WorkerJoined { job: label(&job), rank: rank.into(), ip }
            }
            Notice::WorkerLeft { job, rank, ip, why, .. } => {
                Trap::WorkerLeft { job: label(&job), rank: rank.into(), ip, reason: why }
            }
            Notice::JobReplaced { job } => {
                self.forget_stalls(label(&job));
                Trap::JobReplaced { job: label(&job) }
            }
            Notice::JobEnded { job, .. } => return self.forget_stalls(label(&job)),
            Notice::Link { name, link: LinkState::Up, .. } => Trap::LinkUp { port: name },
            Notice::Link { port, name, link } => {
                self.reporter.count(|counts| counts.link_downs[usize::from(port)] += 1);
                self.is_fabric_up = false;
                Trap::LinkDown { port: name, vanished: link == LinkState::Gone }
            }
        };
        self.publisher.publish(Event::Trap(trap));
    }

    fn forget_stalls(&mut self, job: JobLabel) {
        // The set-up requests of a job without a name outlast its launches.
        if job.name.is_some() {
            self.stalled.remove(&(job.clone(), true));
        }
        self.stalled.remove(&(job, false));
    }

    fn publish_ports(&mut self) {
        let status = self.reporter.status();
        let interval_ns = ((status.uptime_seconds - self.published_at) * 1e9) as u64;
        self.published_at = status.uptime_seconds;
        for (port, published) in status.ports.iter().zip(&mut self.published) {
            let mut reading = |event: Published| {
                let counters = port.counters.list().filter(|counter| counter.published == event);
                let changes = counters.map(|counter| {
                    let so_far = published.entry(counter.name).or_default();
                    let change = counter.value.saturating_sub(*so_far);
                    *so_far += change;
                    (counter.name, change)
                });
                Reading { port: port.name.clone(), interval_ns, changes: changes.collect() }
            };
            self.publisher.publish(Event::PortData(reading(Published::PortData)));
            self.publisher.publish(Event::PortErrors(reading(Published::PortErrors)));
            self.publisher.publish(Event::PortWait(reading(Published::PortWait)));
        }
    }

    fn check(&mut self) {
        self.reporter.count(|counts| counts.lost_events = self.publisher.lost());
        let status = self.reporter.status();
        if !self.is_fabric_up && status.ports.iter().all(|port| port.link == LinkState::Up) {
            self.is_fabric_up = true;
            self.publisher.publish(Event::FabricUp { ports: status.ports.len() });
        }
        self.reporter.switch.post_diagnoses(diagnoses(&status));
        self.report_stalls(&status);
        self.stock_warnings.check(&status);
    }

    fn report_stalls(&mut self, status: &Status) {
        let mut stalled = BTreeSet::new();
        for waiting in status.all_waiting().filter(|waiting| waiting.stalled) {
            let job = waiting.job.clone();
            let stall = (job.clone(), waiting.in_setup);
            stalled.insert(stall.clone());
            if !self.stalled.remove(&stall) {
                let (cause, missing_ranks) =
                    (waiting.sentences().join(" "), &waiting.missing_ranks);
                warn!(job = job.port, name = job.name, ?missing_ranks, "{cause}");
                let trap = Trap::JobStalled { job, missing_ranks: missing_ranks.clone(), cause };
                self.publisher.publish(Event::Trap(trap));
            }
        }
        for (job, _) in std::mem::replace(&mut self.stalled, stalled) {
            info!(job = job.port, name = job.name, "the job no longer waits");
        }
    }
}

fn diagnoses(status: &Status) -> Diagnoses {
    let mut diagnoses = Diagnoses::new();
    // A healthy job has unfinished slots too, for an instant.
    let is_notable = |seconds| seconds >= CHECK_EVERY.as_secs_f64() / 2.0;
    // The set-up comes last, and wins: its workers are alive, and an earlier launch's may not be.
    for waiting in status.all_waiting().filter(|it| it.stalled || is_notable(it.waiting_seconds)) {
        let text = waiting.sentences().join(" ");
        diagnoses.insert(waiting.id, text.chars().take(MAX_DIAGNOSIS_LEN).collect());
    }
    diagnoses
}
