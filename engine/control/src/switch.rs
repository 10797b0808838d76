//! The running switch: the state that the controller's threads share, and its commands.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use crossbeam_channel::Receiver;
use swml_cm::{ConnectionManager, Outgoing};
use swml_config::Settings;
use swml_cores::{Dataplane, Loss};
use swml_switch::{Address, JobId, JobReading, MacTable, Nanos, PortId};

use crate::{
    JobName, Notice,
    jobs::Jobs,
    ports::{
        addressing::{AddressPlan, Addressing},
        port::SwitchPort,
    },
    stock::sync::Synchronizer,
};

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error(
        "there is no job {job:?}: give a name from `swml show jobs`, or a controller port, {ports:?}"
    )]
    NoSuchJob { job: String, ports: Vec<u16> },
    #[error("{0} cannot be the switch's address: give a unicast MAC and IP")]
    BadAddress(String),
    #[error("{0}")]
    Unserved(String),
    #[error("port {port} cannot take that address: {cause}")]
    Port { port: String, cause: io::Error },
    #[error("cannot list the interfaces: {0}")]
    Interfaces(io::Error),
}

/// A handle to the running switch. Its methods block for a few bursts of each core.
#[derive(Clone)]
pub struct Switch(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub settings: Settings,
    /// Tells this run of the daemon from any other.
    pub instance: u64,
    pub cpus: Vec<usize>,
    pub port_names: Vec<String>,
    pub host_port: Option<PortId>,
    pub job_ports: Vec<u16>,
    pub mac_table: Arc<MacTable>,
    /// The set-up requests of each job.
    pub synchronizers: Vec<Synchronizer>,
    pub notices: Receiver<Notice>,
    pub diagnoses: Mutex<Diagnoses>,
    // This comes before `state`, so that the cores stop before their devices close.
    pub dataplane: Arc<Dataplane>,
    pub state: Mutex<State>,
}

/// Says for people why each job waits, if it does.
pub type Diagnoses = BTreeMap<JobId, String>;

pub(crate) struct State {
    pub addressing: Addressing,
    pub plan: AddressPlan,
    /// The addresses that the switch has had, the latest first, and when it gave each up.
    pub former_addresses: VecDeque<(Nanos, Address)>,
    pub loss: Loss,
    pub jobs: Jobs,
    /// What the latest snapshot read of each launch, by its job and its start.
    pub readings: BTreeMap<(JobId, Nanos), JobReading>,
    pub cm: ConnectionManager,
    /// The ports, by [`PortId`].
    pub ports: Vec<SwitchPort>,
}

impl State {
    fn find_jobs(&self, text: &str) -> Result<Vec<JobName>, CommandError> {
        let named: Vec<_> =
            self.jobs.names().filter(|job| job.name.as_deref() == Some(text)).collect();
        let on_port: Vec<_> =
            self.jobs.names().filter(|job| text.parse() == Ok(job.port)).collect();
        [named, on_port].into_iter().find(|jobs| !jobs.is_empty()).ok_or_else(|| {
            let ports = self.jobs.registry.0.iter().map(|job| job.port).collect();
            CommandError::NoSuchJob { job: text.into(), ports }
        })
    }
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

    /// The jobs that have this name, or else are on this controller port.
    pub fn find_jobs(&self, text: &str) -> Result<Vec<JobName>, CommandError> {
        self.state().find_jobs(text)
    }

    /// Forgets the workers and slots of the jobs that [`Switch::find_jobs`] finds, or of all.
    pub fn reset(&self, text: Option<&str>) -> Result<(), CommandError> {
        self.change(|state| {
            let jobs =
                text.map_or(Ok(state.jobs.names().collect()), |text| state.find_jobs(text))?;
            jobs.iter().for_each(|job| state.jobs.end(job.id, "it was reset"));
            Ok(())
        })
    }

    pub fn set_loss(&self, loss: Loss) {
        let mut state = self.state();
        state.loss = self.0.dataplane.run_on_each(loss, |loss, core| core.set_loss(*loss));
    }

    /// Replaces what workers are told when they ask why their job waits.
    pub fn post_diagnoses(&self, diagnoses: Diagnoses) {
        *self.diagnoses() = diagnoses;
    }

    /// It is empty unless the job waits.
    pub(crate) fn diagnosis(&self, job: JobId) -> String {
        self.diagnoses().get(&job).cloned().unwrap_or_default()
    }

    fn diagnoses(&self) -> MutexGuard<'_, Diagnoses> {
        self.0.diagnoses.lock().expect("a panic ends the process")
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
