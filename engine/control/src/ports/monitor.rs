//! Keeps the ports working while the host changes under them.
//!
//! It tells the cores of links, follows addresses, and opens a port again when it has stopped
//! sending, when its interface has changed in a way that its buffers or sockets cannot follow, and
//! when its interface has been deleted. Opening can take seconds, so the state is unlocked for it.

use std::{
    io, iter, thread,
    time::{Duration, Instant},
};

use swml_cores::PortLane;
use swml_io::{
    LinkState, OpenError,
    interfaces::{InterfaceChanges, Interfaces},
};
use swml_switch::PortId;
use tracing::{error, info, warn};

use crate::{
    Notice, Switch,
    background::{Background, Timer},
    ports::{
        port,
        tx_watchdog::{TxHealth, TxWatchdog},
    },
    privileges::with_capabilities,
};

const LINK_CHECK_EVERY: Duration = Duration::from_millis(100);
const PORT_CHECK_EVERY: Duration = Duration::from_millis(500);
const REOPEN_RETRY_EVERY: Duration = Duration::from_secs(1);
/// How long a port stays stalled before it is reset. A reset can take a NIC's link down, so the
/// wait doubles each time that one does not help.
const FIRST_RESET_DELAY: Duration = Duration::from_secs(2);
const MAX_RESET_DELAY: Duration = Duration::from_secs(60);

pub(crate) fn start(switch: Switch) -> io::Result<Background> {
    let mut changes = InterfaceChanges::subscribe()?;
    let watch = |id| PortWatch::new(switch.clone(), id as PortId);
    let mut ports: Vec<_> = (0..switch.port_names().len()).map(watch).collect();
    Background::start("swml-ports", move |is_stopping| {
        let mut checks = Timer::new(PORT_CHECK_EVERY);
        // The host may have changed between the opening of the ports and the subscription.
        let mut has_changed = true;
        while !is_stopping() {
            has_changed |= changes.take();
            ports.iter().for_each(PortWatch::check_link);
            if has_changed {
                follow_host(&switch);
            }
            if checks.is_due(Instant::now()) || has_changed {
                ports.iter_mut().for_each(PortWatch::check);
            }
            has_changed = false;
            thread::sleep(LINK_CHECK_EVERY);
        }
    })
}

fn follow_host(switch: &Switch) {
    match Interfaces::read().map(|interfaces| switch.follow(&interfaces)) {
        Ok(Ok(())) => {}
        Ok(Err(cause)) => warn!("the daemon cannot follow its interface's address: {cause}"),
        Err(cause) => warn!("cannot list the interfaces: {cause}"),
    }
}

struct PortWatch {
    switch: Switch,
    id: PortId,
    /// Each core's lane has a watchdog of its own.
    watchdogs: Vec<TxWatchdog>,
    /// When to reset it, if it is still stalled then.
    reset_at: Option<Instant>,
    reset_delay: Duration,
    /// While it is closed, when to try again.
    retry_at: Option<Instant>,
}

impl PortWatch {
    fn new(switch: Switch, id: PortId) -> Self {
        let watchdogs = vec![TxWatchdog::default(); switch.cpus().len()];
        Self {
            switch,
            id,
            watchdogs,
            reset_at: None,
            reset_delay: FIRST_RESET_DELAY,
            retry_at: None,
        }
    }

    fn name(&self) -> String {
        self.with_port(|port| port.info.name.clone())
    }

    fn with_port<T>(&self, action: impl FnOnce(&mut port::SwitchPort) -> T) -> T {
        action(&mut self.switch.state().ports[usize::from(self.id)])
    }

    fn check_link(&self) {
        let (before, link) = self.with_port(|port| {
            let link = port.status().link;
            (std::mem::replace(&mut port.link, link), link)
        });
        // Frames left in its ring can make a core take a dead port for up again.
        if link != before || link != LinkState::Up {
            self.switch.dataplane().run_on_each(
                (self.id, link == LinkState::Up),
                |(port, is_up), core| {
                    core.set_link(*port, *is_up);
                },
            );
        }
        if link != before {
            let notice = Notice::Link { port: self.id, name: self.name(), link };
            self.switch.state().jobs.notices.post(notice);
        }
    }

    fn check(&mut self) {
        let now = Instant::now();
        match (self.retry_at, self.with_port(|port| port.link)) {
            (Some(retry_at), _) if now < retry_at => {}
            (Some(_), _) | (None, LinkState::Gone) => self.reopen(),
            (None, LinkState::Down) => {
                self.watchdogs.fill(TxWatchdog::default());
                self.clear_stall();
            }
            (None, LinkState::Up) => {
                let change = self.with_port(|port| port.device.as_mut()?.outdated_by());
                if let Some(change) = change {
                    info!("opening port {} again, since {change}", self.name());
                    self.reopen();
                } else {
                    self.check_sending(now);
                }
            }
        }
    }

    fn check_sending(&mut self, now: Instant) {
        let states = (self.id, Vec::with_capacity(self.watchdogs.len()));
        let (_, states) = self.switch.dataplane().run_on_each(states, |(port, states), core| {
            states.push(core.tx_state(*port));
        });
        let lanes = iter::zip(&mut self.watchdogs, states);
        let worst = lanes.filter_map(|(watchdog, state)| Some(watchdog.check(state?, now))).max();
        match worst.unwrap_or(TxHealth::Sending) {
            TxHealth::Sending => self.clear_stall(),
            TxHealth::Suspect => {}
            TxHealth::Stalled(held) => {
                if self.reset_at.is_none() {
                    self.set_fault(stall_text(&self.name(), held));
                }
                if now >= *self.reset_at.get_or_insert(now + self.reset_delay) {
                    warn!("resetting port {}, which has stopped sending", self.name());
                    self.reset_delay = (2 * self.reset_delay).min(MAX_RESET_DELAY);
                    self.reset_at = Some(now + self.reset_delay);
                    self.reopen();
                }
            }
        }
    }

    fn clear_stall(&mut self) {
        self.reset_delay = FIRST_RESET_DELAY;
        if self.reset_at.take().is_some() {
            info!("port {} is no longer stalled", self.name());
            self.with_port(|port| port.fault = None);
        }
    }

    fn set_fault(&self, fault: String) {
        if self.with_port(|port| port.fault.replace(fault.clone())).as_ref() != Some(&fault) {
            error!("{fault}");
        }
    }

    fn reopen(&mut self) {
        let dataplane = self.switch.dataplane();
        let interfaces = Interfaces::read().ok();
        dataplane.replace_lanes(self.id, iter::repeat_with(PortLane::closed));
        let (mut device, options) =
            self.with_port(|port| (port.take_device(), port.current_options(interfaces.as_ref())));
        let outcome = with_capabilities(|| port::reopen(&mut device, &options));
        let outcome = outcome.and_then(|(info, lanes)| {
            let lanes = lanes.into_iter().map(|lane| PortLane::new(lane, info.max_frame()));
            let failed = |cause| OpenError::System { action: "watch its sockets", cause };
            Ok((lanes.collect::<io::Result<Vec<_>>>().map_err(failed)?, info))
        });
        self.with_port(|port| device.into_iter().for_each(|device| port.put_device(device)));

        let was_closed = self.retry_at.take().is_some();
        match outcome {
            Ok((lanes, info)) => {
                dataplane.replace_lanes(self.id, lanes);
                self.watchdogs.iter_mut().for_each(TxWatchdog::restart);
                self.switch.adopt(self.id, info, &options.filter);
                if was_closed {
                    self.with_port(|port| port.fault = None);
                    self.reset_at = None;
                }
            }
            Err(cause) => {
                self.retry_at = Some(Instant::now() + REOPEN_RETRY_EVERY);
                if matches!(cause, OpenError::NoInterface { .. }) {
                    self.with_port(|port| port.stay_closed(LinkState::Gone));
                } else {
                    self.with_port(|port| port.stay_closed(LinkState::Down));
                    self.set_fault(format!("port {} is closed: {cause}", self.name()));
                }
            }
        }
    }
}

fn stall_text(name: &str, held: usize) -> String {
    let cause = match held {
        0 => "the interface refuses every frame. Check the MTU and the routes of its link".into(),
        _ => format!(
            "the device holds {held} frames and completes none. Look for pause frames with \
             `ethtool -S`, and for the driver's errors with `dmesg`"
        ),
    };
    format!("port {name} has stopped sending: {cause}")
}
