//! Paths to a share that break under a running job, and are mended.

use nix::sys::signal::Signal;
use swml_tests::{Job, Lan, Rule, require_root, side_by_side};

fn two_hosts_lose_udp_between_them() {
    let lan = Lan::new(4);
    let _daemon = lan.serve_on(3);
    let mut job = Job::start(&lan, &[0, 1, 2, 2], &[3], "SWML_EMBED=1");
    job.wait_until_on(&[0, 1, 2, 3]);
    // Data cannot go one way, and so results cannot either.
    let rule = Rule::add(&lan, "worker2", "ip daddr 198.18.0.2 drop");
    job.wait_until_on(&[0, 3]);
    job.wait_for_warning(&["the share of rank 1 is left out", "198.18.0.2"]);
    job.wait_for_warning(&["the share of rank 2 is left out", "198.18.0.3"]);
    drop(rule);
    job.wait_until_on(&[0, 1, 2, 3]);
    job.finish();
}

fn the_only_daemon_is_unplugged_for_a_while() {
    let lan = Lan::new(3);
    let _daemon = lan.serve_on(2);
    let mut job = Job::start(&lan, &[0, 1, 1], &[2], "SWML_EMBED=1");
    job.wait_until_on(&[0, 1, 2]);
    lan.unplug(2);
    job.wait_until_on(&[0, 1]);
    job.wait_for_warning(&["a daemon is left out", "198.18.0.3:50099"]);
    lan.plug(2);
    job.wait_until_on(&[0, 1, 2]);
    job.finish();
}

/// The bridge drops long packets that enter on `port` for `to`, and says nothing.
fn the_mtu_shrinks_behind_a_black_hole(port: &str, to: &str, way: &str) {
    let lan = Lan::new(4);
    let _daemons = [2, 3].map(|host| lan.serve_on(host));
    let mut job = Job::start(&lan, &[0, 1], &[2, 3], "");
    job.wait_until_on(&[2, 3]);
    let rule = Rule::add(&lan, port, &format!("ip daddr {to} ip length > 1200 drop"));
    job.wait_until_on(&[3]);
    job.wait_for_warning_of(1, &[&format!("the MTU on the way {way} 198.18.0.3"), "shrunk below"]);
    drop(rule);
    job.wait_until_on(&[2, 3]);
    job.finish();
}

/// There is no other way, so the job waits.
fn the_mtu_of_a_host_shrinks(host: usize) {
    let lan = Lan::new(3);
    let _daemon = lan.serve_on(2);
    let mut job = Job::start(&lan, &[0, 1], &[2], "");
    job.wait_until_on(&[2]);
    lan.workers[host].sh("ip link set eth0 mtu 1200");
    job.wait_for_warning_of_any(&["MTU on the way", "198.18.0.3"]);
    lan.workers[host].sh("ip link set eth0 mtu 1500");
    job.wait_until_on(&[2]);
    job.finish();
}

/// The daemon then has packets and messages of an epoch that is over.
fn a_stopped_daemon_goes_on() {
    let lan = Lan::new(4);
    let daemons = [2, 3].map(|host| lan.serve_on(host));
    let mut job = Job::start(&lan, &[0, 1], &[2, 3], "");
    job.wait_until_on(&[2, 3]);
    daemons[0].signal(Signal::SIGSTOP);
    job.wait_until_on(&[3]);
    daemons[0].resume();
    job.wait_until_on(&[2, 3]);
    job.finish();
}

/// No connection is closed, so the ranks hold streams that the new daemon has never heard of.
fn the_only_daemon_restarts_while_it_is_unplugged() {
    let lan = Lan::new(3);
    let daemon = lan.serve_on(2);
    let mut job = Job::start(&lan, &[0, 1], &[2], "");
    job.wait_until_on(&[2]);
    lan.unplug(2);
    drop(daemon);
    lan.workers[2].sh("ss --kill --tcp state all");
    job.wait_for_warning_of_any(&["198.18.0.3:50099 does not answer UDP"]);
    let _daemon = lan.serve_on(2);
    lan.plug(2);
    job.wait_until_on(&[2]);
    job.finish();
}

fn a_late_daemon_has_too_small_an_mtu() {
    let lan = Lan::new(4);
    let _steady = lan.serve_on(3);
    let mut job = Job::start(&lan, &[0, 1], &[2, 3], "");
    job.wait_until_on(&[3]);
    lan.workers[2].sh("ip link set eth0 mtu 1200");
    let _late = lan.serve_on(2);
    job.wait_for_warning(&["a daemon is left out", "the MTU on the way to 198.18.0.3 is"]);
    job.wait_until_on(&[3]);
    lan.workers[2].sh("ip link set eth0 mtu 1500");
    job.wait_until_on(&[2, 3]);
    job.finish();
}

/// That daemon's connections are still open, and it cannot confirm the death.
fn a_rank_dies_while_a_daemon_is_unplugged() {
    let lan = Lan::new(4);
    let _daemons = [2, 3].map(|host| lan.serve_on(host));
    let mut job = Job::start(&lan, &[0, 1], &[2, 3], "--no-timeout");
    job.wait_until_on(&[2, 3]);
    lan.unplug(2);
    job.ranks[0].stop(Signal::SIGKILL);
    job.ranks[1].wait().failure(&["rank 0 at 198.18.0.1 has left the job"]);
}

#[test]
fn a_share_is_left_out_while_its_path_is_broken() {
    require_root!();
    side_by_side!(
        two_hosts_lose_udp_between_them(),
        the_only_daemon_is_unplugged_for_a_while(),
        the_mtu_shrinks_behind_a_black_hole("worker1", "198.18.0.3", "to"),
        the_mtu_shrinks_behind_a_black_hole("worker2", "198.18.0.2", "from"),
        the_mtu_of_a_host_shrinks(1),
        the_mtu_of_a_host_shrinks(2),
        a_stopped_daemon_goes_on(),
        the_only_daemon_restarts_while_it_is_unplugged(),
        a_late_daemon_has_too_small_an_mtu(),
        a_rank_dies_while_a_daemon_is_unplugged(),
    );
}
