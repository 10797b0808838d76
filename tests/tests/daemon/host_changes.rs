//! The daemon follows what is done to its interface while it runs.

use serde_json::Value;
use swml_tests::{Daemon, Lan, Station, Veth, require_root, wait_until};

use crate::{
    admin::{await_row, show},
    rig::{Backend, Plan, Rig},
    traffic::{Round, UdpJob},
    worker::{check_sums, join},
};

test_on!(a_new_mtu_is_followed_both_ways: af_xdp AfXdp, af_packet AfPacket, udp Udp, dpdk Dpdk);
test_on!(a_new_address_is_followed: af_xdp AfXdp, af_packet AfPacket, udp Udp);
test_on!(an_interface_that_is_created_again_is_used: af_xdp AfXdp, af_packet AfPacket, udp Udp);
test_on!(a_dpdk_port_whose_interface_has_been_away_stays_closed: dpdk Dpdk);
test_on!(kernel: a_new_mac_is_followed_and_announced, an_address_that_the_host_takes_becomes_shared);

fn await_port(daemon: &Daemon, key: &str, value: impl Into<Value>) {
    let value = value.into();
    await_row(daemon, "ports", |port| port[key] == value);
}

fn await_switch(daemon: &Daemon, station: Station) {
    wait_until("the switch's address to change", || {
        let described = daemon.controller().describe().unwrap();
        Station::from_numbers(described.mac, described.ipv4) == station
    });
}

#[test]
fn queues_that_are_added_are_read_even_after_a_renaming() {
    require_root!();
    let lan = Lan::with(2, Veth { queues: 4, ..Veth::default() });
    let set_queues = |name: &str, count| {
        lan.switch.sh(&format!("ethtool -L {name} rx {count} tx {count}"));
        lan.fabric.sh(&format!("ethtool -L switch rx {count} tx {count}"));
    };
    set_queues("eth0", 1);
    let daemon = lan.serve("--idle-sleep 1");
    let mut workers =
        join(&lan.workers, lan.controller_address(), |options| options.ports = Some(8));
    check_sums(&mut workers, &[65536]);
    let before = show(&daemon, "ports")[0]["rx_packets"].as_u64();

    lan.switch.sh("ip link set eth0 down; ip link set eth0 name data0; ip link set data0 up");
    set_queues("data0", 4);
    check_sums(&mut workers, &[65536]);
    await_port(&daemon, "queues", 4);
    assert!(show(&daemon, "ports")[0]["rx_packets"].as_u64() > before);
}

fn a_new_mtu_is_followed_both_ways(backend: Backend) {
    let rig =
        Plan { veth: Veth { mtu: 1000, ..Veth::default() }, ..Plan::new(backend, "") }.build();
    let large = || rig.daemon.controller().udp_session(rig.worker(0).udp_session(0, 2, 1024));
    for (mtu, fits) in [(1500, true), (1000, false), (1500, true)] {
        for end in [rig.far(), &rig.host] {
            end.sh(&format!("ip link set eth0 mtu {mtu}"));
        }
        await_port(&rig.daemon, "mtu", mtu);
        assert_eq!(large().is_ok(), fits);
        UdpJob::start(&rig, 2, if fits { 1024 } else { 512 }).complete(&rig, Round::default());
    }
}

fn a_new_address_is_followed(backend: Backend) {
    let mut rig = Plan { shares_address: true, ..Plan::new(backend, "") }.build();
    rig.switch.ip = Station::numbered(250).ip;
    rig.host.sh(&format!("ip address flush eth0; ip address add {}/24 dev eth0", rig.switch.ip));
    rig.introduce_workers();
    await_switch(&rig.daemon, rig.switch);
    if backend == Backend::Udp {
        wait_until("new lanes", || rig.daemon.log().matches("is open").count() == 2);
    }
    UdpJob::start(&rig, 2, 256).complete(&rig, Round::default());
}

fn a_new_mac_is_followed_and_announced(backend: Backend) {
    for address in ["", "--ip 198.18.0.250"] {
        let lan = Lan::new(2);
        let daemon = lan.serve(&format!("{} {address} --idle-sleep 1", backend.flag()));
        let mut workers = join(&lan.workers, lan.controller_address(), |_| {});
        // Without an announcement, the workers would keep the old MAC for good.
        let keep = "sysctl -qw net.ipv4.neigh.eth0.base_reachable_time_ms=3600000 \
                    net.ipv4.neigh.eth0.delay_first_probe_time=3600 net.ipv4.neigh.eth0.locktime=0";
        lan.workers.iter().for_each(|worker| drop(worker.sh(keep)));
        check_sums(&mut workers, &[5000]);
        let mac = Station::numbered(77).mac_text();
        lan.switch.sh(&format!("ip link set eth0 address {mac}"));
        await_port(&daemon, "mac", mac);
        check_sums(&mut workers, &[5000]);
    }
}

fn an_address_that_the_host_takes_becomes_shared(backend: Backend) {
    let rig = Rig::new(backend, "");
    rig.far().assign("eth0", Station::numbered(100));
    rig.host.assign("eth0", rig.switch);
    let controller = (rig.switch.ip, swml_proto::DEFAULT_PORT).into();
    let connect = || std::net::TcpStream::connect_timeout(&controller, crate::rig::QUIET);
    wait_until("the host to get its TCP", || rig.far().run(connect).is_ok());
    UdpJob::start(&rig, 2, 256).complete(&rig, Round::default());
}

fn an_interface_that_is_created_again_is_used(backend: Backend) {
    let lan = Lan::new(2);
    let daemon = lan.serve(&format!("{} --idle-sleep 1", backend.flag()));
    lan.switch.sh("ip link delete eth0");
    await_port(&daemon, "link", "gone");
    Veth::default().connect((&lan.switch, "eth0"), (&lan.fabric, "switch"));
    lan.switch.assign("eth0", Station::SWITCH);
    lan.fabric.sh("ip link set switch master br0");
    await_port(&daemon, "link", "up");
    check_sums(&mut join(&lan.workers, lan.controller_address(), |_| {}), &[5000]);
    assert_eq!(show(&daemon, "ports")[0]["fault"], Value::Null);
}

#[test]
fn the_host_port_gets_its_mac_back() {
    require_root!();
    let rig = Rig::new(Backend::AfXdp, "--host-port swml0");
    // This is what udev does to an interface that was created with a random MAC.
    rig.host.sh("ip link set swml0 address 02:00:00:00:00:55");
    wait_until("the MAC", || rig.host.sh("ip link show swml0").contains(&rig.switch.mac_text()));
}

#[test]
fn a_port_of_a_bridge_is_set_up_again_and_the_host_port_follows_its_mtu() {
    require_root!();
    let rig = Rig::new(Backend::AfPacket, "--host-port swml0");
    rig.host.sh("ip link delete eth0");
    await_port(&rig.daemon, "link", "gone");
    Veth { mtu: 1300, ..Veth::default() }.connect((&rig.host, "eth0"), (rig.far(), "eth0"));
    wait_until("the MTU", || rig.host.sh("ip link show swml0").contains("mtu 1300"));
    assert_eq!(rig.host.sh("sysctl -n net.ipv4.conf.eth0.rp_filter"), "1\n");
}

#[test]
fn a_lost_address_is_named_and_one_on_the_interfaces_bridge_is_taken() {
    require_root!();
    let lan = Lan::new(2);
    let daemon = lan.serve("--backend udp --idle-sleep 1");
    lan.switch.sh("ip address flush eth0");
    daemon.wait_for_log("the host no longer has the switch's address");
    let moved = Station { ip: Station::numbered(250).ip, ..Station::SWITCH };
    lan.switch.sh("ip link add br0 up type bridge; ip link set eth0 master br0
        ip address add 198.18.0.250/24 dev br0");
    await_switch(&daemon, moved);
    let controller = (moved.ip, swml_proto::DEFAULT_PORT).into();
    check_sums(&mut join(&lan.workers, controller, |_| {}), &[5000]);
}

fn a_dpdk_port_whose_interface_has_been_away_stays_closed(backend: Backend) {
    let rig = Rig::new(backend, "");
    let away = swml_tests::Netns::private();
    rig.host.sh(&format!("ip link set eth0 netns {}", away.path()));
    rig.daemon.wait_for_log("restart the daemon");
    away.sh(&format!("ip link set eth0 netns {}", rig.host.path()));
    rig.host.sh("ip link set eth0 up");
    assert_eq!(show(&rig.daemon, "ports")[0]["link"], "gone");
}

#[test]
fn a_port_opens_again_where_sys_admin_stands_in_for_bpf() {
    require_root!();
    let lan = Lan::new(0);
    let mut command = lan.switch.command("setpriv");
    command.args(["--bounding-set", "-bpf,-perfmon"]).arg(swml_tests::swml_binary());
    command.args(["serve", "--interface", "eth0", "--idle-sleep", "1"]);
    let mut daemon = Daemon::spawn(&lan.switch, command);
    daemon.wait_until_ready();
    lan.switch.sh("ip link set eth0 mtu 1400");
    let port = await_row(&daemon, "ports", |port| port["mtu"] == 1400 || !port["fault"].is_null());
    assert_eq!(port["fault"], Value::Null);
}
