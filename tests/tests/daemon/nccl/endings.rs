//! How a CollNet communicator ends. The driver takes the memory away after the first `deregMr`.

use nix::sys::signal::Signal;
use swml_tests::{Lan, Process, Veth, require_root, wait_until};

use super::nodes::{CONTROLLER, DAEMON, Nodes, assert_has};
use crate::worker::tampering::Rule;

/// The first two bytes of a result in the native protocol.
const RESULT: &str = "@th,64,16 0x5f01";

#[test]
fn an_abort_lets_go_of_the_memory_at_once_and_fails_the_other_nodes() {
    require_root!();
    let lan = Lan::new(2);
    // The second node supplies what the first one's requests lack, once their memory has gone.
    let steps = ["connect post close-slowly", "connect barrier sum:4194304:1 barrier close"];
    let mut nodes = Nodes::start_each(&lan.workers, &steps);
    nodes.finish(0, "connected, closed");
    let other = nodes.finish(1, "connected, test returned 6, closed");
    assert_has(&other.stdout, &["NCCL WARN swml: rank 0 at 198.18.0.1 has left the job"]);
}

#[test]
fn an_abort_does_not_wait_for_a_node_that_is_stuck() {
    require_root!();
    let lan = Lan::new(2);
    for outstanding in ["post", "sleep:0"] {
        let first = format!("connect stop {outstanding} close idle");
        let nodes = Nodes::start_each(&lan.workers, &[&first, "connect stop"]);
        nodes.processes[1].wait_until_stopped();
        nodes.processes[0].resume();
        nodes.wait_for(0, "closed");
    }
}

#[test]
fn deregistering_other_memory_leaves_the_requests_alone() {
    require_root!();
    let lan = Lan::new(2);
    let steps = ["connect sum-and-register close", "connect barrier sum:4194304:1 close"];
    Nodes::start_each(&lan.workers, &steps).finish_all("connected, summed, closed");
}

#[test]
fn a_node_that_dies_is_named_in_nccls_error() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = lan.serve(DAEMON);
    for (variables, victim) in [(&CONTROLLER[..], 2), (&[], 2), (&[], 0)] {
        let mut nodes = Nodes::start_with(&lan.workers, 12, |node, command| {
            let last = if node == victim { "idle" } else { "sum:4000000:1" };
            command.envs(variables.iter().copied());
            command.args(["connect", "sum:4:1", "barrier", last, "close"]);
        });
        nodes.wait_for(victim, "idle");
        nodes.processes[victim].signal(Signal::SIGKILL);
        let other = nodes.finish(1, "connected, summed, test returned 6, closed");
        assert_has(&other.stdout, &[&format!("NCCL WARN swml: rank {victim} at")]);
        assert_has(&other.stderr, &[&format!("swml: error: rank {victim} at")]);
    }
}

#[test]
fn a_lossy_wire_fails_the_first_sum() {
    require_root!();
    let lan = Lan::new(2);
    let variables = [("SWML_RUN_WIRE", "bf16")];
    let mut nodes = Nodes::start(&lan.workers, &variables, "connect barrier sum:4:1");
    let error = "swml: error: `swml run --wire` cannot work";
    nodes.processes[0].wait().failure(&[error, "leave --wire out", "iallreduce returned 5"]);
}

#[test]
fn a_new_communicator_follows_unloading_and_nothing_is_left_of_the_old() {
    require_root!();
    let lan = Lan::new(2);
    let counts = |rounds| {
        let steps = "connect sum:100000:1 close reload ".repeat(rounds) + "idle";
        let nodes = Nodes::start(&lan.workers, &[], &steps);
        nodes.wait_for(0, "idle");
        let first = &nodes.processes[0];
        wait_until("the threads to end", || first.status_field("Threads") == "1");
        assert_eq!(first.stdout().matches("summed").count(), rounds);
        first.open_descriptors()
    };
    assert_eq!(counts(1), counts(4));
}

#[test]
fn a_node_that_ends_stays_until_the_others_have_their_results() {
    require_root!();
    // With jumbo frames, all of the smallest request is on its way before any result.
    let lan = Lan::with(2, Veth { queues: 1, mtu: 9000 });
    for (steps, events) in [("", ""), (" close", ", closed")] {
        let mut nodes = Nodes::start(&lan.workers, &[], &format!("connect stop sum:4:1{steps}"));
        nodes.processes.iter().for_each(Process::wait_until_stopped);
        let _rule = Rule::add(&lan, "worker0", &format!("{RESULT} drop"));
        nodes.processes.iter().for_each(Process::resume);
        // The second node gets its result only by moving the call to its own share.
        let finished = nodes.finish_all(&format!("connected, summed{events}"));
        assert_has(&finished[1].stderr, &["swml: warning: the share of rank 0 is left out"]);
    }
}
