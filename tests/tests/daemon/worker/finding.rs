//! Ranks wait for a daemon that is not up, and for a name that does not lead to it yet.

use std::{fs, net::TcpListener, path::Path};

use nix::sys::signal::Signal;
use swml_tests::{Lan, Loopback, Netns, Process, require_root, swml_binary, wait_until};
use tempfile::TempDir;

use super::start_rank;

#[test]
fn ranks_wait_for_the_daemon_and_say_so() {
    let loopback = Loopback::claim();
    let start = |format, rank| {
        let arguments = format!("--workers 2 --rank {rank} {format}");
        start_rank(&Netns::machine(), loopback.controller_address(), &arguments)
    };
    let ranks = ["", "--tofino-format"].map(|format| [0, 1].map(|rank| start(format, rank)));
    for rank in ranks.as_flattened() {
        rank.wait_for_log(&format!("the controller at {}", loopback.controller_address()));
    }
    let _daemon = loopback.serve("");
    ranks.into_iter().flatten().for_each(|mut rank| drop(rank.wait().success()));
}

#[test]
fn a_rank_that_waits_for_others_outlasts_a_restart_of_the_daemon() {
    let loopback = Loopback::claim();
    let start = |rank| {
        let arguments = format!("--workers 2 --rank {rank}");
        start_rank(&Netns::machine(), loopback.controller_address(), &arguments)
    };
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let (mut daemon, mut early) = (loopback.serve(""), start(0));
        daemon.wait_for_log("worker joined");
        daemon.stop(signal);
        let _daemon = loopback.serve("");
        let mut late = start(1);
        early.wait().success();
        late.wait().success();
    }
}

#[test]
fn a_rank_waits_while_a_proxy_takes_its_connections_and_drops_them() {
    let loopback = Loopback::claim();
    let proxy = TcpListener::bind(loopback.controller_address()).unwrap();
    proxy.set_nonblocking(true).unwrap();
    let mut rank =
        start_rank(&Netns::machine(), loopback.controller_address(), "--rank 0 --workers 1");
    wait_until("the rank to say that it waits", || {
        drop(proxy.accept());
        rank.log().contains("waiting") || !rank.is_running()
    });
    drop(proxy);
    let _daemon = loopback.serve("");
    rank.wait().success();
}

/// A directory to stand for `/etc`, with which names come from its `hosts` alone.
pub fn etc_with(hosts: &str) -> TempDir {
    let etc = TempDir::new().unwrap();
    for (name, text) in
        [("hosts", hosts), ("nsswitch.conf", "hosts: files\n"), ("host.conf", "multi on\n")]
    {
        fs::write(etc.path().join(name), text).unwrap();
    }
    etc
}

fn start_by_name(host: &Netns, etc: &Path, timeout: u32) -> Process {
    // Each command has a mount namespace of its own.
    let mut command = host.command("sh");
    command.args(["-c", r#"mount --bind "$0" /etc && exec "$@""#]).args([etc, swml_binary()]);
    command.args("allreduce --controller switch.test --rank 0 --workers 1".split(' '));
    command.args(["--elements", "1000", "--timeout", &timeout.to_string()]);
    Process::spawn(command)
}

#[test]
fn a_rank_waits_for_a_name_to_resolve() {
    require_root!();
    let lan = Lan::new(1);
    let (_daemon, etc) = (lan.serve(""), etc_with(""));
    let [mut patient, mut hasty] = [60, 1].map(|s| start_by_name(&lan.workers[0], etc.path(), s));
    let complaint = "cannot find the controller \"switch.test\"";
    hasty.wait().failure(&[complaint]);
    patient.wait_for_log(complaint);
    fs::write(etc.path().join("hosts"), "198.18.0.254 switch.test\n").unwrap();
    patient.wait().success();
}

#[test]
fn a_rank_tries_every_address_of_a_name() {
    require_root!();
    let lan = Lan::new(1);
    let _daemon = lan.serve("");
    // The first refuses, the second is silent, and the third has no route.
    let addresses = ["198.18.0.1", "198.18.0.9", "198.18.0.10", "198.18.0.254"];
    lan.workers[0].sh("ip route add unreachable 198.18.0.10");
    let etc = etc_with(&addresses.map(|address| format!("{address} switch.test\n")).concat());
    start_by_name(&lan.workers[0], etc.path(), 60).wait().success();
}
