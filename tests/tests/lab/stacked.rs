//! Interfaces on top of other interfaces.

use swml_tests::{Hardware, Nic, Station, require_guest};

use crate::rig::Rig;

#[test]
fn bond_of_virtio_runs_in_generic_mode_and_fails_over() {
    require_guest!();
    let rig = Rig::new(Hardware { nics: &[Nic::VIRTIO; 2], ..Hardware::default() });
    rig.sh("ip link add bond0 type bond mode active-backup miimon 100
            for member in eth0 eth1; do ip link set $member master bond0; done");
    rig.address("bond0");
    let daemon = rig.serve_in_mode("bond0", "generic");
    assert!(daemon.log().lines().any(|line| line.contains("WARN") && line.contains("bond")));
    rig.sums_verify(1024);

    // Whichever member gets its carrier first becomes the active one.
    let active = || rig.sh("cat /sys/class/net/bond0/bonding/active_slave");
    let first = active();
    rig.set_link(usize::from(first == "eth1\n"), false);
    rig.sums_verify(1024);
    assert_ne!(active(), first);
    daemon.stop().success();
}

/// The workers are in the guest too, behind a second NIC, since the host's kernel may lack 802.1Q.
#[test]
fn vlan_on_igb_works_on_itself_and_on_its_parent() {
    require_guest!();
    let rig = Rig::new(Hardware { nics: &[Nic::Igb, Nic::VIRTIO], ..Hardware::default() });
    rig.bring_up("eth0");
    rig.sh("ip link add vlan7 link eth0 type vlan id 7");
    rig.address("vlan7");
    rig.sh(&format!(
        "ip netns add workers; ip link set eth1 netns workers
         ip -n workers link set eth1 up
         ip -n workers link add vlan7 up link eth1 type vlan id 7
         ip -n workers address add {}/24 dev vlan7",
        Nic::station(1).ip
    ));

    let daemon = rig.serve_in_mode("vlan7", "generic");
    tagged_sums_verify(&rig);
    daemon.stop().success();

    let on_parent = format!("--interface eth0 --ip {}", Station::numbered(210).ip);
    let daemon = rig.serve(&on_parent);
    assert!(daemon.log().contains("ethtool -K eth0 rxvlan off"));
    daemon.stop().success();

    rig.sh("ethtool -K eth0 rxvlan off");
    let daemon = rig.serve(&on_parent);
    assert!(!daemon.log().contains("rxvlan"));
    assert_eq!(rig.port()["mode"], "zero-copy");
    tagged_sums_verify(&rig);
    daemon.stop().success();
}

#[track_caller]
fn tagged_sums_verify(rig: &Rig) {
    let in_guest = |command| rig.start(&format!("ip netns exec workers {command}"));
    in_guest(Rig::ping()).wait().success();
    for transport in ["udp", "roce"] {
        let arguments = format!("--transport {transport} --iterations 3");
        let ranks = [0, 1].map(|rank| in_guest(format!("swml {}", Rig::rank(rank, &arguments))));
        for rank in &ranks {
            assert_eq!(rank.wait().json()["verified"], true);
        }
    }
}
