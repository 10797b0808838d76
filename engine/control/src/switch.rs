use std::{
    io,
    net::Ipv4Addr,
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use crossbeam_channel::Receiver;
use ipnet::Ipv4Net;
use swml_cm::{ConnectionManager, Outgoing};
use swml_config::Settings;
use swml_cores::{CorePlan, Dataplane, Loss, PortLane};
use swml_io::{Backend, Device, DeviceStatus, PortInfo, interface::Interface};
use swml_switch::{Address, Change, JobId, MacTable, Nanos, PortId, Steering};
use swml_wire::MacAddr;

use crate::{
    Notice, Ports, StartError,
    access::Access,
    applicant::Limits,
    jobs::Jobs,
    notice::Notices,
    ports,
    privileges::with_capabilities,
    registry::{Job, Registry},
    rendezvous::Rendezvous,
    steward::Steward,
};

#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("there is no job {job}: jobs are named by their controller ports, {known:?}")]
    NoSuchJob { job: u16, known: Vec<u16> },
    #[error("{0} cannot be the switch's address: give a unicast MAC and IP")]
    BadAddress(String),
    #[error("port {port} cannot take that address: {cause}")]
    Port { port: String, cause: io::Error },
}

/// A handle to the running switch. Its methods block for a few bursts of each core.
#[derive(Clone)]
pub struct Switch(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub settings: Settings,
    pub limits: Limits,
    pub cpus: Vec<usize>,
    pub ports: Vec<PortInfo>,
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
    pub address: Address,
    pub loss: Loss,
    pub jobs: Jobs,
    pub cm: ConnectionManager,
    /// By port, each with the status that was last acted on.
    pub devices: Vec<(Box<dyn Device>, DeviceStatus)>,
}

/// Dropping it tells connected workers that the switch is stopping.
pub struct Running {
    _steward: Steward,
}

impl Switch {
    pub fn start(settings: &Settings, ports: Ports) -> Result<(Self, Running), StartError> {
        let Ports { open, host_port, cpus, address, subnet, job_ports } = ports;
        let infos: Vec<_> = open.iter().map(|port| port.info.clone()).collect();
        let configured = settings.static_macs.iter().map(|&(mac, port)| (mac, port as PortId));
        let mac_table = Arc::new(MacTable::new(configured));

        let plan = |(core, &cpu)| CorePlan {
            cpu,
            ports: Vec::new(),
            settings: swml_switch::Settings {
                address,
                steering: Steering { core, cores: cpus.len(), stripe: settings.stripe },
                port_macs: infos.iter().map(|info| info.mac).collect(),
                host_port,
                mac_table: mac_table.clone(),
                check_icrc: settings.check_icrc,
                resend_holdoff: settings.resend_holdoff.as_nanos() as Nanos,
            },
        };
        let mut plans: Vec<_> = cpus.iter().enumerate().map(plan).collect();
        let mut devices = Vec::new();
        for port in open {
            let max_frame = port.info.max_frame();
            for (plan, lane) in plans.iter_mut().zip(port.lanes) {
                plan.ports.push(PortLane { lane, max_frame });
            }
            devices.push((port.device, DeviceStatus::default()));
        }
        let dataplane = Arc::new(Dataplane::start(plans, settings.idle_sleep)?);

        let cables = &infos[..settings.interfaces.len()];
        let limits = Limits {
            mtu: cables.iter().map(|info| info.mtu).min().unwrap_or_default(),
            has_raw_frames: settings.backend != Backend::Udp,
            reorder_safe: settings.reorder_safe,
        };
        let (notices, notice_receiver) = Notices::new();
        let raw_interfaces = limits.has_raw_frames.then(|| settings.interfaces.clone());
        let jobs = Jobs {
            registry: Registry(job_ports.iter().map(|&port| Job { port, run: None }).collect()),
            dataplane: dataplane.clone(),
            access: Access { allow: settings.allow.clone(), switch: subnet, raw_interfaces },
            limits,
            ring_size: cables.iter().map(|info| info.ring_size).min().unwrap_or_default(),
            notices,
            refusals: Default::default(),
            to_disconnect: Vec::new(),
        };
        let cm = ConnectionManager::new(address.mac, address.ip, fastrand::u32(..));
        let switch = Self(Arc::new(Shared {
            settings: settings.clone(),
            limits,
            cpus,
            ports: infos,
            host_port,
            rendezvous: job_ports.iter().map(|_| Rendezvous::default()).collect(),
            job_ports,
            mac_table,
            notices: notice_receiver,
            dataplane,
            state: Mutex::new(State { address, loss: Loss::default(), jobs, cm, devices }),
        }));
        let running = Running { _steward: Steward::start(switch.clone())? };
        Ok((switch, running))
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// By [`PortId`]. The host port, if there is one, is the last.
    pub fn ports(&self) -> &[PortInfo] {
        &self.0.ports
    }

    /// The CPU of each core.
    pub fn cpus(&self) -> &[usize] {
        &self.0.cpus
    }

    /// For the clock, and for putting taps and observers on the cores.
    pub fn dataplane(&self) -> &Dataplane {
        &self.0.dataplane
    }

    /// Each notice goes to one reader.
    pub fn notices(&self) -> &Receiver<Notice> {
        &self.0.notices
    }

    pub fn address(&self) -> Address {
        self.state().address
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

    /// Workers that registered before still send to the old address. After an error nothing has changed.
    pub fn set_address(&self, mac: MacAddr, ip: Ipv4Addr) -> Result<(), CommandError> {
        if mac.is_multicast() || ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast() {
            return Err(CommandError::BadAddress(format!("{mac} {ip}")));
        }
        let shared = &self.0;
        let holds_ip = |interface| ports::has_address(&interface, ip);
        let is_shared = !shared.limits.has_raw_frames
            || shared.host_port.is_none()
                && Interface::find(&shared.ports[0].name).is_ok_and(holds_ip);
        let address = Address { mac, ip, is_shared };

        // A bridge's ports take everything, so only one port has the address in its filter.
        let port = usize::from(shared.host_port.unwrap_or(0));
        let filter = ports::filter(&address, &shared.job_ports);
        let mut state = self.state();
        with_capabilities(|| state.devices[port].0.set_filter(&filter))
            .map_err(|cause| CommandError::Port { port: shared.ports[port].name.clone(), cause })?;

        let why = "the switch's address changed";
        self.send(state.cm.disconnect_all(Instant::now(), why));
        state.jobs.end_those_with_connections(why);
        state.cm = ConnectionManager::new(mac, ip, fastrand::u32(..));
        state.jobs.apply(&[Change::Address(address)]);
        let subnet = &mut state.jobs.access.switch;
        *subnet = Ipv4Net::new_assert(ip, subnet.prefix_len());
        state.address = address;
        tracing::info!(%mac, %ip, "the switch has a new address");
        Ok(())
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
