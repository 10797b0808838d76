//! Who may join, and whose packets can arrive at all.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use swml_io::{
    interface::{Interface, host_addresses},
    interfaces::Interfaces,
};
use swml_limits::{Refusal, require};

#[derive(Clone)]
pub(crate) struct Access {
    pub allow: Option<Vec<IpNet>>,
    /// The switch's address and subnet.
    pub switch: IpNet,
    /// The indexes of the kernel interfaces behind the ports.
    pub ports: Vec<u32>,
}

impl Access {
    pub fn admit(&self, peer: IpAddr) -> Result<(), Refusal> {
        let peer = peer.to_canonical();
        let holds_peer = |subnets: &[IpNet]| subnets.iter().any(|subnet| subnet.contains(&peer));
        match &self.allow {
            Some(allowed) => require!(
                holds_peer(allowed),
                Forbidden,
                "{peer} is in no subnet that this daemon's --allow lists: add one that holds it"
            ),
            // Addresses come and go, so they are looked up each time.
            None => require!(
                peer.is_loopback()
                    || holds_peer(&[self.switch])
                    || holds_peer(&host_addresses().unwrap_or_default()),
                Forbidden,
                "{peer} is not on a subnet attached to this daemon: start it with --allow CIDR"
            ),
        }
        Ok(())
    }

    /// Only a switch that reads frames needs this. It refuses a worker on this host or in one of its containers,
    /// unless a cable leads from another of the host's interfaces to the switch's.
    pub fn check_reachable(&self, worker: Ipv4Addr) -> Result<(), Refusal> {
        let Ok(interfaces) = Interfaces::read() else { return Ok(()) };
        let switch = self.switch.addr();
        let is_on_port = |interface: &Interface| {
            let mut ports = self.ports.iter().filter_map(|&index| interfaces.by_index(index));
            ports.any(|port| interfaces.leads_to(port, interface))
        };
        let has_cable = |interface: &Interface| {
            !interface.is_loopback
                && !is_on_port(interface)
                && interface.nets().any(|net| net.contains(&switch))
                && interfaces.holder(switch).is_none()
        };
        require!(
            !worker.is_loopback()
                && worker != switch
                && interfaces.holder(worker).is_none_or(has_cable),
            Unsuitable,
            "{worker} is on the daemon's own host, whose packets never reach its port: run the \
             worker elsewhere, or start the daemon with --backend udp"
        );

        // In the switch's own subnet, the route back says nothing about the way in.
        let elsewhere = interfaces.link_to(worker).filter(|link| {
            !is_on_port(link)
                && !self.switch.contains(&IpAddr::V4(worker))
                && !interfaces.list.iter().any(has_cable)
        });
        let Some(link) = elsewhere else { return Ok(()) };
        let is_virtual =
            |device: &&Interface| ["veth", "tun", "netkit"].iter().any(|kind| device.is(kind));
        require!(
            !interfaces.receiving_devices(link).iter().all(is_virtual),
            Unsuitable,
            "{worker} is behind {0} on the daemon's own host, so its packets never reach the \
             switch's port: start the daemon with --backend udp, or with --interface {0}",
            link.name
        );
        tracing::warn!(
            "worker {worker} is on the link of {0}, which is no port of the switch: unless a router \
             brings its packets to a port, use --interface {0} or --backend udp",
            link.name
        );
        Ok(())
    }
}
