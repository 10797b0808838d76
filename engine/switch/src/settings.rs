use std::{
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use swml_wire::MacAddr;

use crate::{MacTable, Nanos, PortId};

/// Where workers find the switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub mac: MacAddr,
    /// Only a switch with sockets can have one of IPv6.
    pub ip: IpAddr,
    /// The host has this IP too, so ARP, ping and the rest are the kernel's to answer.
    pub is_shared: bool,
}

impl Address {
    /// What the Tofino's format, RoCE and ARP use.
    pub fn ipv4(&self) -> Option<Ipv4Addr> {
        match self.ip {
            IpAddr::V4(ip) => Some(ip),
            IpAddr::V6(_) => None,
        }
    }
}

/// Which core owns which slots. It depends on the packet alone, so a frame is handed off only once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Steering {
    pub core: usize,
    pub cores: usize,
    /// The cores take turns to own this many UDP slots. It is a power of two.
    pub stripe: usize,
}

impl Steering {
    pub const ONE_CORE: Self = Self { core: 0, cores: 1, stripe: 128 };

    #[inline(always)]
    pub fn owner_of_slot(&self, slot: u16) -> usize {
        self.owner_of_queue(slot >> self.stripe.trailing_zeros())
    }

    #[inline(always)]
    pub fn owner_of_queue(&self, queue: u16) -> usize {
        if self.cores == 1 { 0 } else { (u32::from(queue) % self.cores as u32) as usize }
    }

    /// A queue's place among those that its owner has.
    #[inline(always)]
    pub(crate) fn index_on_owner(&self, queue: u16) -> usize {
        if self.cores == 1 { queue.into() } else { (u32::from(queue) / self.cores as u32) as usize }
    }

    /// As [`Steering::index_on_owner`], but `None` if the owner is another core.
    pub(crate) fn own_index(&self, queue: u16) -> Option<usize> {
        (self.owner_of_queue(queue) == self.core).then(|| self.index_on_owner(queue))
    }
}

/// What a pipeline starts with.
#[derive(Clone)]
pub struct Settings {
    pub address: Address,
    /// Whether the frames come from sockets, and so are for the switch whatever their address.
    pub has_sockets: bool,
    pub steering: Steering,
    /// The MAC of each port's own interface.
    pub port_macs: Vec<MacAddr>,
    /// The port that leads to the kernel.
    pub host_port: Option<PortId>,
    pub mac_table: Arc<MacTable>,
    pub check_icrc: bool,
    pub resend_holdoff: Nanos,
    /// The tickets of native jobs follow from it, so no rank may know it.
    pub secret: u64,
}

impl Settings {
    /// Settings for one core and one port, with an address of the switch's own.
    pub fn new(mac: MacAddr, ip: Ipv4Addr) -> Self {
        Self {
            address: Address { mac, ip: ip.into(), is_shared: false },
            has_sockets: false,
            steering: Steering::ONE_CORE,
            port_macs: vec![mac],
            host_port: None,
            mac_table: Arc::new(MacTable::new([])),
            check_icrc: true,
            resend_holdoff: 0,
            secret: 0,
        }
    }
}
