//! The thread that runs the Connection Manager, and ages jobs and MACs.

use std::{
    io,
    time::{Duration, Instant},
};

use swml_switch::MacTable;

use crate::{
    Switch,
    background::{Background, Timer},
};

/// How soon the thread notices that a timer is due, or that it should stop.
const WAKE_EVERY: Duration = Duration::from_millis(100);
const EXPIRY_CHECK_EVERY: Duration = Duration::from_millis(500);

pub(crate) fn start(switch: Switch) -> io::Result<Background> {
    Background::start("swml-housekeep", move |is_stopping| run(&switch, is_stopping))
}

fn run(switch: &Switch, is_stopping: &dyn Fn() -> bool) {
    let settings = switch.settings();
    let mut expiry = Timer::new(EXPIRY_CHECK_EVERY);
    let mut ageing = Timer::new(settings.mac_ageing / MacTable::MAX_AGE.into());
    let mut wake_at = Instant::now();
    while !is_stopping() {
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
            warn_of_misplaced_macs(switch);
            if let Some(limit) = settings.job_expiry.filter(|_| expiry.is_due(now)) {
                state.jobs.expire(limit);
            }
            if ageing.is_due(now) {
                switch.0.mac_table.age();
            }
            state.cm.next_deadline().into_iter().fold(now + WAKE_EVERY, Instant::min)
        });
    }
    switch.send(switch.state().cm.disconnect_all(Instant::now(), "the daemon is stopping"));
}

fn warn_of_misplaced_macs(switch: &Switch) {
    for (mac, configured, heard_on) in switch.0.mac_table.newly_misplaced() {
        let [configured, heard_on] =
            [configured, heard_on].map(|port| &switch.port_names()[usize::from(port)]);
        tracing::warn!(
            "{mac} is configured on {configured} but heard on {heard_on}, so frames that are \
             forwarded to it go astray: move its cable, or correct --static-mac or --ports, whose \
             entries follow the order of --interface"
        );
    }
}
