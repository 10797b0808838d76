//! Who may join, and whose packets can arrive at all.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4Net};
use swml_io::interface::{Interface, host_addresses};

use crate::refusal::{Refusal, require};

#[derive(Clone)]
pub(crate) struct Access {
    pub allow: Option<Vec<IpNet>>,
    /// The switch's address and subnet.
    pub switch: Ipv4Net,
    /// The interfaces whose frames the switch reads, or `None` if it uses sockets.
    pub raw_interfaces: Option<Vec<String>>,
}

impl Access {
    pub fn admit(&self, peer: IpAddr) -> Result<(), Refusal> {
        let peer = peer.to_canonical();
        let holds_peer = |subnets: &[IpNet]| subnets.iter().any(|subnet| subnet.contains(&peer));
        match &self.allow {
            Some(allowed) => require!(
                holds_peer(allowed),
                Forbidden,
                "{peer} is in no subnet that this switch's --allow lists: add one that holds it"
            ),
            // Addresses come and go, so they are looked up each time.
            None => require!(
                peer.is_loopback()
                    || holds_peer(&[self.switch.into()])
                    || holds_peer(&host_addresses().unwrap_or_default()),
                Forbidden,
                "{peer} is not on a subnet attached to this switch: start it with --allow CIDR"
            ),
        }
        Ok(())
    }

    /// Refuses a worker on this host, unless a cable leads from its interface to the switch's.
    pub fn check_reachable(&self, worker: Ipv4Addr) -> Result<(), Refusal> {
        let Some(ours) = &self.raw_interfaces else { return Ok(()) };
        let switch = self.switch.addr();
        let interfaces = Interface::all().unwrap_or_default();
        let holder = |ip| interfaces.iter().find(|it| it.ipv4.iter().any(|net| net.addr() == ip));
        let has_cable = |interface: &Interface| {
            !interface.is_loopback
                && !ours.contains(&interface.name)
                && interface.ipv4.iter().any(|net| net.contains(&switch))
                && holder(switch).is_none()
        };
        require!(
            !worker.is_loopback() && worker != switch && holder(worker).is_none_or(has_cable),
            Unsuitable,
            "{worker} is on the switch's own host, whose packets never reach its port: run the \
             worker elsewhere, or start the switch with --backend udp"
        );
        Ok(())
    }
}
