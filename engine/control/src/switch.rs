use std::{
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use crossbeam_channel::Receiver;
use swml_cm::{ConnectionManager, Outgoing};
use swml_config::Settings;
use swml_cores::{CorePlan, Dataplane, Loss, PortLane};
use swml_io::Backend;
use swml_switch::{Address, JobId, MacTable, Nanos, PortId, Steering};

use crate::{
    Notice, Ports, StartError,
    access::Access,
    addressing::{AddressPlan, Addressing},
    background::Background,
    housekeeper,
    jobs::Jobs,
    join_request::Limits,
    notice::Notices,
    port::SwitchPort,
    port_monitor,
    registry::{Job, Registry},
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
    /// By job.
    pub rendezvous: Vec<Rendezvous>,
    notices: Receiver<Notice>,
    // Before `state`, so that the cores stop before their devices close.
    pub dataplane: Arc<Dataplane>,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub addressing: Addressing,
    pub plan: AddressPlan,
    pub loss: Loss,
    pub jobs: Jobs,
    pub cm: ConnectionManager,
    /// By [`PortId`].
    pub ports: Vec<SwitchPort>,
}

/// Dropping it tells connected workers that the switch is stopping.
pub struct Running {
    _threads: [Background; 2],
}

impl Switch {
    pub fn start(settings: &Settings, ports: Ports) -> Result<(Self, Running), StartError> {
        let Ports { open, cpus, addressing, plan, job_ports } = ports;
        let (address, cables) = (plan.address, settings.interfaces.len());
        let host_port = addressing.is_bridge.then_some(cables as PortId);
        let configured = settings.static_macs.iter().map(|&(mac, port)| (mac, port as PortId));
        let mac_table = Arc::new(MacTable::new(configured));

        let core_plan = |(core, &cpu)| CorePlan {
            cpu,
            ports: Vec::new(),
            settings: swml_switch::Settings {
                address,
                steering: Steering { core, cores: cpus.len(), stripe: settings.stripe },
                port_macs: plan.ports.iter().map(|&(_, mac)| mac).collect(),
                host_port,
                mac_table: mac_table.clone(),
                check_icrc: settings.check_icrc,
                resend_holdoff: settings.resend_holdoff.as_nanos() as Nanos,
            },
        };
        let mut plans: Vec<_> = cpus.iter().enumerate().map(core_plan).collect();
        let mut ports = Vec::new();
        for (port, lanes) in open {
            for (plan, lane) in plans.iter_mut().zip(lanes) {
                plan.ports.push(PortLane::new(lane, port.info.max_frame())?);
            }
            port.log_opening();
            ports.push(port);
        }
        plan.hazards.iter().for_each(|hazard| tracing::warn!("{hazard}"));
        let dataplane = Arc::new(Dataplane::start(plans, settings.idle_sleep)?);

        let has_raw_frames = settings.backend != Backend::Udp;
        let (notices, notice_receiver) = Notices::new();
        let mut jobs = Jobs {
            registry: Registry(job_ports.iter().map(|&port| Job { port, run: None }).collect()),
            dataplane: dataplane.clone(),
            access: Access {
                allow: settings.allow.clone(),
                switch: plan.subnet,
                ports: Vec::new(),
            },
            limits: Limits { mtu: 0, has_raw_frames, reorder_safe: settings.reorder_safe },
            ring_size: 0,
            notices,
            refusals: Default::default(),
            to_disconnect: Vec::new(),
        };
        jobs.fit_to(&ports[..cables]);
        let cm = ConnectionManager::new(address.mac, address.ip, fastrand::u32(..));
        let switch = Self(Arc::new(Shared {
            settings: settings.clone(),
            cpus,
            port_names: ports.iter().map(|port| port.info.name.clone()).collect(),
            host_port,
            rendezvous: job_ports.iter().map(|_| Rendezvous::default()).collect(),
            job_ports,
            mac_table,
            notices: notice_receiver,
            dataplane,
            state: Mutex::new(State { addressing, plan, loss: Loss::default(), jobs, cm, ports }),
        }));
        let threads = [port_monitor::start(switch.clone())?, housekeeper::start(switch.clone())?];
        Ok((switch, Running { _threads: threads }))
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// By [`PortId`]. The host port, if there is one, is the last.
    pub fn port_names(&self) -> &[String] {
        &self.0.port_names
    }

    /// The CPU of each core.
    pub fn cpus(&self) -> &[usize] {
        &self.0.cpus
    }

    /// For the clock, and for putting captures and observers on the cores.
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

    /// Runs `action`, and then disconnects the workers of every run that it ended.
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
