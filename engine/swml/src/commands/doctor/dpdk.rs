//! Checks of a device's driver and of hugepages, for the `dpdk` back end.

use caps::Capability::CAP_SYS_ADMIN;
use swml_io::{Backend, OpenError};

use super::{
    facts::Facts,
    finding::{Finding, Level::*},
    pci::{DEVICES, Pci},
};

/// What the EAL takes, and each core's packet buffers at the default ring size, rounded up.
const BASE_MEBIBYTES: u64 = 32;
const MEBIBYTES_PER_CORE: u64 = 88;
/// With this much the daemon still starts, without jumbo frames or shared bodies.
const LEAN_MEBIBYTES_PER_CORE: u64 = 48;

pub fn examine(facts: &Facts) -> Vec<Finding> {
    if facts.backend != Backend::Dpdk {
        let free = facts.hugepages.free_anywhere;
        return vec![
            Fine.of("hugepages", format!("{free} free; only the dpdk back end uses them")),
        ];
    }
    [capabilities(facts), Some(hugepages(facts)), Some(device(facts))]
        .into_iter()
        .flatten()
        .collect()
}

/// Whether DPDK takes the device from the kernel, so that its interface's settings do not matter.
pub fn takes_device(facts: &Facts) -> bool {
    facts.backend == Backend::Dpdk && facts.pci.as_ref().is_some_and(|pci| !pci.is_connectx)
}

fn is_uio(pci: &Pci) -> bool {
    matches!(pci.driver.as_str(), "uio_pci_generic" | "igb_uio")
}

/// Whether the NIC, once it has a suitable driver, must be given physical addresses.
fn uses_physical_addresses(facts: &Facts) -> bool {
    let pci = facts.pci.as_ref().filter(|pci| !pci.is_connectx);
    pci.is_some_and(|pci| pci.iommu.as_ref().is_none_or(|iommu| is_uio(pci) && !iommu.translates))
}

fn capabilities(facts: &Facts) -> Option<Finding> {
    let detail = "without an IOMMU, DPDK needs CAP_SYS_ADMIN for physical addresses: run as root";
    (uses_physical_addresses(facts) && !facts.capabilities.contains(&CAP_SYS_ADMIN))
        .then(|| Problem.of("capabilities", detail))
}

fn hugepages(facts: &Facts) -> Finding {
    let (pages, cores) = (&facts.hugepages, facts.core_count());
    let (free, needed) = (pages.free_mebibytes, BASE_MEBIBYTES + MEBIBYTES_PER_CORE * cores as u64);
    let (level, detail) = if free >= needed {
        return Fine.of("hugepages", format!("{free} MiB are free"));
    } else if free >= BASE_MEBIBYTES + LEAN_MEBIBYTES_PER_CORE * cores as u64 {
        let detail = format!(
            "{free} MiB are free for this device. With under {needed} MiB it may copy each reply, and \
             have an MTU of only 4200"
        );
        (Warning, detail)
    } else if pages.free_anywhere > 0 {
        // The daemon uses hugepages as soon as there are any.
        (Problem, format!("{free} MiB are free for this device, and it needs up to {needed} MiB"))
    } else if uses_physical_addresses(facts) {
        (Problem, "none are free, and without an IOMMU DPDK needs them".into())
    } else {
        (Warning, "none are free, so DPDK will run with --no-huge, which is slower".into())
    };
    let finding = level.of("hugepages", detail);
    let Some(pool) = &pages.pool else { return finding };
    let count = pool.reserved + (needed - free).div_ceil(pool.page_mebibytes);
    finding.fix(format!("echo {count} > {}", pool.file))
}

fn device(facts: &Facts) -> Finding {
    if !cfg!(feature = "dpdk") {
        return Problem.of("dpdk", OpenError::NoDpdk.to_string());
    }
    let Some(pci) = &facts.pci else {
        let detail = "no PCI device has this name: give a NIC's address, or create the device \
                      with --eal '--vdev ...'";
        return Note.of("dpdk", detail);
    };
    let (address, driver) = (&pci.address, pci.driver.as_str());
    if pci.is_connectx {
        return connectx(facts, pci);
    }
    let (is_bound, wanted, why) = match &pci.iommu {
        None => (is_uio(pci) || driver == "vfio-pci", "uio_pci_generic", "has no IOMMU"),
        Some(iommu) if is_uio(pci) && !iommu.translates => (true, "", ""),
        Some(iommu) if !iommu.busy_neighbours.is_empty() => {
            let others = iommu.busy_neighbours.join(", ");
            let detail = format!(
                "{address} shares its IOMMU group with {others}: unbind those from their drivers, \
                 or move the NIC to another slot"
            );
            return Problem.of("dpdk", detail);
        }
        Some(_) => (driver == "vfio-pci", "vfio-pci", "is behind an IOMMU"),
    };
    if is_bound {
        return Fine.of("dpdk", format!("{address} is bound to {driver}"));
    }
    let needs = format!("{address} {why}, so DPDK needs it bound to {wanted}");
    // No printed command may cut the host off.
    if let Some(nic) = facts.nic.as_ref().filter(|_| facts.has_address || facts.is_stacked) {
        let interface = &nic.interface.name;
        let detail = format!(
            "{needs}, but the host uses {interface}: choose another NIC, or remove this one's \
             addresses and the interfaces on top of it, and run this again"
        );
        return Problem.of("dpdk", detail);
    }
    let finding = Problem.of("dpdk", format!("{needs}; then give --interface {address}"));
    rebind(finding.fix(format!("modprobe {wanted}")), pci, wanted)
}

/// DPDK works beside a ConnectX's kernel driver.
fn connectx(facts: &Facts, pci: &Pci) -> Finding {
    let (address, driver) = (&pci.address, pci.driver.as_str());
    let held =
        facts.nic.as_ref().and_then(|nic| Some((&nic.interface.name, nic.interface.ipv4.first()?)));
    if let Some((interface, ip)) = held {
        let detail = format!(
            "DPDK would take the host's traffic for {ip} on {interface}: remove that address and \
             use --host-port, or use --backend af-xdp"
        );
        Problem.of("dpdk", detail)
    } else if matches!(driver, "mlx4_core" | "mlx5_core") {
        let detail = format!(
            "{address} stays bound to {driver}. DPDK takes the interface's traffic, so workers \
             reach the controller through --host-port"
        );
        Note.of("dpdk", detail)
    } else {
        rebind(
            Problem.of("dpdk", format!("{address} is a ConnectX, which needs its own driver")),
            pci,
            "",
        )
    }
}

/// Adds the commands that bind a device to `driver`, or to its own if that is empty.
fn rebind(finding: Finding, pci: &Pci, driver: &str) -> Finding {
    let address = &pci.address;
    let unbind = format!("echo {address} > {DEVICES}/{address}/driver/unbind");
    finding
        .fix(format!("echo '{driver}' > {DEVICES}/{address}/driver_override"))
        .fixes((!pci.driver.is_empty()).then_some(unbind))
        .fix(format!("echo {address} > /sys/bus/pci/drivers_probe"))
}
