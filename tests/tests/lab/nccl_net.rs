//! The NCCL plugin's transport beside real RDMA, and in a long outage.

use std::{fs, thread, time::Duration};

use swml_tests::{
    Guest, Hardware, Kernel, Lan, Nic, Process, Station,
    nccl::{Driver, plugin},
    nccl_net::Ring,
    require_guest, require_root,
};

#[test]
fn the_plugin_steps_aside_only_for_a_roce_port_that_nccl_would_use() {
    require_guest!();
    let lan = Lan::new(0);
    let hardware = Hardware { kernel: Kernel::Oldest, nics: &[Nic::VIRTIO], ..Hardware::default() };
    let guest = Guest::boot(&lan, hardware);
    Driver::compile("net");
    fs::copy(plugin().with_file_name("nccl-net"), guest.share().join("driver")).unwrap();
    fs::copy(plugin(), guest.share().join("plugin.so")).unwrap();
    let run =
        |prefix| guest.try_sh(&format!("{prefix} driver /share/plugin.so 12 /tmp 0 1 devices"));
    guest.bring_up("eth0");
    guest.sh(
        "modprobe --all crc32_generic rdma_rxe ib_uverbs; rdma link add rxe0 type rxe netdev eth0",
    );
    guest.sh(&format!("ip address add {}/24 dev eth0", Station::worker(0).ip));

    // So far libibverbs has no driver for the device.
    assert!(run("").success().contains("device eth0 10000 /sys/devices/pci"));
    guest.sh("mkdir /etc/libibverbs.d; echo 'driver rxe' >/etc/libibverbs.d/rxe.driver");
    for prefix in ["", "NCCL_IB_DISABLE=0", "NCCL_IB_HCA=mlx5,rxe0:1", "NCCL_IB_HCA=^=rxe"] {
        let phrases = ["steps aside", "RoCE on rxe0:1", "NCCL_NET=swml or NCCL_IB_DISABLE=1"];
        run(prefix).failure(&phrases);
    }
    for prefix in [
        "NCCL_NET=swml",
        "NCCL_IB_DISABLE=1",
        "NCCL_IB_HCA=^rxe",
        "NCCL_IB_HCA=rxe0:2",
        // This is a container that was not given the device.
        "unshare --mount sh -c 'mount -t tmpfs none /dev/infiniband && exec \"$@\"' sh",
        "ip link set lo up; ip link set eth0 down;",
    ] {
        run(prefix).success();
    }
}

#[test]
fn a_transfer_outlasts_an_outage_of_a_minute() {
    require_root!();
    let (lan, ring) = (Lan::new(2), Ring::new(2));
    let ranks = ring.stopped_transfer(&lan, "");
    lan.fabric.sh("ip link set worker1 nomaster");
    ranks.iter().for_each(Process::resume);
    thread::sleep(Duration::from_secs(60));
    lan.fabric.sh("ip link set worker1 master br0");
    for mut rank in ranks {
        rank.wait_within(Duration::from_secs(180)).success();
    }
}
