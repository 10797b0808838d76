//! Starts the cores and the controller's threads on ports that are open.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use swml_config::Settings;
use swml_cores::{CorePlan, Dataplane, Loss, PortLane};
use swml_io::Backend;
use swml_membership::NamedJobs;
use swml_switch::{MacTable, Nanos, PortId, Steering};

use crate::{
    Ports, StartError,
    background::Background,
    housekeeper,
    jobs::Jobs,
    notice::Notices,
    ports::monitor,
    rpc::access::Access,
    stock::{
        cm::connection_manager,
        join_request::Limits,
        registry::{Job, Registry},
        sync::Synchronizer,
    },
    switch::{Shared, State, Switch},
};

/// The controller's threads. Dropping this tells connected workers that the switch is stopping.
pub struct Running {
    _threads: [Background; 2],
}

impl Switch {
    pub fn start(settings: &Settings, ports: Ports) -> Result<(Self, Running), StartError> {
        let Ports { open, cpus, addressing, plan, job_ports } = ports;
        let (address, nic_count) = (plan.address, settings.interfaces.len());
        let host_port = addressing.is_bridge.then_some(nic_count as PortId);
        let configured = settings.static_macs.iter().map(|&(mac, port)| (mac, port as PortId));
        let mac_table = Arc::new(MacTable::new(configured));

        let secret = swml_io::random();
        let core_plan = |(core, &cpu)| CorePlan {
            cpu: Some(cpu),
            ports: Vec::new(),
            settings: swml_switch::Settings {
                address,
                has_sockets: settings.backend == Backend::Udp,
                steering: Steering { core, cores: cpus.len(), stripe: settings.stripe },
                port_macs: plan.ports.iter().map(|&(_, mac)| mac).collect(),
                host_port,
                mac_table: mac_table.clone(),
                check_icrc: settings.check_icrc,
                resend_holdoff: settings.resend_holdoff.as_nanos() as Nanos,
                secret,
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
        plan.log_other_ips(&[]);
        plan.hazards.iter().for_each(|hazard| tracing::warn!("{hazard}"));
        let dataplane = Arc::new(Dataplane::start(plans, settings.idle_sleep)?);

        let has_raw_frames = settings.backend != Backend::Udp;
        let (notices, notice_receiver) = Notices::new();
        let mut jobs = Jobs {
            registry: Registry(job_ports.iter().map(|&port| Job { port, launch: None }).collect()),
            named: NamedJobs::new(swml_io::random),
            dataplane: dataplane.clone(),
            access: Access {
                allow: settings.allow.clone(),
                switch: plan.subnet,
                ports: Vec::new(),
            },
            limits: Limits {
                mtu: 0,
                has_raw_frames,
                reorder_safety: settings.reorder_safety,
                filters_stale: settings.filters_stale,
            },
            ring_size: 0,
            notices,
            refusals: Default::default(),
            is_draining: false,
            to_disconnect: Vec::new(),
        };
        jobs.fit_to(&ports[..nic_count]);
        let cm = connection_manager(address);
        let switch = Self(Arc::new(Shared {
            settings: settings.clone(),
            instance: swml_io::random().max(1),
            cpus,
            port_names: ports.iter().map(|port| port.info.name.clone()).collect(),
            host_port,
            synchronizers: job_ports.iter().map(|_| Synchronizer::default()).collect(),
            job_ports,
            mac_table,
            notices: notice_receiver,
            diagnoses: Mutex::default(),
            dataplane,
            state: Mutex::new(State {
                addressing,
                plan,
                former_addresses: VecDeque::new(),
                readings: Default::default(),
                loss: Loss::default(),
                jobs,
                cm,
                ports,
            }),
        }));
        let threads = [monitor::start(switch.clone())?, housekeeper::start(switch.clone())?];
        Ok((switch, Running { _threads: threads }))
    }
}
