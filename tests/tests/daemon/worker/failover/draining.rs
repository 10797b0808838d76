//! Daemons that are told to stop, and those that a job does not need.

use nix::sys::signal::Signal;
use swml_tests::{Daemon, Job, Lan, require_root, wait_until};

use super::super::{check_sums, join};

/// It would wait for an hour for a job that stayed.
fn serve_patiently(lan: &Lan, host: usize) -> Daemon {
    Daemon::start(&lan.workers[host], "--interface eth0 --backend udp --idle-sleep 0 --drain 3600")
}

#[test]
fn a_rolling_restart_waits_for_no_run_and_costs_no_call() {
    require_root!();
    let lan = Lan::new(4);
    let mut daemons = [2, 3].map(|host| serve_patiently(&lan, host));
    let mut job = Job::start(&lan, &[0, 1, 1], &[2, 3], "");
    for (host, daemon) in (2..).zip(&mut daemons) {
        job.wait_until_on(&[2, 3]);
        daemon.stop(Signal::SIGTERM).success();
        job.wait_for_warning(&[&format!("198.18.0.{}:50099 is draining", host + 1)]);
        *daemon = serve_patiently(&lan, host);
    }
    job.wait_until_on(&[2, 3]);
    job.finish();
}

#[test]
fn a_job_that_makes_no_call_is_handed_over_too() {
    require_root!();
    let lan = Lan::new(3);
    let mut daemon = serve_patiently(&lan, 2);
    let controller = "198.18.0.3:50099".parse().unwrap();
    let mut workers = join(&lan.workers[..2], controller, |options| options.embed = true);
    check_sums(&mut workers, &[1]);
    assert_eq!(workers[1].shares().len(), 3);
    daemon.stop(Signal::SIGTERM).success();
    check_sums(&mut workers, &[50_000]);
    assert!(workers[1].shares().iter().all(|share| share.is_embedded));
}

#[test]
fn a_job_on_one_host_takes_no_place_and_does_not_miss_its_daemon() {
    require_root!();
    let lan = Lan::new(3);
    let mut daemon = lan.serve_on(2);
    let mut job = Job::start(&lan, &[0, 0], &[2], "SWML_EMBED=1");
    job.wait_for_calls();
    wait_until("the job to leave", || !daemon.admin("show jobs").to_string().contains("endless"));
    daemon.stop(Signal::SIGKILL);
    job.wait_for_calls();
    job.finish();
    assert_eq!(job.warnings(), [""; 0]);
}
