//! AF_XDP on each driver, on the oldest and the newest kernel.

use swml_tests::{
    Hardware,
    Kernel::{self, Newest, Oldest},
    Nic, require_guest,
};

use crate::rig::{JUMBO_MTU, Rig, TOFINO_ROCE, TOFINO_UDP};

#[test]
fn virtio_on_the_oldest_kernel() {
    runs(Nic::VIRTIO, Oldest, "copy", "generic");
}

#[test]
fn virtio_on_the_newest_kernel() {
    runs(Nic::VIRTIO, Newest, "copy", "copy");
}

#[test]
fn virtio_in_zero_copy_on_the_newest_kernel() {
    runs(Nic::VIRTIO_WITH_IOMMU, Newest, "zero-copy", "copy");
}

#[test]
fn igb_on_the_oldest_kernel() {
    runs(Nic::Igb, Oldest, "copy", "generic");
}

#[test]
fn igb_in_zero_copy_on_the_newest_kernel() {
    runs(Nic::Igb, Newest, "zero-copy", "generic");
}

#[test]
fn e1000e_on_the_oldest_kernel() {
    runs(Nic::E1000e, Oldest, "generic", "generic");
}

#[test]
fn e1000e_on_the_newest_kernel() {
    runs(Nic::E1000e, Newest, "generic", "generic");
}

#[test]
fn the_doctors_settings_lead_to_busy_polling_and_free_hugepages_are_used() {
    require_guest!();
    let rig = Rig::new(Hardware { nics: &[Nic::Igb], cpus: 2, ..Hardware::default() });
    rig.address("eth0");
    let daemon = rig.serve_in_mode("eth0", "zero-copy");
    assert!(!daemon.log().contains("with="), "{}", daemon.log());
    daemon.stop().success();

    let spares_poll_cores =
        || rig.try_sh("swml doctor --interface eth0").stdout.contains("none of the NIC's can go");
    assert!(!spares_poll_cores());
    rig.sh("swml doctor --interface eth0 | sed -n 's/^ *$ echo/echo/p' | sh -e");
    assert!(spares_poll_cores());
    rig.sh("echo 32 >/proc/sys/vm/nr_hugepages");
    let daemon = rig.serve_in_mode("eth0", "zero-copy");
    daemon.wait_for_log("busy-poll,hugepages");
    // Busy polling does not run this queue. With one packet in flight, every reply must wake it.
    rig.sh("grep eth0-tx-0 /proc/interrupts");
    rig.verify(rig.start_job("--payload 1024 --window 1 --iterations 50"));
    rig.sums_verify(1024);
    rig.sums_verify_across(TOFINO_UDP, |up| rig.set_link(0, up));
    let counters = rig.sh("grep TcpExt /proc/net/netstat");
    let [names, values] = [0, 1].map(|line| counters.lines().nth(line).unwrap().split(' '));
    let (_, polled) = names.zip(values).find(|(name, _)| *name == "BusyPollRxPackets").unwrap();
    assert_ne!(polled, "0");
    assert_ne!(rig.sh("cat /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages").trim(), "32");
    daemon.stop().success();
}

fn runs(nic: Nic, kernel: Kernel, mode: &str, jumbo_mode: &str) {
    require_guest!();
    let rig = Rig::new(Hardware { kernel, nics: &[nic], ..Hardware::default() });
    rig.address("eth0");
    let daemon = rig.serve_in_mode("eth0", mode);
    rig.sums_verify(1024);
    rig.sums_verify_across(TOFINO_UDP, |up| rig.set_link(0, up));
    // This one makes the driver free its rings, and fill them again.
    let set_interface = |up| {
        rig.sh(if up { "ip link set eth0 up" } else { "ip link set eth0 down" });
    };
    rig.sums_verify_across(TOFINO_ROCE, set_interface);
    if (nic, mode) == (Nic::Igb, "zero-copy") {
        rig.lent_buffers_outlast_trouble(set_interface);
    }
    assert_eq!(rig.port()["mode"], mode);
    rig.stop_without_leaks(daemon);

    rig.sh(&format!("ip link set eth0 mtu {JUMBO_MTU}"));
    rig.bring_up("eth0");
    let daemon = rig.serve_in_mode("eth0", jumbo_mode);
    // Frames can span several buffers only from Linux 6.6.
    rig.sums_verify(if kernel == Oldest { 2048 } else { 4096 });

    rig.sh("ip link set eth0 mtu 1500");
    rig.wait_for_port("the first mode again", |port| port["mtu"] == 1500 && port["mode"] == mode);
    rig.sums_verify(1024);
    rig.stop_without_leaks(daemon);
}
