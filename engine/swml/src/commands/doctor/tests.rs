//! The checks on hardware that the test machine lacks. `tests/` runs the command on real interfaces.

use swml_io::{
    Backend,
    ethtool::{Channels, Driver, Offloads, RxRing, XdpFeatures},
};

use super::{
    Facts, Level,
    attached::Attached,
    examine,
    facts::{Hugepages, Nic, Pool},
    irq::Interrupt,
    pci::{Iommu, Pci},
    predicted_mode,
};

const COPY: XdpFeatures = XdpFeatures {
    redirect: true,
    zero_copy: false,
    multi_buffer: false,
    zero_copy_multi_buffer: false,
};
const ZERO_COPY: XdpFeatures = XdpFeatures { zero_copy: true, ..COPY };
const MULTI_BUFFER: XdpFeatures = XdpFeatures { multi_buffer: true, ..ZERO_COPY };
const EVERYTHING: XdpFeatures = XdpFeatures { zero_copy_multi_buffer: true, ..MULTI_BUFFER };

/// A well set-up server with an E810 and one poll core.
fn healthy() -> Facts {
    let here = Facts::gather("lo", Backend::AfXdp, vec![2]).unwrap();
    let mut interface = here.nic.unwrap().interface;
    (interface.name, interface.mtu, interface.is_loopback) = ("eth0".into(), 9000, false);
    (interface.enabled, interface.link) = (true, swml_io::LinkState::Up);
    interface.ipv4 = vec!["198.18.0.254/24".parse().unwrap()];
    let pci = Pci {
        address: "0000:3b:00.0".into(),
        driver: "ice".into(),
        is_connectx: false,
        is_virtual_function: false,
        node: Some((0, vec![0, 1, 2, 3])),
        has_rdma_device: false,
        has_roce: false,
        iommu: Some(Iommu { translates: true, busy_neighbours: Vec::new() }),
    };
    let pool = Pool { file: "nr_hugepages".into(), reserved: 0, page_mebibytes: 2 };
    Facts {
        online_cores: (0..8).collect(),
        kernel: "6.12.4-amd64".into(),
        has_af_xdp: true,
        capabilities: caps::all(),
        in_user_namespace: false,
        hugepages: Hugepages { pool: Some(pool), ..Hugepages::default() },
        bridge_filters: false,
        nic: Some(Nic {
            interface,
            driver: Driver { name: pci.driver.clone(), bus: pci.address.clone() },
            pci: Some(pci.clone()),
            xdp: Some(EVERYTHING),
            programs: Vec::new(),
            bypasses_dma_api: false,
            channels: Channels { rx: 1, tx: 1, max: 8, combined: true },
            steering_rules: 0,
            rx_ring: Some(RxRing { size: 4096, max: 8192 }),
            offloads: Offloads { gro: true, ..Offloads::default() },
            changeable: Offloads {
                strips_vlan: true,
                gro: true,
                hardware_gro: true,
                lro: true,
                ntuple: true,
            },
            sends_pauses: Some(true),
            has_pfc: false,
            interrupts: vec![Interrupt { number: 40, cores: vec![0] }],
            defers_interrupts: true,
        }),
        is_stacked: false,
        has_address: false,
        no_address: None,
        hazards: Vec::new(),
        pci: Some(pci),
        ..here
    }
}

fn nic(facts: &mut Facts) -> &mut Nic {
    facts.nic.as_mut().unwrap()
}

/// Everything but what is fine, as it is printed.
fn complaints(change: impl Fn(&mut Facts)) -> String {
    let mut facts = healthy();
    change(&mut facts);
    let findings = examine(&facts).into_iter().filter(|finding| finding.level != Level::Fine);
    findings.map(|finding| finding.to_string()).collect()
}

/// Every command that is printed, in order.
fn fixes(change: impl Fn(&mut Facts)) -> Vec<String> {
    let mut facts = healthy();
    change(&mut facts);
    examine(&facts).into_iter().flat_map(|finding| finding.fix).collect()
}

fn set_queues(facts: &mut Facts, count: usize) {
    (nic(facts).channels.rx, nic(facts).channels.tx) = (count, count);
}

/// Changes the device, as both the host and its interface have it.
fn change_pci(facts: &mut Facts, change: impl Fn(&mut Pci)) {
    change(facts.pci.as_mut().unwrap());
    nic(facts).pci = facts.pci.clone();
}

fn connectx(facts: &mut Facts) {
    (nic(facts).driver.name, nic(facts).xdp) = ("mlx5_core".into(), Some(MULTI_BUFFER));
    nic(facts).interface.mtu = 1500;
    change_pci(facts, |pci| {
        (pci.driver, pci.is_connectx, pci.has_rdma_device) = ("mlx5_core".into(), true, true);
    });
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
        (|f| f.kernel = "6.5.0".into(), "payloads of at most 2048 B"),
        (|f| f.has_af_xdp = false, "CONFIG_XDP_SOCKETS"),
        (|f| f.in_user_namespace = true, "--backend af-packet"),
        (|f| f.cores = vec![8], "core 8 does not exist"),
        (|f| f.cores = vec![], "core 7 is not on node 0 with the NIC: use --cores 3"),
        (|f| f.bridge_filters = true, "bridge-nf-call-iptables=0"),
        (
            |f| (f.backend, f.rmem_max, f.capabilities) = (Backend::Udp, Some(212_992), [].into()),
            "$ sysctl -w net.core.rmem_max=",
        ),
        (
            |f| (nic(f).offloads.strips_vlan, nic(f).offloads.lro) = (true, true),
            "$ ethtool -K eth0 rxvlan off lro off\n",
        ),
        (
            |f| (nic(f).offloads.strips_vlan, nic(f).changeable.strips_vlan) = (true, false),
            "note     offloads      the NIC strips VLAN tags before XDP sees them, which cannot",
        ),
        (
            |f| nic(f).programs = vec![Attached { hook: "xdpgeneric", holder: None }],
            "$ ip link set eth0 xdpgeneric off",
        ),
        (|f| f.backend = Backend::AfPacket, "$ ethtool -K eth0 gro off"),
        (|f| nic(f).rx_ring = Some(RxRing { size: 512, max: 2048 }), "$ ethtool -G eth0 rx 2048"),
        (|f| nic(f).sends_pauses = Some(false), "$ ethtool -A eth0 rx on tx on"),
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

#[test]
fn the_mode_follows_the_driver_and_the_mtu() {
    // A kernel before 6.3 reports no features.
    for (driver, xdp, mtu, mode, better_mtu) in [
        ("ice", Some(EVERYTHING), 9000, "zero-copy", None),
        ("ice", None, 3046, "zero-copy", None),
        ("ice", None, 3498, "generic", Some(3046)),
        ("ixgbe", Some(ZERO_COPY), 3498, "generic", Some(3046)),
        ("igc", Some(ZERO_COPY), 3046, "generic", Some(1500)),
        ("mlx5_core", Some(MULTI_BUFFER), 3814, "zero-copy", None),
        ("mlx5_core", Some(MULTI_BUFFER), 9000, "copy", Some(3046)),
        ("mlx5_core", None, 9000, "generic", Some(3046)),
        ("bnxt_en", None, 9000, "copy", None),
        ("gve", Some(ZERO_COPY), 8896, "generic", Some(2032)),
        ("gve", None, 8896, "generic", None),
        ("e1000e", Some(XdpFeatures::default()), 9000, "generic", None),
    ] {
        let mut facts = healthy();
        let nic = nic(&mut facts);
        (nic.driver.name, nic.xdp, nic.interface.mtu) = (driver.into(), xdp, mtu);
        assert_eq!(predicted_mode(&facts), Some(mode), "{driver} at {mtu}");
        let findings = examine(&facts).into_iter().filter(|finding| finding.check == "xdp-mtu");
        let expected = better_mtu.map(|mtu| format!("ip link set eth0 mtu {mtu}"));
        assert_eq!(findings.flat_map(|finding| finding.fix).next(), expected, "{driver} at {mtu}");
    }
}

#[test]
fn one_run_finds_everything_that_keeps_a_driver_from_xdp() {
    // Neither driver reports any feature in this state.
    let ena = |facts: &mut Facts| {
        (nic(facts).driver.name, nic(facts).xdp) = ("ena".into(), Some(XdpFeatures::default()));
        set_queues(facts, 8);
    };
    assert!(complaints(ena).contains("generic mode, and copy after the fixes"));
    assert_eq!(fixes(ena), ["ip link set eth0 mtu 3046", "ethtool -L eth0 combined 1"]);
    let merging = |facts: &mut Facts| {
        connectx(facts);
        (nic(facts).xdp, nic(facts).offloads.hardware_gro) = (Some(XdpFeatures::default()), true);
    };
    assert!(complaints(merging).contains("generic mode, and zero-copy after the fixes"));
    assert_eq!(fixes(merging), ["ethtool -K eth0 rx-gro-hw off"]);
}

#[test]
fn a_memlock_limit_that_suits_only_copy_mode_is_a_warning() {
    let mut facts = healthy();
    facts.capabilities.remove(&caps::Capability::CAP_IPC_LOCK);
    (facts.memlock_bytes, nic(&mut facts).interface.mtu) = (16 << 20, 1500);
    assert_eq!(predicted_mode(&facts), Some("copy"));
    let memlock = examine(&facts).into_iter().find(|finding| finding.check == "memlock");
    assert_eq!(memlock.unwrap().level, Level::Warning);
}

#[test]
fn a_bond_gets_its_queues_from_its_members() {
    let bond = |facts: &mut Facts| {
        facts.cores = vec![2, 3];
        nic(facts).changeable.ntuple = false;
        nic(facts).offloads.gro = false;
        facts.lower_nics = vec![nic(facts).clone()];
        let bond = nic(facts);
        (bond.interface.name, bond.interface.kind) = ("bond0".into(), Some("bond".into()));
        bond.channels.max = 1;
    };
    assert_eq!(fixes(bond), ["ethtool -L eth0 combined 2"]);
}

#[test]
fn no_fix_takes_a_core_its_queue() {
    let said = complaints(|facts| {
        (nic(facts).driver.name, nic(facts).channels.max) = ("ena".into(), 2);
        facts.cores = vec![2, 3];
        set_queues(facts, 2);
    });
    assert!(said.contains("more than 1: use fewer cores") && !said.contains("-L"), "{said}");
}

#[test]
fn steering_rules_spread_the_stock_threads_over_the_cores() {
    let with = |change: fn(&mut Nic)| {
        fixes(|facts| {
            facts.cores = vec![1, 2, 3];
            set_queues(facts, 3);
            change(nic(facts));
        })
    };
    let rule = |(port, queue)| {
        format!("ethtool -N eth0 flow-type udp4 src-port {port} dst-port 48864 action {queue}")
    };
    let rules = [(4000, 0), (4001, 1), (4002, 2), (4003, 0)].map(rule);
    assert_eq!(with(|_| {}), [&["ethtool -K eth0 ntuple on".into()], &rules[..]].concat());
    assert_eq!(with(|nic| nic.offloads.ntuple = true), rules);
    assert_eq!(with(|nic| nic.steering_rules = 4), [""; 0]);
    assert_eq!(with(|nic| nic.changeable.ntuple = false), [""; 0]);
    assert_eq!(with(|nic| nic.driver.name = "igb".into()), [""; 0]);
}

#[test]
fn interrupts_move_to_the_other_cores_of_the_nics_node() {
    let on = |number, cores: &[usize]| Interrupt { number, cores: cores.into() };
    let interrupts = vec![on(40, &[2]), on(41, &[5]), on(42, &[0, 1, 2, 3])];
    assert_eq!(
        fixes(|facts| nic(facts).interrupts = interrupts.clone()),
        ["echo 0 >/proc/irq/40/smp_affinity_list", "echo 1 >/proc/irq/42/smp_affinity_list"]
    );
}

#[test]
fn an_e810_gets_only_commands_that_it_accepts() {
    let with_rdma_and_pfc = fixes(|facts| {
        change_pci(facts, |pci| pci.has_rdma_device = true);
        (nic(facts).sends_pauses, nic(facts).has_pfc) = (Some(false), true);
        set_queues(facts, 8);
    });
    assert_eq!(
        with_rdma_and_pfc,
        ["modprobe -r irdma", "ethtool -L eth0 combined 1", "modprobe irdma"]
    );
    let with_rules = |facts: &mut Facts| (facts.cores, nic(facts).steering_rules) = (vec![2, 3], 4);
    assert!(complaints(with_rules).contains("Delete the rules"));
    assert_eq!(fixes(with_rules), [""; 0]);
}

#[test]
fn a_connectx_is_reloaded_before_any_other_fix_and_gets_its_address_back() {
    assert_eq!(complaints(connectx), "");
    let with_roce = |facts: &mut Facts| {
        connectx(facts);
        change_pci(facts, |pci| pci.has_roce = true);
        nic(facts).offloads.strips_vlan = true;
    };
    assert_eq!(
        fixes(with_roce),
        [
            "devlink dev param set pci/0000:3b:00.0 name enable_roce value false cmode driverinit",
            "devlink dev reload pci/0000:3b:00.0",
            "udevadm settle",
            "ip link set eth0 mtu 1500 up",
            "ip address replace 198.18.0.254/24 dev eth0",
            "ethtool -K eth0 rxvlan off",
        ]
    );
    let in_bond = fixes(|facts| {
        with_roce(facts);
        facts.is_stacked = true;
    });
    assert_eq!(in_bond, ["ethtool -K eth0 rxvlan off"]);
}

#[test]
#[cfg(feature = "dpdk")]
fn dpdk_gets_the_driver_and_the_hugepages_that_suit_the_device() {
    type Case = (fn(&mut Facts), &'static str);
    let cases: &[Case] = &[
        (|_| {}, "WARNING  hugepages     none are free"),
        (|_| {}, "$ echo 60 > nr_hugepages"),
        (|f| f.hugepages.free_mebibytes = 80, "WARNING  hugepages     80 MiB are free for this"),
        (|f| change_pci(f, |pci| pci.iommu = None), "PROBLEM  hugepages     none are free"),
        (|f| f.hugepages.free_anywhere = 512, "PROBLEM  hugepages     0 MiB are free for this"),
        (|f| change_pci(f, |pci| pci.driver = "uio_pci_generic".into()), "$ modprobe vfio-pci"),
        (
            |f| change_pci(f, |pci| pci.iommu.as_mut().unwrap().busy_neighbours = vec!["X".into()]),
            "shares its IOMMU group with X",
        ),
        (connectx, "PROBLEM  dpdk          DPDK would take the host's traffic for 198.18.0.254"),
        (
            |f| {
                connectx(f);
                nic(f).interface.ipv4.clear();
            },
            "stays bound to mlx5_core",
        ),
        (
            |f| {
                change_pci(f, |pci| (pci.is_connectx, pci.driver) = (true, "vfio-pci".into()));
                f.nic = None;
            },
            "$ echo '' > /sys/bus/pci/devices/0000:3b:00.0/driver_override",
        ),
    ];
    for &(change, expected) in cases {
        let said = complaints(|facts| {
            facts.backend = Backend::Dpdk;
            change(facts);
        });
        assert!(said.contains(expected), "no {expected:?} in:\n{said}");
    }
}
