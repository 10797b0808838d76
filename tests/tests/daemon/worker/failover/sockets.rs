//! Ranks that cannot open sockets for a new epoch, as when their process is out of descriptors.
//!
//! A blocking call opens them on the caller's thread, which here is in a namespace with no address.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use swml_tests::{Daemon, Lan, Netns, Rule, require_root};
use swml_worker::{Op, Options, Worker};

use super::super::in_parallel;

const DAEMON: &str = "198.18.0.3";

fn join(lan: &Lan) -> Vec<Worker> {
    in_parallel(&lan.workers[..2], |rank, host| {
        host.enter();
        let mut options = Options::new(DAEMON, rank, 2);
        (options.embed, options.call_timeout) = (false, Some(Duration::from_secs(20)));
        options.job = Some("default".into());
        Worker::join(&options).unwrap()
    })
}

#[test]
fn a_job_that_asks_for_more_slots_keeps_its_old_sockets() {
    require_root!();
    let (lan, nowhere) = (Lan::new(3), Netns::private());
    let arguments = "--interface eth0 --backend udp --idle-sleep 0 --ring-size 64";
    let _daemon = Daemon::start(&lan.workers[2], arguments);
    let workers = join(&lan);
    // All slots wait for each repair.
    let _rule = Rule::add(&lan, "worker0", "numgen inc mod 100 == 0 drop");
    in_parallel(workers, |_, mut worker| {
        nowhere.enter();
        let mut values = vec![1; 4 << 20];
        worker.allreduce(&mut values).unwrap();
        assert!(values.iter().all(|&sum| sum == 2));
    });
}

#[test]
fn the_sockets_to_a_restarted_daemon_are_tried_again() {
    require_root!();
    let (lan, nowhere) = (Lan::new(3), Netns::private());
    let mut daemon = lan.serve_on(2);
    let workers = join(&lan);
    daemon.stop(Signal::SIGKILL);
    let _daemon = lan.serve_on(2);
    in_parallel(workers, |rank, mut worker| {
        nowhere.enter();
        let (mut values, began) = ([1; 1000], Instant::now());
        let recover = || {
            if began.elapsed() > Duration::from_secs(5) {
                lan.workers[rank].enter();
            }
            false
        };
        worker.allreduce_unless(&mut values, Op::Sum, recover).unwrap();
        assert_eq!(values, [2; 1000]);
    });
}
