//! Everything that the checks look at, read once, so that they can be tried on any hardware's facts.

use std::{env, fs, path::Path};

use anyhow::Result;
use caps::{CapSet, CapsHashSet};
use nix::sys::resource::{Resource, getrlimit};
use swml_config::CoreList;
use swml_io::{
    Backend,
    ethtool::{Channels, Driver, Ethtool, Offloads, RxRing, XdpFeatures},
    interface::Interface,
};

pub struct Facts {
    pub backend: Backend,
    /// Empty if the daemon is to choose one.
    pub cores: Vec<usize>,
    pub online_cores: Vec<usize>,
    pub program: String,
    pub kernel: String,
    pub has_af_xdp: bool,
    pub capabilities: CapsHashSet,
    pub in_user_namespace: bool,
    pub memlock_bytes: u64,
    pub rmem_max: Option<usize>,
    pub free_hugepages: u64,
    /// Whether a Linux bridge here passes what it forwards through iptables.
    pub bridge_filters: bool,
    /// `None` for a device that only DPDK can see.
    pub nic: Option<Nic>,
    pub pci: Option<Pci>,
}

pub struct Nic {
    pub interface: Interface,
    pub driver: Driver,
    pub xdp: Option<XdpFeatures>,
    pub channels: Channels,
    pub rx_ring: Option<RxRing>,
    pub offloads: Offloads,
    pub sends_pauses: Option<bool>,
}

pub struct Pci {
    pub address: String,
    pub driver: String,
    /// The NUMA node, with its cores.
    pub node: Option<(usize, Vec<usize>)>,
    /// Whether the NIC's own RDMA engine is on.
    pub has_rdma: bool,
}

impl Facts {
    pub fn gather(name: &str, backend: Backend, cores: Vec<usize>) -> Result<Self> {
        let nic = match Interface::find(name) {
            Err(_) if backend == Backend::Dpdk => None,
            found => Some(Nic::gather(found?)?),
        };
        let has_bridge =
            Interface::all()?.iter().any(|link| link.kind.as_deref() == Some("bridge"));
        let hugepage_sizes =
            fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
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
            free_hugepages: hugepage_sizes
                .filter_map(|size| read::<u64>(size.path().join("free_hugepages")))
                .sum(),
            bridge_filters: has_bridge
                && read("/proc/sys/net/bridge/bridge-nf-call-iptables") == Some(1),
            pci: Pci::gather(nic.as_ref().map_or(name, |nic| &nic.driver.bus)),
            nic,
        })
    }

    pub fn core_count(&self) -> usize {
        self.cores.len().max(1)
    }

    /// The major and minor version.
    pub fn kernel_version(&self) -> (u32, u32) {
        let mut numbers =
            self.kernel.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }
}

impl Nic {
    fn gather(interface: Interface) -> Result<Self> {
        let ethtool = Ethtool::open(&interface.name)?;
        Ok(Self {
            driver: ethtool.driver().unwrap_or_default(),
            xdp: XdpFeatures::of(interface.index),
            channels: ethtool.channels(),
            rx_ring: ethtool.rx_ring(),
            offloads: ethtool.offloads(),
            sends_pauses: ethtool.sends_pauses(),
            interface,
        })
    }
}

impl Pci {
    fn gather(address: &str) -> Option<Self> {
        let devices = Path::new("/sys/bus/pci/devices");
        let is_device = |address: &String| devices.join(address).join("vendor").exists();
        let address =
            [address.to_string(), format!("0000:{address}")].into_iter().find(is_device)?;
        let device = devices.join(&address);
        let driver = fs::read_link(device.join("driver")).unwrap_or_default();
        let cores_of =
            |node| Some((node, core_list(format!("/sys/devices/system/node/node{node}/cpulist"))?));
        Some(Self {
            driver: driver.file_name().unwrap_or_default().display().to_string(),
            node: read(device.join("numa_node")).and_then(cores_of),
            has_rdma: fs::read_dir(device.join("infiniband"))
                .is_ok_and(|mut all| all.next().is_some()),
            address,
        })
    }
}

fn read<T: std::str::FromStr>(path: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn core_list(path: impl AsRef<Path>) -> Option<Vec<usize>> {
    read(path).map(|CoreList(cores)| cores)
}
