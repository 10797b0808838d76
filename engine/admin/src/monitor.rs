//! The thread that turns readings and notices into events and warnings.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use crossbeam_channel::{Receiver, Sender, select, tick};
use swml_control::Notice;
use swml_events::{Event, Publisher, Reading, Trap};
use swml_switch::Published;
use tracing::{info, warn};

use crate::{
    report::{LinkState, Status},
    reporter::Reporter,
};

/// The longest time between two looks for stalls. Rates depend on these readings too.
const CHECK_EVERY: Duration = Duration::from_millis(500);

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
            warned_launches: BTreeSet::new(),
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
    stalled: BTreeSet<(u16, bool)>,
    /// The launches whose stock workers have been seen to retransmit.
    warned_launches: BTreeSet<(u16, u64)>,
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
                Trap::WorkerJoined { job, rank: rank.into(), ip }
            }
            Notice::WorkerLeft { job, rank, ip, .. } => {
                Trap::WorkerLeft { job, rank: rank.into(), ip }
            }
            Notice::JobReplaced { job } => {
                self.forget_stalls(job);
                Trap::JobReplaced { job }
            }
            Notice::JobEnded { job, .. } => return self.forget_stalls(job),
            Notice::Link { name, link: LinkState::Up, .. } => Trap::LinkUp { port: name },
            Notice::Link { port, name, link } => {
                self.reporter.count(|counts| counts.link_downs[usize::from(port)] += 1);
                self.is_fabric_up = false;
                Trap::LinkDown { port: name, vanished: link == LinkState::Gone }
            }
        };
        self.publisher.publish(Event::Trap(trap));
    }

    fn forget_stalls(&mut self, job: u16) {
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
        self.report_stalls(&status);
        self.warn_of_retransmissions(&status);
    }

    fn report_stalls(&mut self, status: &Status) {
        let mut stalled = BTreeSet::new();
        for waiting in status.all_waiting().filter(|waiting| waiting.stalled) {
            let (job, stall) = (waiting.job, (waiting.job, waiting.unfinished_slots == 0));
            stalled.insert(stall);
            if !self.stalled.remove(&stall) {
                let (cause, missing_ranks) =
                    (waiting.sentences().join(" "), &waiting.missing_ranks);
                warn!(job, ?missing_ranks, "{cause}");
                let trap = Trap::JobStalled { job, missing_ranks: missing_ranks.clone(), cause };
                self.publisher.publish(Event::Trap(trap));
            }
        }
        for (job, _) in std::mem::replace(&mut self.stalled, stalled) {
            info!(job, "the job no longer waits");
        }
    }

    fn warn_of_retransmissions(&mut self, status: &Status) {
        self.warned_launches.retain(|&launch| status.jobs.iter().any(|job| job.launch() == launch));
        for job in &status.jobs {
            let mut workers = status.workers.iter().filter(|worker| worker.job == job.job);
            if let Some(worker) = workers.find(|worker| worker.stock && worker.retransmissions > 0)
                && self.warned_launches.insert(job.launch())
            {
                warn!(
                    job = job.job,
                    rank = worker.rank,
                    "a stock UDP worker has retransmitted, so its results are at risk: it takes a \
                     duplicate reply for progress. Raise `timeout` in its switchml.cfg above the \
                     longest wait for another rank, and find any loss with `swml show drops`. \
                     --resend-holdoff MS keeps most duplicates from it"
                );
            }
        }
    }
}
