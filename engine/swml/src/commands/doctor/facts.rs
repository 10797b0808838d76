//! Everything that the checks look at, read once, so that tests can make up any hardware.

use std::{env, path::Path};

use anyhow::Result;
use caps::{CapSet, Capability::CAP_IPC_LOCK, CapsHashSet};
use nix::sys::resource::{Resource, getrlimit};
use swml_config::DEFAULT_RING_SIZE;
use swml_io::{
    Backend, Hazard,
    ethtool::{Channels, Driver, Ethtool, Offloads, RxRing, XdpFeatures},
    interface::Interface,
    interfaces::Interfaces,
};

use super::{
    attached::{self, Attached},
    drivers::Traits,
    files::{core_list, entries, field, name_of, read},
    irq::Interrupt,
    pci::Pci,
};

/// The bit of a virtio device's features that QEMU's `iommu_platform` sets.
const VIRTIO_ACCESS_PLATFORM: usize = 33;

pub struct Facts {
    pub backend: Backend,
    /// The poll cores. The list is empty if the daemon is to choose one.
    pub cores: Vec<usize>,
    pub online_cores: Vec<usize>,
    pub program: String,
    pub kernel: String,
    pub has_af_xdp: bool,
    pub capabilities: CapsHashSet,
    pub in_user_namespace: bool,
    pub memlock_bytes: u64,
    pub rmem_max: Option<usize>,
    pub hugepages: Hugepages,
    /// Whether a Linux bridge here passes what it forwards through iptables.
    pub bridge_filters: bool,
    /// There is no NIC for a device that only DPDK can see.
    pub nic: Option<Nic>,
    /// The NICs under the interface, if it is a bond, a bridge or a VLAN.
    pub lower_nics: Vec<Nic>,
    /// Whether the interface is over or under another.
    pub is_stacked: bool,
    pub has_address: bool,
    pub needs_generic_xdp: Option<String>,
    /// Why `swml serve` would find no address to take, and whether the interface has only IPv6.
    pub no_address: Option<(String, bool)>,
    pub hazards: Vec<Hazard>,
    pub pci: Option<Pci>,
}

#[derive(Clone)]
pub struct Nic {
    pub interface: Interface,
    pub driver: Driver,
    pub pci: Option<Pci>,
    pub xdp: Option<XdpFeatures>,
    pub programs: Vec<Attached>,
    /// This is true for virtio without `iommu_platform`, which claims zero-copy and then refuses it.
    pub bypasses_dma_api: bool,
    pub channels: Channels,
    pub steering_rules: usize,
    pub rx_ring: Option<RxRing>,
    pub offloads: Offloads,
    pub changeable: Offloads,
    pub sends_pauses: Option<bool>,
    pub has_pfc: bool,
    pub interrupts: Vec<Interrupt>,
    pub defers_interrupts: bool,
}

#[derive(Default)]
pub struct Hugepages {
    pub free_anywhere: u64,
    /// What is free on the device's NUMA node, or anywhere if it has no node.
    pub free_mebibytes: u64,
    /// That node's pages of the default size.
    pub pool: Option<Pool>,
}

pub struct Pool {
    /// The file in which `reserved` is set.
    pub file: String,
    pub reserved: u64,
    pub page_mebibytes: u64,
}

impl Facts {
    pub fn gather(name: &str, backend: Backend, cores: Vec<usize>) -> Result<Self> {
        let interfaces = Interfaces::read()?;
        let (interface, device) = match interfaces.find(name) {
            Err(_) if backend == Backend::Dpdk => {
                let pci = Pci::gather(name);
                (pci.as_ref().and_then(|pci| interface_of(&interfaces, pci)), pci)
            }
            found => (Some(found?), None),
        };
        let nic = interface.map(Nic::gather).transpose()?;
        let lower = interface.iter().flat_map(|it| interfaces.receiving_devices(it));
        let lower = lower.filter(|&lower| Some(lower) != interface).map(Nic::gather);
        let pci = device.or_else(|| nic.as_ref()?.pci.clone());
        Ok(Self {
            backend,
            cores,
            online_cores: core_list("/sys/devices/system/cpu/online").unwrap_or_default(),
            program: env::current_exe().map_or("swml".into(), |path| path.display().to_string()),
            kernel: read("/proc/sys/kernel/osrelease").unwrap_or_default(),
            has_af_xdp: read("/proc/net/protocols")
                .is_none_or(|all: String| all.contains("\nXDP ")),
            capabilities: caps::read(None, CapSet::Effective)?,
            in_user_namespace: read::<String>("/proc/self/uid_map")
                .is_some_and(|map| !map.ends_with(" 4294967295")),
            memlock_bytes: getrlimit(Resource::RLIMIT_MEMLOCK)?.0,
            rmem_max: read("/proc/sys/net/core/rmem_max"),
            hugepages: Hugepages::gather(pci.as_ref().and_then(|pci| Some(pci.node.as_ref()?.0))),
            bridge_filters: interfaces.list.iter().any(|link| link.is("bridge"))
                && read("/proc/sys/net/bridge/bridge-nf-call-iptables") == Some(1),
            lower_nics: lower.collect::<Result<_>>()?,
            is_stacked: interface.is_some_and(|it| {
                interfaces.stack(it).len() > 1 || !interfaces.below(it).is_empty()
            }),
            has_address: interface.is_some_and(|it| !interfaces.addresses_behind(it).is_empty()),
            needs_generic_xdp: interface.and_then(|it| interfaces.needs_generic_xdp(it)),
            no_address: interface
                .filter(|it| backend != Backend::Dpdk && it.nets_for(backend).next().is_none())
                .map(|it| (interfaces.why_no_address(it, backend), it.nets().next().is_some())),
            hazards: interface.map(|it| interfaces.hazards(it, backend, None)).unwrap_or_default(),
            nic,
            pci,
        })
    }

    /// The daemon's own choice is the last core.
    pub fn poll_cores(&self) -> &[usize] {
        let last = self.online_cores.len().saturating_sub(1);
        if self.cores.is_empty() { &self.online_cores[last..] } else { &self.cores }
    }

    pub fn core_count(&self) -> usize {
        self.cores.len().max(1)
    }

    /// Whether frames keep the queues that the NICs under the interface gave them.
    pub fn has_members_queues(&self) -> bool {
        self.nic.as_ref().is_some_and(|nic| nic.interface.is("bond") || nic.interface.is("team"))
    }

    /// The MiB of packet buffers that AF_XDP locks on `nic`, the port's interface.
    pub fn locked_mebibytes(&self, nic: &Nic, zero_copy: bool) -> usize {
        let members = self.lower_nics.iter().filter(|_| self.has_members_queues());
        let queues = members.map(|member| member.channels.rx).max().unwrap_or(nic.channels.rx);
        let hardware_ring = zero_copy.then(|| nic.rx_ring.map_or(0, |ring| ring.size));
        let (mtu, cores) = (nic.interface.mtu, self.core_count());
        swml_io::xdp_locked_mebibytes(mtu, DEFAULT_RING_SIZE, hardware_ring, queues, cores)
    }

    pub fn can_lock(&self, mebibytes: usize) -> bool {
        self.capabilities.contains(&CAP_IPC_LOCK) || self.memlock_bytes >> 20 >= mebibytes as u64
    }

    /// The major and minor version.
    pub fn kernel_version(&self) -> (u32, u32) {
        let mut numbers =
            self.kernel.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }
}

fn interface_of<'a>(interfaces: &'a Interfaces, pci: &Pci) -> Option<&'a Interface> {
    let driver = |interface: &Interface| Ethtool::open(&interface.name).ok()?.driver();
    interfaces.list.iter().find(|it| driver(it).is_some_and(|driver| driver.bus == pci.address))
}

impl Nic {
    fn gather(interface: &Interface) -> Result<Self> {
        let ethtool = Ethtool::open(&interface.name)?;
        let driver = ethtool.driver().unwrap_or_default();
        let virtio_features =
            read::<String>(format!("/sys/class/net/{}/device/features", interface.name))
                .filter(|_| driver.name == "virtio_net");
        let pci = Pci::gather(&driver.bus);
        Ok(Self {
            interrupts: pci.as_ref().map(Interrupt::all).unwrap_or_default(),
            defers_interrupts: interface.defers_interrupts(),
            pci,
            xdp: XdpFeatures::of(interface.index),
            programs: attached::programs(interface.index)?,
            bypasses_dma_api: virtio_features
                .is_some_and(|bits| bits.as_bytes().get(VIRTIO_ACCESS_PLATFORM) == Some(&b'0')),
            channels: ethtool.channels(),
            steering_rules: ethtool.steering_rules().unwrap_or(0),
            rx_ring: ethtool.rx_ring(),
            offloads: ethtool.offloads(),
            changeable: ethtool.changeable_offloads(),
            sends_pauses: ethtool.sends_pauses(),
            has_pfc: ethtool.has_pfc() == Some(true),
            interface: interface.clone(),
            driver,
        })
    }

    pub fn traits(&self) -> Traits {
        Traits::of(&self.driver.name)
    }
}

impl Hugepages {
    fn gather(node: Option<usize>) -> Self {
        const ALL: &str = "/sys/kernel/mm/hugepages";
        let near =
            node.map_or(ALL.into(), |n| format!("/sys/devices/system/node/node{n}/hugepages"));
        let free = |size: &Path| read::<u64>(size.join("free_hugepages"));
        let free_kibibytes = |size: &Path| {
            let name = name_of(size);
            let page: u64 = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
            Some(page * free(size)?)
        };
        let pool = || {
            let page: u64 = field(&read::<String>("/proc/meminfo")?, "Hugepagesize")?;
            let file = format!("{near}/hugepages-{page}kB/nr_hugepages");
            Some(Pool { reserved: read(&file)?, page_mebibytes: page.div_ceil(1024), file })
        };
        Self {
            free_anywhere: entries(ALL).filter_map(|size| free(&size)).sum(),
            free_mebibytes: entries(&near).filter_map(|s| free_kibibytes(&s)).sum::<u64>() / 1024,
            pool: pool(),
        }
    }
}
