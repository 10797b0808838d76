//! `swml doctor` on badly set-up NICs: its fixes, run as printed, lead to the mode that it predicts.

use serde_json::Value;
use swml_tests::{Guest, Hardware, Kernel, Nic, require_guest, wait_for_within};

use crate::rig::{JUMBO_MTU, Rig};

#[test]
fn fixes_work_on_igb_virtio_vmxnet3_and_vfio_on_the_newest_kernel() {
    require_guest!();
    let virtio = Nic::Virtio { queues: 4, iommu_platform: true };
    let nics = &[Nic::Igb, virtio, Nic::Vmxnet3];
    let rig = Rig::new(Hardware { nics, iommu: true, ..Hardware::default() });
    for (interface, before, after) in [
        ("eth2", "generic", "copy"),
        ("eth1", "copy", "zero-copy"),
        ("eth0", "generic", "zero-copy"),
    ] {
        repair_af_xdp(&rig, interface, before, after);
    }

    // The guest has one CPU, which the doctor rightly complains of.
    for queues in [1, 4] {
        rig.sh(&format!("ethtool -L eth1 combined {queues}"));
        let arguments = "--interface eth1 --cores 0,1";
        rig.sh(&fixes(&examine(&rig, arguments)));
        let report = examine(&rig, arguments);
        assert_eq!((fixes(&report).as_str(), &complaints(&report)[..]), ("", &["cores"][..]));
    }
    rig.sh("ip link set eth1 down");

    rig.sh("echo 8 >/proc/sys/vm/nr_hugepages");
    repair_dpdk(&rig, "vfio-pci");
}

#[test]
fn fixes_work_on_a_bond_virtio_igb_and_uio_on_the_oldest_kernel() {
    require_guest!();
    let nics = &[Nic::VIRTIO, Nic::Igb];
    let rig = Rig::new(Hardware { kernel: Kernel::Oldest, nics, ..Hardware::default() });
    rig.sh("ip link add bond0 type bond; ip link set eth1 master bond0");
    let report = examine(&rig, "--interface bond0");
    assert_eq!(report["mode"], "generic");
    assert!(fixes(&report).contains("ethtool -K eth1 "), "{report:#}");
    rig.sh(&fixes(&report));
    let report = examine(&rig, "--interface bond0");
    assert_eq!((fixes(&report), &report["ready"]), (String::new(), &true.into()), "{report:#}");
    rig.sh("ip link delete bond0");

    for interface in ["eth1", "eth0"] {
        repair_af_xdp(&rig, interface, "generic", "copy");
    }
    repair_dpdk(&rig, "uio_pci_generic");
}

/// Starts from an interface that is down, with a jumbo MTU.
#[track_caller]
fn repair_af_xdp(rig: &Rig, interface: &str, before: &str, after: &str) {
    let arguments = format!("--interface {interface}");
    rig.sh(&format!("ip link set {interface} mtu {JUMBO_MTU}"));
    let report = examine(rig, &arguments);
    assert_eq!((&report["ready"], &report["mode"]), (&false.into(), &before.into()), "{report:#}");
    rig.sh(&fixes(&report));
    wait_until_clean(rig, &arguments);

    rig.address(interface);
    let daemon = rig.serve_in_mode(interface, after);
    if interface == "eth0" {
        rig.sums_verify(2048);
    }
    daemon.stop().success();
    if interface != "eth0" {
        // It would go on answering ARP for the switch's address.
        rig.sh(&format!("ip address flush dev {interface}; ip link set {interface} down"));
    }
}

/// Starts from an `eth0` that has its kernel driver and an address.
#[track_caller]
fn repair_dpdk(rig: &Rig, driver: &str) {
    let report = examine(rig, "--backend dpdk --interface eth0");
    assert_eq!(complaints(&report), ["hugepages", "dpdk"], "{report:#}");
    assert!(!fixes(&report).contains("unbind"), "the host would lose its address: {report:#}");

    rig.sh("ip address flush dev eth0");
    let fixes = fixes(&examine(rig, "--backend dpdk --interface eth0"));
    assert!(fixes.contains(driver), "{fixes}");
    rig.sh(&fixes);
    let arguments = format!("--backend dpdk --interface {}", Nic::pci_address(0));
    assert_eq!(wait_until_clean(rig, &arguments)["mode"], Value::Null);

    rig.sh("modprobe tun");
    let daemon = rig.serve(&format!(
        "{arguments} --eal '-a {}' --ip {} --host-port swml0",
        Nic::pci_address(0),
        Rig::SWITCH.ip
    ));
    rig.sums_verify(1024);
    daemon.stop().success();
}

/// A link takes a while to come up, which is all that may be wrong.
#[track_caller]
fn wait_until_clean(guest: &Guest, arguments: &str) -> Value {
    wait_for_within(Guest::TIMEOUT, "the link to come up", || {
        let report = examine(guest, arguments);
        let complaints = complaints(&report);
        assert!(complaints.iter().all(|&check| check == "link"), "{report:#}");
        assert_eq!((fixes(&report), &report["ready"]), (String::new(), &true.into()), "{report:#}");
        complaints.is_empty().then_some(report)
    })
}

fn examine(guest: &Guest, arguments: &str) -> Value {
    serde_json::from_str(&guest.try_sh(&format!("swml doctor {arguments} --json")).stdout).unwrap()
}

fn findings(report: &Value) -> impl Iterator<Item = &Value> {
    report["findings"].as_array().unwrap().iter()
}

/// The checks that have a warning or a problem.
fn complaints(report: &Value) -> Vec<&str> {
    let bad = findings(report).filter(|it| it["level"] == "warning" || it["level"] == "problem");
    bad.map(|finding| finding["check"].as_str().unwrap()).collect()
}

/// Every command in the report, as one script.
fn fixes(report: &Value) -> String {
    let commands = findings(report).flat_map(|finding| finding["fix"].as_array().unwrap());
    commands.map(|command| command.as_str().unwrap()).collect::<Vec<_>>().join("\n")
}
