//! Works out the switch's addresses and its ports' filters from the settings and the host. It runs
//! at the start, and again whenever either changes.

use std::{
    iter::successors,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;
use swml_config::Settings;
use swml_io::{Backend, Filter, Hazard, interface::Interface, interfaces::Interfaces};
use swml_switch::Address;
use swml_wire::MacAddr;

use crate::StartError;

/// Each costs every core a socket, and a host can have thousands for its services.
const MAX_ADDRESSES: usize = 32;

/// What the operator has asked for.
#[derive(Clone)]
pub(crate) struct Addressing {
    /// `None` follows the interface.
    pub ip: Option<IpNet>,
    pub mac: Option<MacAddr>,
    pub backend: Backend,
    /// Whether the switch forwards between ports, one of which is the host port.
    pub is_bridge: bool,
    job_ports: Vec<u16>,
}

/// What is behind a port other than the host port.
#[derive(Clone, Copy)]
pub(crate) struct Nic<'a> {
    /// `None` if DPDK has the device to itself, or if it is gone.
    pub interface: Option<&'a Interface>,
    pub mac: MacAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AddressPlan {
    pub address: Address,
    pub subnet: IpNet,
    /// All addresses that it serves, the switch's own first. Only sockets can have several.
    pub ips: Vec<IpAddr>,
    /// Each port's filter, and the MAC that the kernel answers with there. The host port is last.
    pub ports: Vec<(Filter, MacAddr)>,
    pub hazards: Vec<Hazard>,
}

impl AddressPlan {
    pub fn log_other_ips(&self, known: &[IpAddr]) {
        for ip in self.ips[1..].iter().filter(|ip| !known.contains(ip)) {
            tracing::info!("the switch also answers at {ip}");
        }
    }
}

/// The best of the switch's `ips` for a worker that has or has called `ip`.
pub(crate) fn address_for(ips: &[IpAddr], ip: IpAddr) -> IpAddr {
    // Loopback does not tell which version of IP the job's other ranks have.
    let is_alike = |own: &&IpAddr| own.is_ipv4() == ip.is_ipv4() && !ip.is_loopback();
    *ips.iter().find(|&&own| own == ip).or(ips.iter().find(is_alike)).unwrap_or(&ips[0])
}

impl<'a> From<&'a Interface> for Nic<'a> {
    fn from(interface: &'a Interface) -> Self {
        Self { interface: Some(interface), mac: interface.mac }
    }
}

impl Addressing {
    pub fn new(settings: &Settings, job_ports: Vec<u16>) -> Self {
        let is_bridge = settings.interfaces.len() > 1 || settings.host_port.is_some();
        Self { ip: settings.ip, mac: settings.mac, backend: settings.backend, is_bridge, job_ports }
    }

    /// The address to start with. `interfaces` are those of the ports, as far as they are known.
    pub fn first_subnet(
        &self,
        interfaces: &Interfaces,
        of_ports: &[&Interface],
    ) -> Result<IpNet, StartError> {
        // The settings have an address unless there is one port, and the kernel has its interface.
        let own = || {
            let first = of_ports[0].nets_for(self.backend).next();
            first.ok_or_else(|| {
                StartError::NoAddress(interfaces.why_no_address(of_ports[0], self.backend))
            })
        };
        let subnet = self.ip.map_or_else(own, Ok)?;
        let ip = subnet.addr();
        let mut above_ports = of_ports.iter().flat_map(|interface| interfaces.stack(interface));
        match above_ports.find(|upper| self.is_bridge && upper.holds(ip)) {
            Some(holder) => Err(StartError::AddressInUse { ip, interface: holder.name.clone() }),
            None => Ok(subnet),
        }
    }

    /// `current` stays the switch's address unless the settings or its interface have another.
    pub fn plan(&self, interfaces: &Interfaces, nics: &[Nic<'_>], current: IpNet) -> AddressPlan {
        let first = nics[0].interface;
        // An interface that joins a bridge or a bond leaves its addresses to that.
        let holders = successors(first, |it| interfaces.master(it));
        let held: Vec<_> = holders.flat_map(|it| it.nets_for(self.backend)).collect();
        // The Tofino's format needs IPv4, so that takes the place of IPv6, and never the reverse.
        let successors = held.iter().filter(|net| net.addr().is_ipv4() || current.addr().is_ipv6());
        let successor =
            successors.min_by_key(|net| (net.addr().is_ipv6(), net.addr() != current.addr()));
        let subnet = self.ip.or(successor.copied()).unwrap_or(current);
        let ip = subnet.addr();
        let mut ips = vec![ip];
        if self.backend == Backend::Udp && self.ip.is_none() {
            for other in held.iter().map(IpNet::addr).take(MAX_ADDRESSES) {
                ips.extend(Some(other).filter(|other| !ips.contains(other)));
            }
        }
        // An address that the switch has borrowed never becomes its own, even if the host drops it.
        let is_shared = self.backend == Backend::Udp
            || self.ip.is_none()
            || !self.is_bridge && first.is_some() && interfaces.holder(ip).is_some();

        let kernel_mac = |nic: &Nic<'_>| match nic.interface {
            Some(interface) if is_shared => interfaces.answering_mac(interface, ip),
            _ => nic.mac,
        };
        let mac = self.mac.unwrap_or(kernel_mac(&nics[0]));
        let address = Address { mac, ip, is_shared };
        let own_filter = match address.ipv4().filter(|_| self.backend != Backend::Udp) {
            None => Filter::Sockets { ips: ips.clone(), mac },
            Some(ip) if is_shared => {
                Filter::SharedAddress { ip, mac, cm_ports: self.job_ports.clone() }
            }
            Some(ip) => Filter::OwnAddress { ip, mac },
        };
        let ports = if self.is_bridge {
            let bridged = nics.iter().map(|nic| (bridge_filter(interfaces, nic, ip), nic.mac));
            bridged.chain([(own_filter, mac)]).collect()
        } else {
            vec![(own_filter, kernel_mac(&nics[0]))]
        };

        // A bridge's address is on the host port, where it belongs.
        let contested = address.ipv4().filter(|_| !self.is_bridge).unwrap_or(Ipv4Addr::UNSPECIFIED);
        let lost = (self.ip.is_none() && interfaces.holder(ip).is_none()).then(|| Hazard {
            check: "address",
            detail: format!(
                "the host no longer has the switch's address, {ip}: give its interface one"
            ),
            fix: Vec::new(),
        });
        let of_ports = nics.iter().filter_map(|nic| nic.interface);
        let hazards =
            of_ports.flat_map(|port| interfaces.hazards(port, self.backend, Some(contested)));
        AddressPlan { address, subnet, ips, ports, hazards: hazards.chain(lost).collect() }
    }
}

fn bridge_filter(interfaces: &Interfaces, nic: &Nic<'_>, switch: IpAddr) -> Filter {
    let mut kept = nic.interface.map(|it| interfaces.addresses_behind(it)).unwrap_or_default();
    kept.retain(|&ip| ip != switch);
    if kept.is_empty() { Filter::Everything } else { Filter::AllExcept(kept) }
}
