//! The unit under systemd and udev, installed by the commands in `docs/guides/deployment.md`.

use std::fs;

use swml_tests::{Guest, Hardware, Netns, Nic, has_program, wait_for_within};

use crate::{
    dpdk::{UIO, VFIO, give_nic_to, has_dpdk},
    rig::Rig,
};

const DEPLOYMENT: &str = include_str!("../../../docs/guides/deployment.md");
/// Runs beside each test, so that a failure prints the daemon's log.
const JOURNAL: &str = "journalctl --follow --lines all --unit swml";

#[test]
fn the_unit_waits_for_an_igb_that_comes_late() {
    if !has_systemd() {
        return;
    }
    let rig = boot(&[Nic::Igb], false);
    let _journal = rig.start(JOURNAL);
    // An emulated host fails too slowly to reach the usual limit of 5 starts in 10 seconds.
    rig.sh("printf '[Manager]\nDefaultStartLimitIntervalSec=1h\nDefaultStartLimitBurst=2\n' \
            >/etc/systemd/system.conf");
    install(&rig, "interface = 'eth0'");
    assert!(!rig.try_sh(&documented("systemctl enable")).status.success());
    wait_for_within(Guest::TIMEOUT, "systemd to keep trying", || {
        assert_ne!(property(&rig, "ActiveState"), "failed");
        (property(&rig, "NRestarts").parse::<u32>().unwrap() > 2).then_some(())
    });

    rig.sh("modprobe igb; udevadm settle");
    rig.address("eth0");
    wait_for_within(Guest::TIMEOUT, "the unit to start", || {
        (property(&rig, "ActiveState") == "active").then_some(())
    });
    assert!(rig.sh(&documented("swml show ports")).contains("zero-copy"));
    rig.sums_verify(1024);

    // Opening the port again takes capabilities that the sandbox must have left.
    rig.sh("ip link set eth0 mtu 1400");
    rig.wait_for_port("the new MTU", |port| port["mtu"] == 1400);
    rig.sums_verify(1024);
    stop(&rig);
}

#[test]
fn the_unit_with_two_virtio_ports_takes_its_host_port_back_from_udev() {
    if !has_systemd() {
        return;
    }
    let rig = boot(&[Nic::VIRTIO; 2], false);
    let _journal = rig.start(JOURNAL);
    // The daemon bridges its ports, so two of them on one Ethernet switch would make a loop.
    rig.lan.fabric.sh("ip link set tap1 nomaster");
    rig.sh("modprobe virtio_net; udevadm settle");
    ["eth0", "eth1"].into_iter().for_each(|interface| rig.bring_up(interface));
    let (ip, mac) = (Rig::SWITCH.ip, "02:00:00:00:01:00");
    let ports =
        format!("interface = ['eth0', 'eth1']\nhost-port = 'swml0'\nip = '{ip}'\nmac = '{mac}'");
    install(&rig, &ports);

    rig.sh(&documented("systemctl enable"));

    // By default udev replaces the MAC only if it wins a race. Here it always does, and last.
    let replaced = rig.sh("mkdir -p /etc/systemd/network
        printf '[Match]\nOriginalName=swml0\n[Link]\nMACAddress=02:00:00:00:02:00\n' \
            >/etc/systemd/network/10-swml0.link
        udevadm settle; udevadm control --reload
        systemctl kill --signal STOP swml
        udevadm trigger --settle --action add /sys/class/net/swml0
        cat /sys/class/net/swml0/address
        systemctl kill --signal CONT swml");
    assert_eq!(replaced, "02:00:00:00:02:00\n");
    wait_for_within(Guest::TIMEOUT, "the host port to have its MAC again", || {
        (rig.sh("cat /sys/class/net/swml0/address").trim() == mac).then_some(())
    });
    assert_eq!(rig.port()["mode"], "copy");
    rig.sums_verify(1024);

    configure(&rig, &format!("{ports}\nbackend = 'af-packet'"));
    rig.sh("sysctl net.ipv4.conf.eth0.rp_filter=0; systemctl restart swml");
    assert_eq!(rig.sh("sysctl --values net.ipv4.conf.eth0.rp_filter"), "1\n");
    rig.sums_verify(1024);
    stop(&rig);
}

#[test]
fn the_unit_runs_dpdk_on_igb_through_vfio() {
    runs_dpdk(VFIO, "swml-dpdk.conf");
}

#[test]
fn the_unit_runs_dpdk_on_igb_through_uio() {
    runs_dpdk(UIO, "swml-uio.conf");
}

fn runs_dpdk(driver: &str, drop_in: &str) {
    if !(has_systemd() && has_dpdk()) {
        return;
    }
    let rig = boot(&[Nic::Igb], driver == VFIO);
    let _journal = rig.start(JOURNAL);
    let (device, ip) = (give_nic_to(&rig, driver), Rig::SWITCH.ip);
    install(
        &rig,
        &format!(
            "backend = 'dpdk'\ninterface = '{device}'\neal = '-a {device}'\n\
             ip = '{ip}'\nhost-port = 'swml0'"
        ),
    );
    rig.sh(&documented(&format!("config/{drop_in}")));
    rig.sh(&format!("udevadm settle; {}", documented("systemctl enable")));
    assert_eq!(rig.port()["mode"], "net_e1000_igb");
    rig.sums_verify(1024);
    stop(&rig);
}

/// If not, skips.
fn has_systemd() -> bool {
    Guest::can_boot() && has_program("systemctl") && has_program("udevadm")
}

fn boot(nics: &[Nic], iommu: bool) -> Rig {
    let rig = Rig::without_drivers(Hardware { nics, iommu, systemd: true, ..Hardware::default() });
    Netns::machine().sh(&format!("cp -r ../config {:?}", rig.share()));
    rig
}

/// The line of the manual that contains `text`, as a command for the guest.
fn documented(text: &str) -> String {
    let mut commands = DEPLOYMENT.lines().filter_map(|line| line.strip_prefix("sudo "));
    format!("cd /share; {}", commands.find(|line| line.contains(text)).expect(text))
}

fn install(rig: &Rig, settings: &str) {
    rig.sh(&documented("config/swml.toml"));
    configure(rig, settings);
    rig.sh(&documented("config/swml.service"));
}

fn configure(rig: &Rig, settings: &str) {
    fs::write(rig.share().join("settings"), settings).unwrap();
    rig.sh("cat /share/settings >/etc/swml/swml.toml");
}

fn property(rig: &Rig, name: &str) -> String {
    rig.sh(&format!("systemctl show swml --value --property {name}")).trim().into()
}

fn stop(rig: &Rig) {
    rig.sh("systemctl stop swml");
    assert_eq!(property(rig, "Result"), "success");
}
