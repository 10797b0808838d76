//! A communicator keeps CollNet while its daemon comes and goes.

use nix::sys::signal::Signal;
use swml_tests::{Lan, require_root, wait_until};

use super::nodes::{CONTROLLER, DAEMON, Nodes, assert_has};
use crate::installed::bytes_received;

const WARNING: &str = "swml: warning: a daemon is left out: ";

#[test]
fn a_communicator_starts_before_its_daemon_and_outlives_it() {
    require_root!();
    let lan = Lan::new(2);
    let mut nodes = Nodes::start(&lan.workers, &CONTROLLER, "connect sum-until-told:1000000 close");
    nodes.wait_for(0, "connected");
    nodes.processes[0].wait_for_log(WARNING);

    let mut daemon = lan.serve(DAEMON);
    wait_until("sums to pass the daemon", || bytes_received(&daemon) > 1 << 20);
    daemon.stop(Signal::SIGKILL);
    wait_until("a second warning", || nodes.processes[0].log().matches(WARNING).count() > 1);
    nodes.tell();
    assert_has(&nodes.finish_all("connected, summed, closed")[0].stderr, &["198.18.0.254:50099"]);
}
