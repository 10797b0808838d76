//! Hosts with bridges, several NICs and containers: the switch works there, or says why not.
//!
//! Bonds and VLANs are tested in guests, since a kernel may lack them.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use swml_tests::{Controller, Daemon, Lan, Netns, Process, Station, TIMEOUT, Veth, require_root};

use crate::{
    admin::assert_says,
    rig::Backend,
    worker::{check_sums, join},
};

test_on!(kernel:
    an_address_on_a_bridge_or_on_loopback_is_shared,
    a_switch_that_bridges_leaves_the_host_its_address,
    a_second_nic_in_the_subnet_is_named_and_its_fix_works,
    a_container_on_the_switchs_host_is_refused_with_its_way_in,
);

const SWITCH: Ipv4Addr = Station::SWITCH.ip;

/// As SSH would be.
#[track_caller]
fn assert_host_is_reachable(lan: &Lan, ip: Ipv4Addr) {
    let address = SocketAddr::from((ip, 2222));
    let _server = lan.switch.run(|| TcpListener::bind(address)).unwrap();
    lan.workers[0].run(|| TcpStream::connect_timeout(&address, TIMEOUT)).unwrap();
}

/// Moves the address of the switch's host to a new bridge above `eth0`, which has another MAC.
fn move_address_to_bridge(lan: &Lan) {
    lan.switch.sh(&format!(
        "ip address flush eth0; ip link add br0 up address 02:00:00:00:00:77 type bridge
        ip link set eth0 master br0; ip address add {SWITCH}/24 dev br0"
    ));
    lan.switch.wait_until_up("br0");
}

fn an_address_on_a_bridge_or_on_loopback_is_shared(backend: Backend) {
    let move_address_to_loopback = |lan: &Lan| {
        lan.switch.sh(&format!(
            "ip address flush eth0; ip address add {SWITCH}/32 dev lo
            ip route add 198.18.0.0/24 dev eth0"
        ));
    };
    for move_address in [move_address_to_bridge, move_address_to_loopback] {
        let lan = Lan::new(2);
        move_address(&lan);
        let daemon = lan.serve(&format!("{} --ip {SWITCH} --idle-sleep 1", backend.flag()));
        assert_host_is_reachable(&lan, SWITCH);
        check_sums(&mut join(&lan.workers, lan.controller_address(), |_| {}), &[5000]);
        assert!(!daemon.log().contains("WARN"));
    }
}

#[test]
fn a_port_under_a_bridge_is_told_what_to_use_instead() {
    require_root!();
    let lan = Lan::new(2);
    move_address_to_bridge(&lan);
    let refusal = |arguments: &str| Process::run(lan.switch.swml(&format!("serve {arguments}")));
    refusal("--interface eth0").failure(&["use --interface br0"]);
    refusal(&format!("--interface eth0 --host-port swml0 --ip {SWITCH}")).failure(&["of br0"]);

    lan.switch.sh("ip link add eth1 up type veth");
    let daemon = lan.serve(&format!("--ip {SWITCH} --idle-sleep 1"));
    lan.switch.sh("ip link set eth1 master br0");
    daemon.wait_for_log("use --interface br0");
    drop(daemon);
    let _daemon = Daemon::start(&lan.switch, "--interface br0 --idle-sleep 1");
    check_sums(&mut join(&lan.workers, lan.controller_address(), |_| {}), &[5000]);
}

fn a_switch_that_bridges_leaves_the_host_its_address(backend: Backend) {
    let (lan, far) = (Lan::new(2), Netns::private());
    Veth::default().connect((&lan.switch, "eth1"), (&far, "eth0"));
    far.assign("eth0", Station::worker(2));
    let _daemon = lan.serve(&format!("{} --interface eth1 --ip 198.18.0.250", backend.flag()));
    assert_host_is_reachable(&lan, SWITCH);
    let controller = (Station::numbered(250).ip, swml_proto::DEFAULT_PORT).into();
    check_sums(&mut join(&[lan.workers[1].clone(), far], controller, |_| {}), &[5000]);
    assert_host_is_reachable(&lan, SWITCH);
}

#[test]
fn an_address_on_a_macvlan_is_named() {
    require_root!();
    let lan = Lan::new(0);
    lan.switch.sh(&format!(
        "ip address flush eth0; ip link add mv0 link eth0 up type macvlan mode bridge
        ip address add {SWITCH}/24 dev mv0"
    ));
    assert_says(&lan.serve(&format!("--ip {SWITCH}")).log(), &["use --interface mv0"]);
}

#[test]
fn an_alternative_name_is_the_same_interface() {
    require_root!();
    let lan = Lan::new(2);
    lan.switch.sh("ip link property add dev eth0 altname enp59s0f0np0-of-the-data-network");
    let both = "--interface eth0 --interface enp59s0f0np0-of-the-data-network --ip 198.18.0.250";
    Process::run(lan.switch.swml(&format!("serve {both}"))).failure(&["names of one interface"]);
    let _daemon =
        Daemon::start(&lan.switch, "--interface enp59s0f0np0-of-the-data-network --idle-sleep 1");
    check_sums(&mut join(&lan.workers, lan.controller_address(), |_| {}), &[5000]);
}

fn a_second_nic_in_the_subnet_is_named_and_its_fix_works(backend: Backend) {
    let lan = Lan::new(2);
    Veth::default().connect((&lan.switch, "eth1"), (&lan.fabric, "second"));
    lan.fabric.sh("ip link set second master br0");
    let second = Station::numbered(250);
    lan.switch.assign("eth1", second);
    let serve = |more: &str| {
        let arguments = format!("--interface eth1 {} --idle-sleep 1 {more}", backend.flag());
        Daemon::start(&lan.switch, &arguments)
    };
    assert_says(&serve(&format!("--ip {SWITCH}")).log(), &["address on eth0", "--interface eth0"]);

    let log = serve("").log();
    assert_says(&log, &["eth0 is in the subnet of 198.18.0.250 too"]);
    lan.switch.sh(log.split('`').find(|command| command.contains("arp_ignore")).unwrap());
    let daemon = serve("");
    assert!(!daemon.log().contains("WARN"));
    let controller = (second.ip, swml_proto::DEFAULT_PORT).into();
    check_sums(&mut join(&lan.workers, controller, |_| {}), &[5000]);
}

fn a_container_on_the_switchs_host_is_refused_with_its_way_in(backend: Backend) {
    let (lan, container) = (Lan::new(0), Netns::private());
    Veth::default().connect((&lan.switch, "veth1"), (&container, "eth0"));
    lan.switch.sh("ip link add docker0 up type bridge; ip address add 198.19.0.1/24 dev docker0
        ip link set veth1 master docker0");
    container.sh("ip address add 198.19.0.2/24 dev eth0; ip route add default via 198.19.0.1");
    let daemon = lan.serve(backend.flag());
    let worker = Station { ip: Ipv4Addr::new(198, 19, 0, 2), ..Station::worker(0) };
    let controller = Controller::connect(&container, lan.controller_address());
    let refusal = controller.udp_session(worker.udp_session(0, 1, 256)).unwrap_err();
    assert_says(refusal.message(), &["behind docker0", "--backend udp", "--interface docker0"]);
    drop(daemon);

    for fix in
        ["--interface eth0 --backend udp", &format!("--interface docker0 {}", backend.flag())]
    {
        let _daemon = Daemon::start(&lan.switch, &format!("{fix} --idle-sleep 1"));
        let hosts = std::slice::from_ref(&container);
        check_sums(&mut join(hosts, lan.controller_address(), |_| {}), &[5000]);
    }
}
