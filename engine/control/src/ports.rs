//! Works out the switch's address and opens its ports.

use std::{fs, io, net::Ipv4Addr};

use ipnet::Ipv4Net;
use swml_config::Settings;
use swml_io::{Backend, Filter, OpenError, Port, PortOptions, interface::Interface};
use swml_switch::{Address, PortId};
use swml_wire::{PayloadSize, switchml};

const DEFAULT_HOST_PORT: &str = "swml0";
/// What the stock workers send unless they are built for less.
const USUAL_PAYLOAD: usize = 1024;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Port(#[from] OpenError),

    #[error(
        "core {core} does not exist, or this process may not use it: give --cores some of {usable:?}"
    )]
    NoSuchCore { core: usize, usable: Vec<usize> },

    #[error("{0} has no IPv4 address: give the switch one with --ip ADDRESS")]
    NoAddress(String),

    #[error("a switch with {0} needs an address of its own: give it one with --ip ADDRESS")]
    NeedsOwnAddress(&'static str),

    #[error(
        "{ip} is the address of {interface}, and a switch that bridges needs its own: give --ip an unused one"
    )]
    AddressInUse { ip: Ipv4Addr, interface: String },

    #[error(
        "the MTU of {name} is {mtu}, too small for any payload: raise it with `ip link set {name} mtu 1500`"
    )]
    MtuTooSmall { name: String, mtu: usize },

    #[error("cannot start the poll cores: {0}")]
    Cores(#[from] io::Error),
}

/// The open ports of a switch that has not started.
pub struct Ports {
    /// The interfaces in order, and then the host port.
    pub(crate) open: Vec<Port>,
    pub(crate) host_port: Option<PortId>,
    pub(crate) cpus: Vec<usize>,
    pub(crate) address: Address,
    pub(crate) subnet: Ipv4Net,
    pub(crate) job_ports: Vec<u16>,
}

impl Ports {
    /// `job_ports` are the TCP ports that the controller has bound.
    pub fn open(settings: &Settings, job_ports: Vec<u16>) -> Result<Self, StartError> {
        let cpus = choose_cpus(settings.cores.as_deref())?;
        let is_bridge = settings.interfaces.len() > 1 || settings.host_port.is_some();
        let kernel = match settings.backend {
            Backend::Udp if is_bridge => return Err(OpenError::UdpCannotBridge.into()),
            Backend::Dpdk => Vec::new(),
            _ => settings
                .interfaces
                .iter()
                .map(|name| Interface::find(name))
                .collect::<Result<_, _>>()?,
        };
        let subnet = match (settings.ip, kernel.first()) {
            (Some(subnet), _) => subnet,
            (None, None) => return Err(StartError::NeedsOwnAddress("the dpdk back end")),
            (None, _) if is_bridge => return Err(StartError::NeedsOwnAddress("several ports")),
            (None, Some(first)) => {
                *first.ipv4.first().ok_or(StartError::NoAddress(first.name.clone()))?
            }
        };
        let ip = subnet.addr();
        let holder = kernel.iter().find(|interface| has_address(interface, ip));
        if let Some(holder) = holder.filter(|_| is_bridge) {
            return Err(StartError::AddressInUse { ip, interface: holder.name.clone() });
        }
        let is_shared = holder.is_some() || settings.backend == Backend::Udp;

        // A DPDK port's MAC is known only once it is open. Its filter does not depend on one.
        let mac = settings.mac.or(kernel.first().map(|interface| interface.mac));
        let mut address = Address { mac: mac.unwrap_or_default(), ip, is_shared };
        let mut open = Vec::new();
        for interface in &settings.interfaces {
            let port = swml_io::open(&PortOptions {
                backend: settings.backend,
                interface: interface.clone(),
                filter: if is_bridge || mac.is_none() {
                    Filter::Everything
                } else {
                    filter(&address, &job_ports)
                },
                cores: cpus.clone(),
                ring_size: settings.ring_size,
                eal_args: settings.eal_args.clone(),
            })?;
            check_mtu(&port)?;
            if is_bridge && port.info.shares_frames {
                keep_kernel_from_answering(interface);
            }
            open.push(port);
        }
        address.mac = mac.unwrap_or(open[0].info.mac);

        let host_port = is_bridge.then_some(open.len() as PortId);
        if is_bridge {
            let name = settings.host_port.as_deref().unwrap_or(DEFAULT_HOST_PORT);
            let mtu = open.iter().map(|port| port.info.mtu).min().unwrap_or_default();
            open.push(swml_io::tap::open(
                name,
                address.mac,
                ip,
                subnet.prefix_len(),
                mtu,
                cpus.len(),
            )?);
            for interface in kernel.iter().filter(|interface| !interface.ipv4.is_empty()) {
                tracing::warn!(
                    "{} is now a port of the switch, so its own address may not answer: reach this host at {ip}",
                    interface.name
                );
            }
        }
        Ok(Self { open, host_port, cpus, address, subnet, job_ports })
    }
}

pub(crate) fn has_address(interface: &Interface, ip: Ipv4Addr) -> bool {
    interface.ipv4.iter().any(|subnet| subnet.addr() == ip)
}

/// The filter of a port that is not part of a bridge.
pub(crate) fn filter(address: &Address, job_ports: &[u16]) -> Filter {
    let Address { ip, mac, .. } = *address;
    if address.is_shared {
        Filter::SharedAddress { ip, mac, cm_ports: job_ports.to_vec() }
    } else {
        Filter::OwnAddress { ip, mac }
    }
}

/// A kernel that sees a port's frames would answer for the host port's address there too, so that
/// everything arrives twice. With reverse-path filtering it ignores what belongs to the host port.
fn keep_kernel_from_answering(interface: &str) {
    let path = format!("/proc/sys/net/ipv4/conf/{interface}/rp_filter");
    if !fs::read_to_string(&path).is_ok_and(|mode| mode.trim() == "0") {
        return;
    }
    if fs::write(&path, "1").is_ok() {
        tracing::info!("set {path} to 1, so that the kernel does not answer there too");
    } else {
        tracing::warn!(
            "the kernel answers on {interface} too, which doubles pings: run `echo 1 >{path}`"
        );
    }
}

/// By default the last CPU, since the first gets most of the kernel's housekeeping.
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

fn check_mtu(port: &Port) -> Result<(), StartError> {
    let (name, mtu) = (port.info.name.clone(), port.info.mtu);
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
