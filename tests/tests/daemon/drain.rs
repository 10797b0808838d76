//! `--drain`: after SIGTERM the daemon takes no new job, and stays for those that are running.

use std::{net::SocketAddr, thread};

use nix::sys::signal::Signal;
use swml_tests::{Daemon, Loopback, Netns, Process};
use swml_worker::Worker;

use crate::{
    admin::telemetry::get,
    registration::assert_refused,
    rig::{Backend, QUIET, Rig},
    traffic::{Round, UdpJob},
    worker::{abandon, check_sums, join},
};

/// Far longer than any test waits, so a daemon that stops has another reason.
const LONG: &str = "--drain 3600";

fn running_job(subnet: &Loopback) -> Vec<Worker> {
    join(&vec![Netns::machine(); 2], subnet.controller_address(), |_| {})
}

fn one_of_two_ranks(subnet: &Loopback, arguments: &str) -> Process {
    let controller = subnet.controller_address();
    let arguments =
        format!("allreduce --controller {controller} --workers 2 --elements 1000 {arguments}");
    Process::spawn(Netns::machine().swml(&arguments))
}

/// Returns late enough for a daemon that wrongly sees no running job to have stopped.
fn start_draining(daemon: &Daemon) {
    daemon.signal(Signal::SIGTERM);
    daemon.wait_for_log("draining");
    thread::sleep(3 * QUIET);
}

#[test]
fn a_named_job_runs_to_its_end_while_new_ones_are_refused() {
    let subnet = Loopback::claim();
    let metrics = SocketAddr::from((subnet.switch_ip(), 9464));
    let mut daemon = subnet.serve(&format!("{LONG} --metrics {metrics}"));
    let probe = |path| get(&Netns::machine(), metrics, &format!("GET {path}"));
    let mut workers = running_job(&subnet);
    assert_eq!(probe("/readyz").0, "200");

    start_draining(&daemon);
    assert_eq!(probe("/readyz"), ("503".into(), "draining\n".into()));
    assert_eq!(probe("/healthz").0, "200");
    one_of_two_ranks(&subnet, "--rank 0 --timeout 3").wait().failure(&["is draining"]);
    check_sums(&mut workers, &[10_000]);
    drop(workers);
    daemon.wait().success();
}

#[test]
fn a_job_that_is_forming_lets_it_stop_and_forms_on_its_successor() {
    let subnet = Loopback::claim();
    let mut daemon = subnet.serve(LONG);
    let mut first = one_of_two_ranks(&subnet, "--rank 0");
    daemon.wait_for_log("joined");
    daemon.stop(Signal::SIGTERM).success();
    let _successor = subnet.serve("");
    one_of_two_ranks(&subnet, "--rank 1").wait().success();
    first.wait().success();
}

#[test]
fn a_launch_without_a_name_finishes_registering_and_runs_until_it_is_idle() {
    let mut rig = Rig::new(Backend::Loopback, LONG);
    let controller = rig.daemon.controller();
    let register = |rank| controller.udp_session(rig.worker(rank).udp_session(rank, 2, 256));
    register(0).unwrap();
    start_draining(&rig.daemon);
    register(1).unwrap();
    assert_refused(register(0), &["is draining"]);
    UdpJob::new(rig.switch, rig.workers(0..2), 256).complete(&rig, Round::default());
    rig.daemon.wait().success();
}

#[test]
fn a_second_signal_stops_it() {
    let subnet = Loopback::claim();
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut daemon = subnet.serve(LONG);
        let workers = running_job(&subnet);
        start_draining(&daemon);
        assert!(daemon.is_running());
        daemon.stop(signal).success();
        abandon(workers);
    }
}

#[test]
fn it_waits_no_longer_than_it_was_told_and_not_at_all_for_sigint() {
    let subnet = Loopback::claim();
    for (arguments, signal, gives_up) in [
        ("--drain 0.3", Signal::SIGTERM, true),
        ("", Signal::SIGTERM, true),
        (LONG, Signal::SIGINT, false),
    ] {
        let mut daemon = subnet.serve(arguments);
        let workers = running_job(&subnet);
        let stopped = daemon.stop(signal);
        abandon(workers);
        assert_eq!(stopped.stderr.contains("still running"), gives_up, "{}", stopped.stderr);
        stopped.success();
    }
}
