//! The running switch: the state that the controller's threads share, and its commands.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use crossbeam_channel::Receiver;
use swml_cm::{ConnectionManager, Outgoing};
use swml_config::Settings;
use swml_cores::{Dataplane, Loss};
use swml_switch::{Address, JobId, MacTable, PortId};

use crate::{
    Notice,
    addressing::{AddressPlan, Addressing},
    jobs::Jobs,
    port::SwitchPort,
    rendezvous::Rendezvous,
};

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("there is no job {job}: jobs are named by their controller ports, {known:?}")]
    NoSuchJob { job: u16, known: Vec<u16> },
    #[error("{0} cannot be the switch's address: give a unicast MAC and IP")]
    BadAddress(String),
    #[error("port {port} cannot take that address: {cause}")]
    Port { port: String, cause: io::Error },
    #[error("cannot list the interfaces: {0}")]
    Host(io::Error),
}

/// A handle to the running switch. Its methods block for a few bursts of each core.
#[derive(Clone)]
pub struct Switch(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub settings: Settings,
    pub cpus: Vec<usize>,
    pub port_names: Vec<String>,
    pub host_port: Option<PortId>,
    pub job_ports: Vec<u16>,
    pub mac_table: Arc<MacTable>,
    /// The set-up calls of each job.
    pub rendezvous: Vec<Rendezvous>,
    pub notices: Receiver<Notice>,
    // This comes before `state`, so that the cores stop before their devices close.
    pub dataplane: Arc<Dataplane>,
    pub state: Mutex<State>,
}

pub(crate) struct State {
    pub addressing: Addressing,
    pub plan: AddressPlan,
    pub loss: Loss,
    pub jobs: Jobs,
    pub cm: ConnectionManager,
    /// The ports, by [`PortId`].
    pub ports: Vec<SwitchPort>,
}

impl Switch {
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// The names that the ports had at the start, by [`PortId`]. The host port, if there is one, is the last.
    pub fn port_names(&self) -> &[String] {
        &self.0.port_names
    }

    /// The CPU of each core.
    pub fn cpus(&self) -> &[usize] {
        &self.0.cpus
    }

    /// The cores, which have the clock and can be given captures and observers.
    pub fn dataplane(&self) -> &Dataplane {
        &self.0.dataplane
    }

    /// Each notice goes to one reader.
    pub fn notices(&self) -> &Receiver<Notice> {
        &self.0.notices
    }

    pub fn address(&self) -> Address {
        self.state().plan.address
    }

    /// The job whose controller listens on port `job`.
    pub fn job_id(&self, job: u16) -> Result<JobId, CommandError> {
        let id = self.state().jobs.registry.find(job);
        id.ok_or_else(|| CommandError::NoSuchJob { job, known: self.0.job_ports.clone() })
    }

    /// Forgets the workers and slots of one job, or of all.
    pub fn reset(&self, job: Option<u16>) -> Result<(), CommandError> {
        let ids = match job {
            Some(job) => vec![self.job_id(job)?],
            None => (0..self.0.job_ports.len() as JobId).collect(),
        };
        self.change(|state| ids.into_iter().for_each(|id| state.jobs.end(id, "it was reset")));
        Ok(())
    }

    pub fn set_loss(&self, loss: Loss) {
        let mut state = self.state();
        state.loss = self.0.dataplane.run_on_each(loss, |loss, core| core.set_loss(*loss));
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().expect("a panic ends the process")
    }

    /// Runs `action`, and then disconnects the workers of every launch that it ended.
    pub(crate) fn change<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let outcome = action(&mut state);
        for (job, why) in std::mem::take(&mut state.jobs.to_disconnect) {
            self.send(state.cm.disconnect_job(Instant::now(), job, &why));
        }
        outcome
    }

    pub(crate) fn send(&self, frames: Vec<Outgoing>) {
        if !frames.is_empty() {
            self.0.dataplane.run_on(0, frames, |frames, core| {
                frames.iter().for_each(|(port, frame)| core.send(*port, frame));
            });
        }
    }
}
