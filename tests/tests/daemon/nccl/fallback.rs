//! If any node cannot join, `connect` fails on all of them, and each says why.

use std::{io::Write, net::TcpStream};

use swml_tests::{Lan, Netns, Process, require_root, wait_for};

use super::nodes::{CONTROLLER, DAEMON, Nodes, assert_has};
use crate::worker::{tampering::Rule, tofino::with_relay};

const WARNING: &str = "swml: warning: allreduce stays with NCCL's ring, since node ";
/// With embedded shares, a job can do without its daemon.
const DAEMON_ONLY: (&str, &str) = ("SWML_EMBED", "0");

#[track_caller]
fn assert_all_take_the_ring(mut nodes: Nodes, phrases: &[&str]) {
    for finished in nodes.finish_all("ring") {
        assert_has(&finished.stderr, &[&[WARNING], phrases].concat());
    }
}

#[test]
fn a_bad_setting_on_one_node_is_told_on_all() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = lan.serve(DAEMON);
    for (name, value, phrase) in [
        ("SWML_THREADS", "many", "cannot join: SWML_THREADS is \"many\""),
        ("SWML_CONTROLLER", "", "SWML_CONTROLLER differs between the ranks"),
    ] {
        for odd in [0, 2] {
            let nodes = Nodes::start_with(&lan.workers, 12, |node, command| {
                command
                    .envs(CONTROLLER)
                    .envs((node == odd).then_some((name, value)))
                    .arg("connect");
            });
            assert_all_take_the_ring(nodes, &[phrase]);
        }
    }
}

#[test]
fn the_others_do_not_wait_for_a_node_that_cannot_reach_the_daemon() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = lan.serve(DAEMON);
    for odd in [0, 2] {
        let nodes = Nodes::start_with(&lan.workers, 12, |node, command| {
            command.envs([CONTROLLER[0], DAEMON_ONLY, ("SWML_TIMEOUT", "1000")]).arg("connect");
            if node == odd {
                command.env("SWML_CONTROLLER", "198.18.0.254:1").env("SWML_TIMEOUT", "3");
            }
        });
        assert_all_take_the_ring(nodes, &[&format!("node {odd} ("), "198.18.0.254:1"]);
    }
}

#[test]
fn after_a_failure_no_communicator_waits_long_for_a_daemon() {
    require_root!();
    let lan = Lan::new(2);
    let daemon = lan.serve(DAEMON);
    let rule = Rule::add(&lan, "worker1", "drop");
    let variables = [CONTROLLER[0], DAEMON_ONLY, ("SWML_TIMEOUT", "1000")];
    let mut nodes = Nodes::start(&lan.workers, &variables, "connect stop connect");
    nodes.processes.iter().for_each(Process::wait_until_stopped);
    drop((rule, daemon));
    nodes.processes.iter().for_each(Process::resume);
    assert_has(&nodes.finish_all("ring, ring")[0].stderr, &["no answer from the controller"]);
}

#[test]
fn a_node_without_udp_takes_all_to_the_ring() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = lan.serve(DAEMON);
    let _rule = Rule::add(&lan, "worker1", "drop");
    let nodes = Nodes::start(&lan.workers, &CONTROLLER, "connect");
    assert_all_take_the_ring(nodes, &["the data path is blocked"]);
}

#[test]
fn a_path_that_passes_only_probes_takes_all_to_the_ring() {
    require_root!();
    let lan = Lan::new(2);
    // These are the first two bytes of data in the native protocol.
    let _rule = Rule::add(&lan, "worker1", "@th,64,16 0x5f00 drop");
    let _daemon = lan.serve(DAEMON);
    let variables = [CONTROLLER[0], DAEMON_ONLY, ("SWML_TIMEOUT", "4")];
    let nodes = Nodes::start(&lan.workers, &variables, "connect");
    assert_all_take_the_ring(nodes, &["cannot join"]);
}

#[test]
fn a_node_that_cannot_reach_the_first_takes_all_to_the_ring() {
    require_root!();
    let lan = Lan::new(3);
    lan.workers[2].sh("ip route add unreachable 198.18.0.1");
    let nodes = Nodes::start(&lan.workers, &[("SWML_TIMEOUT", "4")], "connect");
    assert_all_take_the_ring(nodes, &["node 2 (198.18.0.3)", "reach"]);
}

#[test]
fn a_node_with_only_a_link_local_address_takes_all_to_the_ring() {
    require_root!();
    let lan = Lan::new(2);
    lan.workers[1]
        .sh("ip address flush dev eth0; echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6
        ip address add fe80::2/64 dev eth0 nodad");
    let nodes = Nodes::start(&lan.workers, &[], "connect");
    assert_all_take_the_ring(nodes, &["node 1 has no address on NCCL's interfaces but link-local"]);
}

#[test]
fn a_node_that_is_short_of_descriptors_takes_all_to_the_ring() {
    require_root!();
    let lan = Lan::new(2);
    let mut nodes = Nodes::start(&lan.workers, &[], "connect stop connect sum:4:1");
    nodes.processes[1].wait_until_stopped();
    let short = &nodes.processes[1];
    let limit = 2 * short.open_descriptors() - 2;
    lan.fabric.sh(&format!("prlimit --pid {} --nofile={limit}", short.id()));
    nodes.processes.iter().for_each(Process::resume);
    for finished in nodes.finish_all("connected, ring, summed") {
        assert_has(&finished.stderr, &[WARNING, "node 1 (", "raise `ulimit -n`"]);
    }
}

#[test]
fn a_tofino_is_refused_since_a_stale_tail_would_change_its_sums() {
    require_root!();
    with_relay(|address, hosts| {
        let nodes = Nodes::start(hosts, &[("SWML_CONTROLLER", &address.to_string())], "connect");
        assert_all_take_the_ring(nodes, &["has only the Tofino's format"]);
    });
}

fn listening_port(host: &Netns, process: &Process) -> u16 {
    wait_for("a listener", || {
        let sockets = host.sh("ss --listening --tcp --numeric --processes");
        let line = sockets.lines().find(|it| it.contains(&format!("pid={},", process.id())))?;
        line.split_whitespace().nth(3)?.rsplit(':').next()?.parse().ok()
    })
}

#[test]
fn strangers_at_the_first_nodes_port_do_no_harm() {
    require_root!();
    let lan = Lan::new(2);
    let mut nodes = Nodes::start_each(&lan.workers, &["connect sum:4:1", "stop connect sum:4:1"]);
    let port = listening_port(&lan.workers[0], &nodes.processes[0]);
    let greetings = [&b""[..], b"GET / HTTP/1.0\r\n\r\n", b"nosecret\0\0\0\x01"];
    let _strangers = greetings.map(|greeting| {
        let mut stranger = lan.workers[0].run(|| TcpStream::connect(("127.0.0.1", port))).unwrap();
        stranger.write_all(greeting).map(|()| stranger).unwrap()
    });
    nodes.processes[1].resume();
    nodes.finish_all("connected, summed");
}
