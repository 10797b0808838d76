//! The checks on hardware that the test machine lacks. `tests/` runs the command on real interfaces.

use swml_io::{
    Backend,
    ethtool::{Channels, Driver, Offloads, RxRing, XdpFeatures},
};

use super::{
    Facts, Level, examine,
    facts::{Nic, Pci},
};

/// A well set-up server with one poll core.
fn healthy() -> Facts {
    let here = Facts::gather("lo", Backend::AfXdp, vec![2]).unwrap();
    let mut interface = here.nic.unwrap().interface;
    (interface.name, interface.mtu, interface.is_loopback) = ("eth0".into(), 9000, false);
    (interface.enabled, interface.link) = (true, swml_io::Link::Up);
    Facts {
        online_cores: (0..8).collect(),
        kernel: "6.12.4-amd64".into(),
        has_af_xdp: true,
        capabilities: caps::all(),
        in_user_namespace: false,
        bridge_filters: false,
        nic: Some(Nic {
            interface,
            driver: Driver { name: "mlx5_core".into(), bus: "0000:3b:00.0".into() },
            xdp: Some(XdpFeatures { redirect: true, zero_copy: true, multi_buffer: true }),
            channels: Channels { rx: 1, tx: 1, max: 8, combined: true },
            rx_ring: Some(RxRing { size: 4096, max: 8192 }),
            offloads: Offloads { gro: true, ..Offloads::default() },
            sends_pauses: Some(true),
        }),
        pci: Some(Pci {
            address: "0000:3b:00.0".into(),
            driver: "mlx5_core".into(),
            node: Some((0, vec![0, 1, 2, 3])),
            has_rdma: false,
        }),
        ..here
    }
}

fn nic(facts: &mut Facts) -> &mut Nic {
    facts.nic.as_mut().unwrap()
}

/// Everything but what is fine, as it is printed.
fn complaints(change: fn(&mut Facts)) -> String {
    let mut facts = healthy();
    change(&mut facts);
    let findings = examine(&facts).into_iter().filter(|finding| finding.level != Level::Fine);
    findings.map(|finding| finding.to_string()).collect()
}

#[test]
fn a_healthy_server_gets_no_complaint() {
    assert_eq!(complaints(|_| {}), "");
}

#[test]
fn each_trap_is_found_with_its_fix() {
    type Trap = (fn(&mut Facts), &'static str);
    let traps: &[Trap] = &[
        (
            |f| f.kernel = "5.4.0-42-generic".into(),
            "PROBLEM  kernel        Linux 5.4.0-42-generic is older",
        ),
        (|f| f.kernel = "6.1.0".into(), "$ ip link set eth0 mtu 3498"),
        (|f| f.has_af_xdp = false, "CONFIG_XDP_SOCKETS"),
        (|f| f.in_user_namespace = true, "--backend af-packet"),
        (|f| f.cores = vec![8], "core 8 does not exist"),
        (|f| f.cores = vec![], "core 7 is not on node 0 with the NIC: use --cores 3"),
        (|f| f.bridge_filters = true, "bridge-nf-call-iptables=0"),
        (|f| (f.backend, f.free_hugepages) = (Backend::Dpdk, 0), "$ sysctl -w vm.nr_hugepages"),
        (
            |f| (f.backend, f.rmem_max, f.capabilities) = (Backend::Udp, Some(212_992), [].into()),
            "$ sysctl -w net.core.rmem_max=",
        ),
        (
            |f| f.pci.as_mut().unwrap().has_rdma = true,
            "$ devlink dev param set pci/0000:3b:00.0 name enable_roce value false cmode driverinit",
        ),
        (
            |f| nic(f).offloads = Offloads { strips_vlan: true, gro: true, lro: true },
            "$ ethtool -K eth0 rxvlan off lro off\n",
        ),
        (|f| f.backend = Backend::AfPacket, "$ ethtool -K eth0 gro off"),
        (|f| nic(f).rx_ring = Some(RxRing { size: 512, max: 2048 }), "$ ethtool -G eth0 rx 2048"),
        (|f| nic(f).sends_pauses = Some(false), "$ ethtool -A eth0 rx on tx on"),
        (|f| nic(f).driver.name = "ena".into(), "$ ip link set eth0 mtu 3498"),
        (
            |f| {
                (nic(f).driver.name, nic(f).channels.rx, nic(f).channels.tx) =
                    ("virtio_net".into(), 8, 8)
            },
            "may refuse XDP with more than 4",
        ),
        (
            |f| (nic(f).interface.name, nic(f).interface.enabled) = ("a;b\x1b".into(), false),
            "$ ip link set 'a;b?' up",
        ),
    ];
    for &(change, expected) in traps {
        let said = complaints(change);
        assert!(said.contains(expected), "no {expected:?} in:\n{said}");
    }
}
