//! A named job's ranks learn who has gone, and wait for one that is only slow.

use std::time::Duration;

use nix::sys::signal::Signal;
use swml_proto::keepalive;
use swml_tests::{Lan, Process, require_root, wait_until};
use swml_worker::{Error, Op, Transport};

use super::{TRANSPORTS, assert_says, check_sums, in_parallel, join, start_rank};

/// Starts a rank on each host, and waits until all have joined.
fn start_job(lan: &Lan, arguments: &str) -> Vec<Process> {
    let start = |(rank, host)| {
        let arguments = format!("--rank {rank} --workers {} {arguments}", lan.workers.len());
        start_rank(host, lan.controller_address(), &arguments)
    };
    let ranks: Vec<_> = lan.workers.iter().enumerate().map(start).collect();
    wait_until("all to join", || ranks.iter().all(|rank| rank.stdout().contains("in flight")));
    ranks
}

#[test]
fn a_killed_rank_is_named_with_its_address() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = lan.serve("--idle-sleep 0");
    for transport in ["udp", "roce"] {
        let calls = "--iterations 1000000 --delay 1 --call-timeout 1800";
        let mut ranks = start_job(&lan, &format!("--transport {transport} {calls}"));
        ranks.remove(1).stop(Signal::SIGKILL);
        for mut rank in ranks {
            rank.wait().failure(&["rank 1 at 198.18.0.2 has left", "its process has ended"]);
        }
    }
}

#[test]
fn a_vanished_host_is_named_when_the_call_times_out() {
    require_root!();
    in_parallel(["worker1", "switch"], |_, port| {
        let lan = Lan::new(2);
        let _daemon = lan.serve("--idle-sleep 0");
        let jobs = TRANSPORTS.map(|transport| {
            join(&lan.workers, lan.controller_address(), |options| {
                options.transport = transport;
                options.call_timeout = Some(keepalive::TIMEOUT + Duration::from_secs(4));
            })
        });
        // Its link stays up, so nothing but silence tells.
        lan.fabric.sh(&format!("ip link set {port} nomaster"));
        in_parallel(jobs.into_iter().flatten(), |index, mut worker| {
            let error = worker.allreduce(&mut [1; 1000]).unwrap_err();
            assert!(matches!(error, Error::Stalled { .. }), "{error}");
            if (port, index % 2) == ("worker1", 0) {
                assert_says(&error, &["The host of rank 1 at 198.18.0.2 is silent"]);
            } else {
                assert_says(&error, &["no answer from the controller at 198.18.0.254:50099"]);
            }
        });
    });
}

#[test]
fn a_rank_whose_call_times_out_tells_the_others_why() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = lan.serve("--idle-sleep 0");
    for transport in TRANSPORTS {
        let mut workers = join(&lan.workers, lan.controller_address(), |options| {
            options.transport = transport;
            options.call_timeout = (options.rank == 0).then_some(Duration::from_millis(100));
        });
        let error = workers[0].allreduce(&mut [1; 10]).unwrap_err();
        assert!(matches!(error, Error::Stalled { .. }), "{error}");
        // The switch may still have what rank 0 sent for the first.
        let error = (0..2).find_map(|_| workers[1].allreduce(&mut [1; 10]).err()).unwrap();
        assert_says(&error, &["rank 0 at 198.18.0.1", "no result for 100ms"]);
    }
}

#[test]
fn a_reset_and_a_stopped_daemon_say_so() {
    require_root!();
    let lan = Lan::new(2);
    for transport in TRANSPORTS {
        let mut daemon = lan.serve("--idle-sleep 0");
        // Rank 0 is in a call when the job ends, and rank 1 between two.
        let check = |end: &mut dyn FnMut(), phrase| {
            let mut workers = join(&lan.workers, lan.controller_address(), |options| {
                options.transport = transport
            });
            check_sums(&mut workers, &[1000]);
            let call = workers[0].start_in_place([1; 1000], Op::Sum);
            end();
            assert_says(&call.wait().unwrap_err(), &[phrase]);
            assert_says(&workers[1].allreduce(&mut [1; 1000]).unwrap_err(), &[phrase]);
        };
        check(&mut || drop(daemon.try_admin("reset").success()), "ended the job: it was reset");
        // A job over UDP would wait for the daemon to come back.
        if transport == Transport::Roce {
            check(&mut || drop(daemon.stop(Signal::SIGTERM).success()), "the daemon has stopped");
        }
    }
}
