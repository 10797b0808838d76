//! What cannot work gives one message with the cause and the fix, and a non-zero exit.

use std::{
    fs,
    net::{TcpListener, UdpSocket},
};

use swml_tests::{
    Daemon, Lan, Loopback, Netns, Veth, frames::SWITCHML_PORT, require_root, swml_binary,
};

#[track_caller]
fn assert_fails(netns: &Netns, arguments: &str, phrases: &[&str]) {
    Daemon::spawn(netns, netns.swml(&format!("serve {arguments}"))).wait().failure(phrases);
}

#[test]
fn a_missing_interface() {
    require_root!();
    let lan = Lan::new(0);
    for backend in ["af-xdp", "af-packet", "udp"] {
        assert_fails(
            &lan.switch,
            &format!("--interface eht0 --backend {backend}"),
            &["eht0", "eth0"],
        );
    }
    assert_fails(&lan.switch, "", &["--interface"]);
}

#[test]
fn an_interface_without_an_address() {
    require_root!();
    let lan = Lan::new(0);
    lan.switch.sh("ip address flush eth0");
    assert_fails(&lan.switch, "--interface eth0", &["eth0", "--ip"]);
}

#[test]
fn an_interface_that_another_daemon_has() {
    require_root!();
    let lan = Lan::new(0);
    let mut first = lan.serve("");
    assert_fails(&lan.switch, "--interface eth0 --listen 127.0.0.1:50100", &["eth0", "XDP"]);
    assert!(first.is_running() && lan.switch.sh("ip link show eth0").contains("xdp"));
}

#[test]
fn a_missing_capability() {
    require_root!();
    let lan = Lan::new(0);
    for (backend, without, named) in [
        ("af-xdp", "-all", "setcap"),
        ("af-xdp", "-bpf,-sys_admin", "cap_bpf"),
        ("af-packet", "-net_raw", "cap_net_raw"),
    ] {
        let mut command = lan.switch.command("setpriv");
        command.args(["--bounding-set", without]).arg(swml_binary());
        command.args(["serve", "--interface", "eth0", "--backend", backend]);
        Daemon::spawn(&lan.switch, command).wait().failure(&[named, "--backend udp"]);
    }
}

#[test]
fn a_port_in_use() {
    let (subnet, machine) = (Loopback::claim(), Netns::machine());
    let taken = TcpListener::bind(subnet.controller_address()).unwrap();
    assert_fails(&machine, &subnet.arguments(), &["50099", "--listen"]);
    drop(taken);
    let _taken = UdpSocket::bind((subnet.switch_ip(), SWITCHML_PORT)).unwrap();
    assert_fails(&machine, &subnet.arguments(), &[&SWITCHML_PORT.to_string()]);
}

#[test]
fn a_second_daemon_does_not_share_the_first_ones_udp_ports() {
    let subnet = Loopback::claim();
    let _first = subnet.serve("");
    let second = subnet.arguments().replace("50099", "50100");
    assert_fails(&Netns::machine(), &second, &[&SWITCHML_PORT.to_string()]);
}

#[test]
fn a_core_that_does_not_exist() {
    let subnet = Loopback::claim();
    let arguments = format!("{} --cores 1023", subnet.arguments());
    assert_fails(&Netns::machine(), &arguments, &["1023", "--cores"]);
}

#[test]
fn an_mtu_too_small_for_any_payload() {
    require_root!();
    let lan = Lan::with(0, Veth { mtu: 150, queues: 1 });
    assert_fails(&lan.switch, "--interface eth0", &["MTU", "150", "ip link set"]);
}

#[test]
fn a_misspelt_key() {
    let (subnet, directory) = (Loopback::claim(), tempfile::tempdir().unwrap());
    let file = directory.path().join("swml.toml");
    fs::write(&file, "stripe = 64\nring-sise = 1024\n").unwrap();
    let arguments = format!("{} --config {file:?}", subnet.arguments());
    assert_fails(&Netns::machine(), &arguments, &["swml.toml, line 2", "ring-sise", "ring-size"]);
}

#[test]
fn flags_win_over_the_file_which_sets_the_rest() {
    let (subnet, directory) = (Loopback::claim(), tempfile::tempdir().unwrap());
    let file = directory.path().join("swml.toml");
    fs::write(&file, "stripe = 64\nring-size = 1024\n").unwrap();
    let daemon = subnet.serve(&format!("--config {file:?} --stripe 32"));
    let description = daemon.controller().describe().unwrap();
    assert_eq!((description.stripe, description.ring_size), (32, 1024));
}
