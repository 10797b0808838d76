//! Opens the switch's ports.

use ipnet::IpNet;
use swml_config::Settings;
use swml_io::{
    Backend, Filter, Lane, OpenError, Port, PortInfo, PortOptions, interface::Interface,
    interfaces::Interfaces,
};
use swml_wire::{PayloadSize, switchml};

use crate::{
    StartError,
    ports::{
        addressing::{AddressPlan, Addressing, Nic},
        host_port,
        port::SwitchPort,
    },
};

const DEFAULT_HOST_PORT: &str = "swml0";
/// What the stock workers send unless they are built for less.
const USUAL_PAYLOAD: usize = 1024;

/// The open ports of a switch that has not started.
pub struct Ports {
    /// The interfaces in order, and then the host port.
    pub(crate) open: Vec<(SwitchPort, Vec<Lane>)>,
    pub(crate) cpus: Vec<usize>,
    pub(crate) addressing: Addressing,
    pub(crate) plan: AddressPlan,
    pub(crate) job_ports: Vec<u16>,
}

impl Ports {
    /// `job_ports` are the TCP ports that the controller has bound.
    pub fn open(settings: &Settings, job_ports: Vec<u16>) -> Result<Self, StartError> {
        let cpus = choose_cpus(settings.cores.as_deref())?;
        let addressing = Addressing::new(settings, job_ports.clone());
        let failed = |action| move |cause| OpenError::System { action, cause };
        let interfaces = Interfaces::read().map_err(failed("list the interfaces"))?;
        let of_ports = find_interfaces(settings, &interfaces)?;
        let subnet = addressing.first_subnet(&interfaces, &of_ports)?;

        // What is behind a DPDK port is known only once it is open, so its filter comes later.
        let nics: Vec<Nic<'_>> = of_ports.into_iter().map(Nic::from).collect();
        let early_plan = (!nics.is_empty()).then(|| addressing.plan(&interfaces, &nics, subnet));
        let options = |interface: &str, filter| PortOptions {
            backend: settings.backend,
            interface: interface.into(),
            filter,
            cores: cpus.clone(),
            ring_size: settings.ring_size,
            eal_args: settings.eal_args.clone(),
        };
        let mut open = Vec::new();
        for (id, interface) in settings.interfaces.iter().enumerate() {
            let filter =
                early_plan.as_ref().map_or(Filter::Everything, |plan| plan.ports[id].0.clone());
            let options = options(interface, filter);
            let Port { info, lanes, device } = swml_io::open(&options)?;
            check_mtu(&info)?;
            open.push((SwitchPort::new(info, options, device), lanes));
        }

        let nics: Vec<_> = open.iter().map(|(port, _)| port.nic(&interfaces)).collect();
        let plan = addressing.plan(&interfaces, &nics, subnet);
        for (((port, _), (filter, _)), nic) in open.iter_mut().zip(&plan.ports).zip(nics) {
            if *filter != port.options.filter {
                port.set_filter(filter).map_err(failed("give a port the switch's address"))?;
            }
            if let Some(interface) = nic.interface.filter(|_| addressing.is_bridge) {
                if port.info.shares_frames {
                    host_port::keep_kernel_from_answering(&interface.name);
                }
                if matches!(filter, Filter::AllExcept(_)) {
                    tracing::warn!(
                        "{} is now a port of the switch, so the host's addresses there answer only \
                         on that link: from the other ports, reach this host at {}",
                        interface.name,
                        subnet.addr()
                    );
                }
            }
        }

        if let (Some((filter, mac)), IpNet::V4(subnet)) = (plan.ports.get(open.len()), subnet) {
            let name = settings.host_port.as_deref().unwrap_or(DEFAULT_HOST_PORT);
            let mtu = open.iter().map(|(port, _)| port.info.mtu).min().unwrap_or_default();
            let Port { info, lanes, device } = swml_io::tap::open(
                name,
                *mac,
                subnet.addr(),
                subnet.prefix_len(),
                mtu,
                cpus.len(),
            )?;
            open.push((SwitchPort::new(info, options(name, filter.clone()), device), lanes));
        }
        Ok(Self { open, cpus, addressing, plan, job_ports })
    }
}

/// The kernel interface of each port, or none for DPDK, which has its own names.
fn find_interfaces<'a>(
    settings: &Settings,
    interfaces: &'a Interfaces,
) -> Result<Vec<&'a Interface>, StartError> {
    let mut found: Vec<&Interface> = Vec::new();
    for name in settings.interfaces.iter().filter(|_| settings.backend != Backend::Dpdk) {
        let interface = interfaces.find(name)?;
        if let Some(earlier) = found.iter().position(|other| other.index == interface.index) {
            return Err(StartError::SameInterface(
                settings.interfaces[earlier].clone(),
                name.clone(),
            ));
        }
        found.push(interface);
    }
    Ok(found)
}

/// The default is the last CPU, since the first gets most of the kernel's housekeeping.
fn choose_cpus(wanted: Option<&[usize]>) -> Result<Vec<usize>, StartError> {
    let ours: Vec<_> =
        core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect();
    let Some(wanted) = wanted else { return Ok(vec![ours.last().copied().unwrap_or(0)]) };
    // An isolated CPU is missing from the inherited mask, yet a thread can be pinned to it.
    let can_pin = |id| {
        let probe = std::thread::spawn(move || {
            core_affinity::set_for_current(core_affinity::CoreId { id })
        });
        probe.join().unwrap_or(false)
    };
    const MASK_BITS: usize = 1024;
    match wanted.iter().find(|&&core| !(ours.contains(&core) || core < MASK_BITS && can_pin(core)))
    {
        Some(&core) => Err(StartError::NoSuchCore { core, usable: ours }),
        None => Ok(wanted.to_vec()),
    }
}

fn check_mtu(info: &PortInfo) -> Result<(), StartError> {
    let (name, mtu) = (info.name.clone(), info.mtu);
    match PayloadSize::largest_within(mtu, switchml::OVERHEAD) {
        None => return Err(StartError::MtuTooSmall { name, mtu }),
        Some(largest) if largest.bytes() < USUAL_PAYLOAD => tracing::warn!(
            "the MTU of {name} is {mtu}, so payloads above {largest} will be refused: raise it with \
             `ip link set {name} mtu 1500`"
        ),
        Some(_) => {}
    }
    Ok(())
}
