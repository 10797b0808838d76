//! The thread that runs the Connection Manager, watches links, and ages jobs and MACs.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use swml_io::Link;
use swml_switch::MacTable;

use crate::{Notice, Switch, switch::State};

const LINK_CHECK_EVERY: Duration = Duration::from_millis(100);
const EXPIRY_CHECK_EVERY: Duration = Duration::from_millis(500);

pub(crate) struct Steward {
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Steward {
    pub fn start(switch: Switch) -> io::Result<Self> {
        let is_stopping = Arc::new(AtomicBool::new(false));
        let flag = is_stopping.clone();
        let thread = thread::Builder::new()
            .name("swml-steward".into())
            .spawn(move || run(&switch, &flag))?;
        Ok(Self { is_stopping, thread: Some(thread) })
    }
}

impl Drop for Steward {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

struct Timer {
    period: Duration,
    next: Instant,
}

impl Timer {
    fn new(period: Duration) -> Self {
        Self { period, next: Instant::now() }
    }

    fn is_due(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next;
        if is_due {
            self.next = now + self.period;
        }
        is_due
    }
}

fn run(switch: &Switch, is_stopping: &AtomicBool) {
    let settings = switch.settings();
    let mut links = Timer::new(LINK_CHECK_EVERY);
    let mut expiry = Timer::new(EXPIRY_CHECK_EVERY);
    let mut ageing = Timer::new(settings.mac_ageing / MacTable::MAX_AGE.into());
    let mut wake_at = Instant::now();
    while !is_stopping.load(Relaxed) {
        let frame =
            switch.dataplane().punted().pop(wake_at.saturating_duration_since(Instant::now()));
        let now = Instant::now();
        wake_at = switch.change(|state| {
            if let Some(frame) = frame {
                match state.cm.receive(now, frame.port, frame.bytes(), &mut state.jobs) {
                    Ok(answers) => switch.send(answers),
                    Err(cause) => {
                        tracing::debug!("ignored a frame for the Connection Manager: {cause}")
                    }
                }
            }
            switch.send(state.cm.tick(now, &mut state.jobs));
            if links.is_due(now) {
                check_links(switch, state);
            }
            if let Some(limit) = settings.job_expiry.filter(|_| expiry.is_due(now)) {
                state.jobs.expire(limit);
            }
            if ageing.is_due(now) {
                switch.0.mac_table.age();
            }
            state.cm.next_deadline().map_or(links.next, |deadline| deadline.min(links.next))
        });
    }
    switch.send(switch.state().cm.disconnect_all(Instant::now(), "the switch is stopping"));
}

fn check_links(switch: &Switch, state: &mut State) {
    for ((port, info), (device, known)) in (0..).zip(switch.ports()).zip(&mut state.devices) {
        let before = std::mem::replace(known, device.status()).link;
        let link = known.link;
        // Frames left in its ring can make a core take a dead port for up again.
        if link != before || link != Link::Up {
            switch.dataplane().run_on_each((port, link == Link::Up), |(port, is_up), core| {
                core.set_link(*port, *is_up);
            });
        }
        if link != before {
            state.jobs.notices.post(Notice::Link { port, name: info.name.clone(), link });
        }
    }
}
