//! DPDK's drivers for PCI devices, with hugepages.

use swml_tests::{Hardware, Nic, has_program, require_guest, skip};

use crate::rig::{JUMBO_MTU, Rig, TOFINO_UDP};

pub const VFIO: &str = "vfio-pci";
pub const UIO: &str = "uio_pci_generic";
const HUGEPAGES: usize = 200;

#[test]
fn virtio_through_vfio() {
    runs(Nic::VIRTIO_WITH_IOMMU, VFIO, "net_virtio");
}

#[test]
fn virtio_through_uio() {
    runs(Nic::VIRTIO, UIO, "net_virtio");
}

#[test]
fn igb_through_vfio() {
    runs(Nic::Igb, VFIO, "net_e1000_igb");
}

#[test]
fn igb_through_uio() {
    runs(Nic::Igb, UIO, "net_e1000_igb");
}

#[test]
fn e1000e_through_vfio() {
    runs(Nic::E1000e, VFIO, "net_e1000_em");
}

#[test]
fn e1000e_through_uio() {
    runs(Nic::E1000e, UIO, "net_e1000_em");
}

fn runs(nic: Nic, driver: &str, mode: &str) {
    require_guest!();
    if !has_dpdk() {
        return;
    }
    let rig = Rig::without_drivers(Hardware {
        nics: &[nic],
        iommu: driver == VFIO,
        ..Hardware::default()
    });
    let (device, ip) = (give_nic_to(&rig, driver), Rig::SWITCH.ip);
    let daemon = rig.serve(&format!(
        "--backend dpdk --interface {device} --eal '-a {device}' --ip {ip} --host-port swml0"
    ));
    assert_eq!(rig.port()["mode"], mode);
    daemon.wait_for_log("shared-bodies");
    let free = rig.sh("cat /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    assert!(free.trim().parse::<usize>().unwrap() < HUGEPAGES, "no hugepage is in use");

    rig.sums_verify(1024);
    rig.sums_verify(4096);
    let [report, _] = rig.verify(rig.start_job("--type f32 --iterations 3"));
    assert_eq!(report["payload"], swml_wire::native::payload_within(JUMBO_MTU));
    rig.sums_verify_across(TOFINO_UDP, |up| rig.set_link(0, up));
    if (nic, driver) == (Nic::Igb, VFIO) {
        rig.lent_buffers_outlast_trouble(|up| rig.set_link(0, up));
    }
    rig.stop_without_leaks(daemon);
}

/// If not, skips.
pub fn has_dpdk() -> bool {
    if !cfg!(feature = "dpdk") {
        skip("the dpdk feature");
        return false;
    }
    has_program("dpdk-devbind.py")
}

/// Reserves hugepages and binds the first NIC to `driver`. Returns its PCI address.
pub fn give_nic_to(rig: &Rig, driver: &str) -> String {
    let device = Nic::pci_address(0);
    // Loading all of Debian's drivers would take an emulated CPU longer than the test.
    rig.sh("mkdir /tmp/pmds; cd /usr/lib/*/dpdk/pmds-*
            for name in bus_pci bus_vdev mempool_ring net_e1000 net_virtio; do
                cp -a librte_$name.* /tmp/pmds
            done
            mount --bind /tmp/pmds $PWD");
    rig.sh(&format!(
        "sysctl vm.nr_hugepages={HUGEPAGES}; modprobe {driver}
         dpdk-devbind.py --bind {driver} {device}"
    ));
    device
}
