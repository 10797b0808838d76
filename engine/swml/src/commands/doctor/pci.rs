//! What sysfs says about a PCI device.

use std::path::{Path, PathBuf};

use super::files::{core_list, entries, name_of, read};

pub const DEVICES: &str = "/sys/bus/pci/devices";
const MELLANOX: &str = "0x15b3";

#[derive(Clone)]
pub struct Pci {
    pub address: String,
    /// The name of its driver, which is empty if it has none.
    pub driver: String,
    pub is_connectx: bool,
    pub is_virtual_function: bool,
    /// The NUMA node, with its cores.
    pub node: Option<(usize, Vec<usize>)>,
    pub has_rdma_device: bool,
    /// Whether its RDMA device has RoCE on. A ConnectX keeps the device when RoCE is off.
    pub has_roce: bool,
    pub iommu: Option<Iommu>,
}

#[derive(Clone, Default)]
pub struct Iommu {
    /// Whether the device is kept from using physical addresses.
    pub translates: bool,
    /// The other devices in its group whose drivers keep VFIO from opening the group.
    pub busy_neighbours: Vec<String>,
}

impl Pci {
    pub fn gather(address: &str) -> Option<Self> {
        let path = |address: &String| Path::new(DEVICES).join(address);
        let spellings = [address.to_string(), format!("0000:{address}")];
        let address = spellings.into_iter().find(|one| path(one).join("vendor").exists())?;
        let device = path(&address);
        let cores_of =
            |node| Some((node, core_list(format!("/sys/devices/system/node/node{node}/cpulist"))?));
        let rdma_devices: Vec<_> = entries(device.join("infiniband")).collect();
        Some(Self {
            driver: driver_of(&device),
            is_connectx: read::<String>(device.join("vendor")).is_some_and(|id| id == MELLANOX),
            is_virtual_function: device.join("physfn").exists(),
            node: read(device.join("numa_node")).and_then(cores_of),
            has_rdma_device: !rdma_devices.is_empty(),
            has_roce: rdma_devices.iter().any(|rdma| rdma.join("ports/1/gids/0").exists()),
            iommu: Iommu::gather(device.join("iommu_group"), &address),
            address,
        })
    }
}

impl Iommu {
    fn gather(group: PathBuf, address: &str) -> Option<Self> {
        // VFIO makes up a group for each device in its mode without an IOMMU.
        let is_made_up = read::<String>(group.join("name")).is_some_and(|n| n == "vfio-noiommu");
        let is_busy = |device: &PathBuf| {
            !["", "vfio-pci", "pci-stub", "pcieport"].contains(&driver_of(device).as_str())
        };
        let busy = entries(group.join("devices")).filter(is_busy).map(|device| name_of(&device));
        (group.exists() && !is_made_up).then(|| Self {
            translates: read::<String>(group.join("type")).is_some_and(|kind| kind != "identity"),
            busy_neighbours: busy.filter(|other| other != address).collect(),
        })
    }
}

fn driver_of(device: &Path) -> String {
    name_of(&device.join("driver").read_link().unwrap_or_default())
}
