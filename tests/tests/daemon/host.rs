//! The daemon and its host: the traffic that it leaves to the kernel, and the resources that it uses.

use std::{fs, net::UdpSocket, thread, time::Duration};

use nix::sys::signal::Signal;
use swml_tests::{
    Controller, Daemon, Station, TIMEOUT,
    frames::{self, ROCE_PORT, SWITCHML_PORT, Write},
    require_root, wait_until,
};

use crate::{
    rig::{Backend, Plan, Rig},
    traffic::{Message, RoceJob, Round, Shape, UdpJob},
};

test_on!(kernel: a_shared_address_serves_the_host_too, privileges_are_dropped_after_set_up);
test_on!(a_signal_stops_it_and_it_starts_again_at_once: af_xdp AfXdp, af_packet AfPacket, dpdk Dpdk,
    loopback Loopback);
test_on!(an_idle_core_sleeps_until_traffic_arrives: af_xdp AfXdp, af_packet AfPacket, loopback Loopback);
test_on!(it_survives_the_link_going_down: af_xdp AfXdp, af_packet AfPacket, udp Udp);
test_on!(a_vanished_interface_is_reported: af_xdp AfXdp, af_packet AfPacket, udp Udp);

fn has_xdp_program(rig: &Rig) -> bool {
    rig.host.sh("ip link show eth0").contains("xdp")
}

fn a_shared_address_serves_the_host_too(backend: Backend) {
    let mut rig = Plan { shares_address: true, ..Plan::new(backend, "") }.build();
    // The host's services are there first. One stands in for Soft-RoCE, which is a UDP socket too.
    rig.daemon.stop(Signal::SIGTERM).success();
    let bind = |port| rig.host.run(|| UdpSocket::bind((rig.switch.ip, port)).unwrap());
    let [below, above, rdma] = [SWITCHML_PORT - 1, SWITCHML_PORT + 16, ROCE_PORT].map(bind);
    rig.restart();

    let client = Station::numbered(100);
    rig.far().assign("eth0", client);
    let report = rig.far().sh(&format!("ping -c 2 -i 0.05 -w 60 {}", rig.switch.ip));
    assert!(!report.contains("DUP"), "{report}");

    let over_the_cable = Controller::connect(rig.far(), (rig.switch.ip, 50099).into());
    let job = UdpJob::new(rig.switch, rig.workers(0..2), 256).register(&over_the_cable);
    job.complete(&rig, Round::default());

    let roce =
        |opcode, qpn| Write { opcode, qpn, values: vec![0; 64], ..Write::default() }.to_bytes();
    let (reliable_write, datagram) = (0x0a, 0x64);
    for (socket, payload) in [
        (&below, vec![1; 266]),
        (&above, vec![2; 266]),
        (&rdma, roce(reliable_write, 0x11)),
        (&rdma, roce(reliable_write, 0x80_0000)),
        (&rdma, roce(Write::MIDDLE, 0x11)),
        (&rdma, roce(datagram, 1)),
    ] {
        let port = socket.local_addr().unwrap().port();
        rig.send(&frames::udp(client, rig.switch, (4000, port), &payload));
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut buffer = [0; 2048];
        let len = socket.recv(&mut buffer).expect("the host should get this packet");
        assert_eq!(buffer[..len], payload);
    }

    let mut job =
        RoceJob::register(&over_the_cable, rig.switch, rig.workers(0..2), Shape::default());
    job.complete(&rig, Message { queue: 0, turn: 0 });
}

#[test]
fn an_address_of_its_own_leaves_the_hosts_address_alone() {
    require_root!();
    let rig = Rig::new(Backend::AfXdp, "");
    let host = Station::numbered(99);
    rig.host.assign("eth0", host);
    rig.far().assign("eth0", Station::numbered(100));
    let controller = Controller::connect(rig.far(), (host.ip, 50099).into());
    let job = UdpJob::new(rig.switch, rig.workers(0..2), 256).register(&controller);
    job.complete(&rig, Round::default());
}

fn a_signal_stops_it_and_it_starts_again_at_once(backend: Backend) {
    let mut rig = Rig::new(backend, "");
    for signal in [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGINT] {
        UdpJob::start(&rig, 2, 256).complete(&rig, Round::default());
        assert!(backend != Backend::AfXdp || has_xdp_program(&rig));
        // A waiting call neither holds the daemon up nor is left hanging.
        let controller = rig.daemon.controller();
        let waiting = controller.barrier(2);
        controller.describe().unwrap();

        let finished = rig.daemon.stop(signal);
        waiting.wait().unwrap_err();
        if signal != Signal::SIGKILL {
            finished.success();
            assert!(!rig.daemon.admin_socket().exists());
        }
        if backend == Backend::AfXdp {
            assert!(!has_xdp_program(&rig));
        }
        rig.restart();
    }
}

/// The lines of one file under `/proc` for each of the daemon's threads.
fn of_each_thread(daemon: &Daemon, file: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.id())).unwrap();
    threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join(file)).ok()).collect()
}

/// The share of a moment in which the daemon ran or wanted to, which load does not lower.
fn demand_for_cpu(daemon: &Daemon) -> f64 {
    let runnable = |_: &usize| {
        thread::sleep(Duration::from_millis(10));
        of_each_thread(daemon, "status").iter().any(|status| status.contains("State:\tR"))
    };
    (0..20).filter(runnable).count() as f64 / 20.0
}

fn an_idle_core_sleeps_until_traffic_arrives(backend: Backend) {
    let rig = Rig::new(backend, "--idle-sleep 50");
    let job = UdpJob::start(&rig, 2, 256);
    for turn in 0..2 {
        wait_until("the core to sleep", || demand_for_cpu(&rig.daemon) < 0.2);
        job.complete(&rig, Round::nth(0, turn));
    }
}

#[test]
fn a_core_polls_until_its_idle_time_is_over() {
    let rig = Rig::new(Backend::Loopback, "--idle-sleep 60000");
    UdpJob::start(&rig, 2, 256).complete(&rig, Round::default());
    assert!(demand_for_cpu(&rig.daemon) > 0.8);
}

fn privileges_are_dropped_after_set_up(backend: Backend) {
    let rig = Rig::new(backend, "");
    // NET_ADMIN, NET_RAW, IPC_LOCK, PERFMON and BPF stay within reach, for opening a port again.
    let reserve = 1 << 12 | 1 << 13 | 1 << 14 | 1 << 38 | 1 << 39;
    let threads = of_each_thread(&rig.daemon, "status");
    assert!(threads.len() > 1);
    for status in threads {
        let set = |name| {
            let digits = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            u64::from_str_radix(digits, 16).unwrap()
        };
        assert_eq!((set("CapEff:\t"), set("CapPrm:\t") & !reserve), (0, 0), "{status}");
    }
    UdpJob::start(&rig, 2, 256).complete(&rig, Round::default());
}

fn it_survives_the_link_going_down(backend: Backend) {
    let rig = Rig::new(backend, "");
    let job = UdpJob::start(&rig, 2, 256);
    for (turn, end) in (0..).zip([rig.far(), &rig.host]) {
        let round = Round::nth(0, turn);
        job.complete_despite(&rig, round, || {
            let mentions = |word| rig.daemon.log().matches(word).count();
            let (downs, ups) = (mentions("down"), mentions(" up"));
            end.sh("ip link set eth0 down");
            wait_until("the log to say that the link is down", || mentions("down") > downs);
            wait_until("the core to sleep", || demand_for_cpu(&rig.daemon) < 0.2);
            end.sh("ip link set eth0 up");
            wait_until("the log to say that the link is up", || mentions(" up") > ups);
            rig.far().wait_until_up("eth0");
            rig.host.wait_until_up("eth0");
            rig.introduce_workers();
        });
    }
}

fn a_vanished_interface_is_reported(backend: Backend) {
    let rig = Rig::new(backend, "");
    UdpJob::start(&rig, 2, 256).complete(&rig, Round::default());
    let before = rig.daemon.log().len();
    rig.host.sh("ip link delete eth0");
    wait_until("the log to name the interface", || {
        let news = rig.daemon.log().split_off(before);
        news.lines().any(|line| line.contains("ERROR") && line.contains("eth0"))
    });
}

#[test]
fn a_job_of_8_workers_on_one_queue_takes_under_100_mib() {
    require_root!();
    let rig = Rig::new(Backend::AfXdp, "");
    let job = UdpJob::start(&rig, 8, 1024);
    // The stock worker's 512 slots, and enough frames to touch every buffer of the rings.
    for turn in 0..3 {
        (0..512).for_each(|slot| job.complete(&rig, Round::nth(slot, turn)));
    }
    let resident = rig.daemon.resident_kib();
    assert!(resident < 100 << 10, "{resident} KiB are resident");
}
