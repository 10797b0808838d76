//! Daemons that die or fall silent under a running job.

use nix::sys::signal::Signal;
use swml_tests::{Daemon, Job, Lan, Rule, require_root, side_by_side};

#[test]
fn the_first_daemon_is_killed_and_restarted_and_then_the_other_is() {
    require_root!();
    let lan = Lan::new(4);
    let [mut first, mut second] = [2, 3].map(|host| lan.serve_on(host));
    let mut job = Job::start(&lan, &[0, 0, 1], &[2, 3], "");
    job.wait_until_on(&[2, 3]);
    assert_eq!(job.warnings(), [""; 0]);

    first.stop(Signal::SIGKILL);
    job.wait_until_on(&[3]);
    job.wait_for_warning(&["a daemon is left out: 198.18.0.3:50099 has"]);
    let _first = lan.serve_on(2);
    job.wait_until_on(&[2, 3]);

    second.stop(Signal::SIGKILL);
    job.wait_until_on(&[2]);
    job.wait_for_warning(&["a daemon is left out: 198.18.0.4:50099 has"]);
    job.finish();
}

#[test]
fn followers_and_threads_go_on_with_embedded_shares_when_all_daemons_are_killed() {
    require_root!();
    let lan = Lan::new(4);
    let daemons = [2, 3].map(|host| lan.serve_on(host));
    let mut job = Job::start(&lan, &[0, 1, 0, 1], &[2, 3], "SWML_EMBED=1 SWML_THREADS=2 --delay 0");
    job.wait_until_on(&[0, 1, 2, 3]);
    daemons.iter().for_each(|daemon| daemon.signal(Signal::SIGKILL));
    job.wait_until_on(&[0, 1]);
    job.wait_for_warning(&["a daemon is left out", "198.18.0.3:50099"]);
    job.wait_for_warning(&["a daemon is left out", "198.18.0.4:50099"]);
    job.finish();
}

#[test]
fn with_no_share_left_a_job_waits_for_its_daemon_up_to_its_timeout() {
    require_root!();
    let lan = Lan::new(3);
    let mut daemon = lan.serve_on(2);
    let mut job = Job::start(&lan, &[0, 1], &[2], "");
    job.wait_until_on(&[2]);
    daemon.stop(Signal::SIGKILL);
    job.wait_for_warning(&["no share is left", "waits up to 60s"]);
    job.wait_for_warning(&["198.18.0.3:50099 has stopped"]);
    let _daemon = lan.serve_on(2);
    job.wait_until_on(&[2]);
    job.finish();
}

/// `silence` returns what keeps the daemon on host 2 silent.
fn check_silence<T>(lan: &Lan, silence: impl FnOnce(&Daemon) -> T, warning: &[&str]) {
    let daemons = [2, 3].map(|host| lan.serve_on(host));
    let mut job = Job::start(lan, &[0, 1], &[2, 3], "");
    job.wait_until_on(&[2, 3]);
    let _silence = silence(&daemons[0]);
    job.wait_until_on(&[3]);
    job.wait_for_warning(&["a daemon is left out", "198.18.0.3:50099"]);
    job.wait_for_warning_of_any(warning);
    job.finish();
}

#[test]
fn a_silent_daemon_is_left_out_with_the_likely_cause() {
    require_root!();
    let cut_off = ["does not answer UDP from 198.18.0.", "to 198.18.0.3"];
    let firewall = ["answers over TCP", "UDP from 198.18.0.2 to 198.18.0.3", "a firewall"];
    let [a, b, c, d] = &std::array::from_fn(|_| Lan::new(4));
    side_by_side!(
        check_silence(a, |_| a.unplug(2), &cut_off),
        check_silence(b, |daemon| daemon.signal(Signal::SIGSTOP), &cut_off),
        check_silence(c, |_| Rule::add(c, "worker1", "ip daddr 198.18.0.3 drop"), &firewall),
        check_silence(d, |_| Rule::add(d, "worker2", "ip daddr 198.18.0.2 drop"), &firewall),
    );
}
