//! A port that DPDK has found, and the set-up that suits it.

use std::{io, path::Path};

use swml_wire::MacAddr;

use super::{
    bodies,
    control::Control,
    shim::{self, Description, Setup},
};
use crate::{
    MAX_MTU, OpenError, PortInfo, PortOptions, SHARED_BODIES, error::During, interface::Interface,
    netlink::text,
};

const MIN_BUFFER_LEN: usize = 2048;
/// What drivers add to the MTU: an Ethernet header, two VLAN tags and the FCS.
const FRAME_OVERHEAD: usize = 26;
/// What a packet socket's slot holds besides an IP packet, rounded up.
const SLOT_OVERHEAD: usize = 128;

/// What a port spends memory on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Budget {
    /// The MTU of a NIC that DPDK has to itself.
    own_mtu: usize,
    tx_ring: u16,
    sends_bodies: bool,
}

impl Budget {
    pub const FULL: Self = Self { own_mtu: 9000, tx_ring: 2048, sends_bodies: true };
    /// Its MTU fits the largest payload of the Tofino's format.
    pub const LEAN: Self = Self { own_mtu: 4200, tx_ring: 1024, sends_bodies: false };
}

pub struct Candidate {
    pub number: u16,
    pub name: String,
    pub driver: String,
    description: Description,
    /// The kernel interface that it works through or beside.
    pub interface: Option<Interface>,
}

impl Candidate {
    pub fn all(control: &mut Control) -> Result<Vec<Self>, OpenError> {
        let interfaces = Interface::all().during("list the interfaces")?;
        let describe = |number| {
            let description = control.describe(number)?;
            let interface =
                interfaces.iter().find(|i| i.index == description.kernel_index).cloned();
            let (name, driver) = (text(&description.name), text(&description.driver));
            Some(Self { number, name, driver, description, interface })
        };
        Ok((0..shim::swml_port_limit()).filter_map(describe).collect())
    }

    /// Finds a port by its device name, its number, or the name of the kernel interface behind it.
    pub fn find(control: &mut Control, wanted: &str) -> Result<Self, OpenError> {
        let mut all = Self::all(control)?;
        let position = all.iter().position(|port| {
            port.name == wanted
                || port.name.strip_prefix("0000:") == Some(wanted)
                || wanted.parse() == Ok(port.number)
                || port.interface.as_ref().is_some_and(|interface| interface.name == wanted)
        });
        let Some(position) = position else {
            let known = all.into_iter().map(|port| port.name).collect();
            return Err(OpenError::NoDpdkPort { name: wanted.into(), known });
        };
        Ok(all.swap_remove(position))
    }

    pub fn failure(&self, action: &'static str, cause: io::Error) -> OpenError {
        OpenError::Dpdk { action, port: self.name.clone(), cause }
    }

    fn is_af_packet(&self) -> bool {
        self.driver == "net_af_packet"
    }

    fn argument(&self, key: &str) -> Option<usize> {
        let arguments = text(&self.description.arguments);
        arguments
            .split(',')
            .find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
    }

    /// Returns the ring size of a driver that has rings of its own, which a device argument sets.
    fn own_ring_size(&self) -> Option<usize> {
        let is_zero_copy = text(&self.description.arguments).contains("zero-copy=yes");
        match self.driver.as_str() {
            "net_af_packet" => Some(self.argument("framecnt").unwrap_or(512)),
            "net_memif" if !is_zero_copy => Some(1 << self.argument("rsize").unwrap_or(10)),
            _ => None,
        }
    }

    /// The MTU that the port really carries, and the size of an mbuf for it.
    pub fn mtu_and_buffer_len(&self, budget: Budget) -> (usize, usize) {
        let outer =
            self.interface.as_ref().map_or(budget.own_mtu, |interface| interface.mtu.min(MAX_MTU));
        if self.is_af_packet() {
            // This driver claims 1500 whatever its slots hold, and wants an mbuf as large as a slot.
            let slot = self
                .argument("framesz")
                .unwrap_or(MIN_BUFFER_LEN)
                .clamp(MIN_BUFFER_LEN / 4, 1 << 15);
            return (outer.min(slot - SLOT_OVERHEAD), slot);
        }
        let mtu = outer.min(self.description.max_mtu.into());
        // Some NICs use only whole KiB of a buffer.
        (mtu, (mtu + FRAME_OVERHEAD).next_multiple_of(1024).max(MIN_BUFFER_LEN))
    }

    pub fn plan(&self, options: &PortOptions, budget: Budget) -> Result<Setup, OpenError> {
        let (cores, queues) = (options.cores.len(), self.description.max_queues);
        if usize::from(queues) < cores {
            return Err(OpenError::TooFewDpdkQueues { port: self.name.clone(), queues, cores });
        }
        if let Some(interface) =
            self.interface.as_ref().filter(|i| self.is_af_packet() && !i.enabled)
        {
            return Err(OpenError::InterfaceDown(interface.name.clone()));
        }
        // These drivers take all of a NIC's frames, though the kernel keeps its interface.
        if let Some(interface) = &self.interface
            && let Some(subnet) = interface.ipv4.first()
            && (self.driver.contains("mlx") || self.driver == "net_af_xdp")
        {
            let (interface, ip) = (interface.name.clone(), subnet.addr());
            return Err(OpenError::HostUsesDpdkPort { interface, ip });
        }
        let (mtu, buffer_len) = self.mtu_and_buffer_len(budget);
        let rings_hold_mbufs = self.own_ring_size().is_none();
        Ok(Setup {
            // This driver spreads frames over all of its queues, whether they are set up or not.
            rx_queues: if self.is_af_packet() { queues } else { cores as u16 },
            tx_queues: cores as u16,
            rx_ring: options.ring_size.next_power_of_two().min(1 << 15) as u16,
            tx_ring: budget.tx_ring,
            mtu: (mtu as u16).min(self.description.max_mtu),
            buffer_len: buffer_len as u16,
            rings_hold_mbufs,
            // gVNIC uses at most 4096 B of an mbuf. Other drivers turn this on if they need it.
            scatters: self.driver == "net_gve",
            chains: budget.sends_bodies
                && self.description.can_chain != 0
                && bodies::suit(&self.driver, rings_hold_mbufs),
            owns_mtu: self.interface.is_none(),
        })
    }

    pub fn info(&self, setup: &Setup, options: &PortOptions, budget: Budget) -> PortInfo {
        let (name, node) = (&self.name, self.description.numa_node);
        let mut warnings = Vec::new();
        let is_remote = |core: &&usize| {
            let exists = |path: String| Path::new(&path).exists();
            exists(format!("/sys/devices/system/node/node{node}"))
                && !exists(format!("/sys/devices/system/node/node{node}/cpu{core}"))
        };
        if let Some(core) = options.cores.iter().find(is_remote) {
            warnings.push(format!(
                "core {core} is not on NUMA node {node} with {name}: take --cores from \
                 /sys/devices/system/node/node{node}/cpulist"
            ));
        }
        if setup.rx_queues > 1 && self.description.has_rss == 0 && setup.rings_hold_mbufs {
            warnings.push(format!(
                "{name} has no RSS for UDP, so one core may receive everything: give --cores one"
            ));
        }
        let mtu = self.mtu_and_buffer_len(budget).0;
        if budget == Budget::LEAN {
            warnings.push(format!(
                "DPDK is short of memory, so {name} copies each reply and has an MTU of {mtu}: reserve \
                 the hugepages that `swml doctor --backend dpdk --interface {name}` asks for, or raise \
                 -m in --eal if it runs without them"
            ));
        }
        PortInfo {
            name: name.clone(),
            kernel_index: self
                .interface
                .as_ref()
                .filter(|_| self.is_af_packet())
                .map(|it| it.index),
            mode: self.driver.clone(),
            slower_because: None,
            features: setup.chains.then_some(SHARED_BODIES).into_iter().collect(),
            mac: MacAddr(self.description.mac),
            mtu,
            queues: setup.rx_queues.into(),
            ring_size: self.own_ring_size().unwrap_or(setup.rx_ring.into()),
            shares_frames: self.is_af_packet(),
            warnings,
        }
    }
}
