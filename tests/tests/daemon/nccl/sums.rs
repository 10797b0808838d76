//! CollNet's results. The driver checks each, with NaNs and huge values in the requests' tails.

use swml_tests::{Daemon, Lan, Link, Station, Veth, require_root};

use super::nodes::{CONTROLLER, DAEMON, Nodes, assert_has};
use crate::{installed::bytes_received, worker::tampering::Rule};

/// The offsets and the count of each request, as NCCL 2.28.9 made them in a recorded run.
fn trace() -> String {
    let requests = [(1, 8192), (10, 32768), (2, 32768), (1, 4096)].map(|(requests, count)| {
        let slots = (0..requests).map(|request| (request % 8) << 20);
        slots.map(|at| format!("iallreduce {at} {} {count}, ", at + (8 << 20))).collect::<String>()
    });
    format!("connected, {}replayed, closed", requests.concat())
}

#[test]
fn every_version_of_the_tables_takes_the_recorded_run_through_a_daemon() {
    require_root!();
    let lan = Lan::new(2);
    let daemon = lan.serve(DAEMON);
    for version in [10, 11, 12] {
        let before = bytes_received(&daemon);
        let mut nodes = Nodes::start_with(&lan.workers, version, |_, command| {
            command.envs(CONTROLLER).envs([("SWML_EMBED", "0"), ("SWML_THREADS", "1")]);
            command.args(["connect", "trace", "close"]);
        });
        let [first, second] = &nodes.finish_all(&trace())[..] else { unreachable!() };
        assert!(bytes_received(&daemon) - before > 2 * (1472 << 10));
        let lines = "swml: 2 ranks, 1 daemon, 1 thread\n\
                     swml: 1.4 MiB went through swml, and 0 B through TCP\n";
        assert_eq!((first.stderr.as_str(), second.stderr.as_str()), (lines, ""));
    }
}

#[test]
fn nodes_need_no_ipv4() {
    require_root!();
    let lan = Lan::ipv6(2);
    let daemon = lan.serve(DAEMON);
    for variables in [&[][..], &[("SWML_CONTROLLER", "[fd00::fe]"), ("SWML_EMBED", "0")]] {
        Nodes::start(&lan.workers, variables, "connect trace close").finish_all(&trace());
    }
    assert!(bytes_received(&daemon) > 2 * (1472 << 10));
}

#[test]
fn six_types_have_sum_max_and_min_without_a_daemon() {
    require_root!();
    let lan = Lan::new(3);
    let each = [2, 4, 6, 7, 8, 9].map(|it| format!(" {it}/0 {it}/2 {it}/3")).concat();
    let mut nodes = Nodes::start(&lan.workers, &[], "connect types close");
    let finished = nodes.finish_all(&format!("connected, reduced{each}, closed"));
    assert_has(&finished[0].stderr, &["3 ranks on 3 hosts, 0 daemons"]);
}

#[test]
fn loss_and_queues_change_no_sum_on_two_daemons_and_embedded_shares() {
    require_root!();
    for mtu in [1500, 9000] {
        let lan = Lan::with(4, Veth { queues: 1, mtu });
        let second = Daemon::start(&lan.workers[3], &format!("--interface eth0 {DAEMON}"));
        let daemons = [lan.serve(DAEMON), second];
        (0..4).for_each(|it| {
            lan.shape(Some(it), Link { megabits: 500, queue_kib: 64, burst_kib: 0 })
        });
        let _rules =
            ["worker1", "switch"].map(|port| Rule::add(&lan, port, "numgen inc mod 50 0 drop"));
        let controllers = format!("{},{}", Station::SWITCH.ip, Station::worker(3).ip);
        let variables = [("SWML_CONTROLLER", controllers.as_str())];
        let mut nodes = Nodes::start(&lan.workers[..3], &variables, "connect trace close");
        assert_has(&nodes.finish_all(&trace())[0].stderr, &["on 3 hosts, 2 daemons"]);
        let steps = "connect:4 sum:5000000:2 close";
        Nodes::start(&lan.workers[..3], &variables, steps).finish_all("connected, summed, closed");
        daemons.iter().for_each(|daemon| assert!(bytes_received(daemon) > 500_000));
    }
}

#[test]
fn two_communicators_need_no_order_and_end_separately() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = lan.serve(DAEMON);
    for variables in [&CONTROLLER[..], &[]] {
        let steps = "connect connect sum-on-all:3000000 close sum:100000:1 close";
        let events = "connected, connected, summed on 2, closed, summed, closed";
        Nodes::start(&lan.workers, variables, steps).finish_all(events);
    }
}

#[test]
fn a_node_may_be_later_than_the_timeout() {
    require_root!();
    let lan = Lan::new(2);
    let mut nodes = Nodes::start_with(&lan.workers, 12, |node, command| {
        let late = format!("sleep:{}", node * 6000);
        command.env("SWML_TIMEOUT", "5").args(["connect", &late, "sum:4:1", "close"]);
    });
    nodes.finish_all("connected, summed, closed");
}

#[test]
fn the_sums_take_a_network_of_all_nodes_that_nccl_may_use() {
    require_root!();
    let lan = Lan::new(2);
    let hosts = &lan.workers;
    Veth::default().connect((&hosts[0], "side0"), (&hosts[1], "side0"));
    (0..2).for_each(|it| _ = hosts[it].sh(&format!("ip address add 198.19.0.1{it}/24 dev side0")));
    // This one leads nowhere, and only the first node has it.
    Veth::default().connect((&hosts[0], "side1"), (&lan.fabric, "nowhere"));
    hosts[0].sh("ip address add 198.19.1.1/24 dev side1");
    let sent = |interface| -> u64 {
        let counter = format!("cat /sys/class/net/{interface}/statistics/tx_bytes");
        hosts[1].sh(&counter).trim().parse().unwrap()
    };
    for (pattern, interface) in [("side1,side0", "side0"), ("^side0", "eth0")] {
        let before = sent(interface);
        let variables = [("NCCL_SOCKET_IFNAME", pattern)];
        Nodes::start(hosts, &variables, "connect sum:1000000:1").finish_all("connected, summed");
        assert!(sent(interface) - before > 900_000, "{pattern} must lead to {interface}");
    }
}
