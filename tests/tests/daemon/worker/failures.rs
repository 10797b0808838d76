//! When the daemon or another rank fails, a worker gets an error and never a wrong sum.

use std::{thread, time::Duration};

use nix::sys::signal::Signal;
use swml_proto::BroadcastRequest;
use swml_tests::{Lan, Loopback, Netns, require_root, wait_until};
use swml_worker::{Error, Options, Transport, Worker};

use super::{WAYS, assert_says, check_sums, in_parallel, join};

const CALL_TIMEOUT: Duration = Duration::from_millis(300);

fn assert_poisoned(worker: &mut Worker) {
    assert!(matches!(worker.allreduce::<i32>(&mut []), Err(Error::Poisoned)));
}

#[test]
fn a_killed_daemon_that_stays_away_is_named_and_its_successor_can_be_joined() {
    require_root!();
    let lan = Lan::new(2);
    let on_sockets = [false, true].map(|tofino_format| ("udp", (Transport::Udp, tofino_format)));
    for (backend, way) in on_sockets.into_iter().chain(WAYS.map(|way| ("af-xdp", way))) {
        let mut daemon = lan.serve(&format!("--backend {backend}"));
        let mut workers = join(&lan.workers, lan.controller_address(), |options| {
            (options.transport, options.tofino_format) = way;
            options.call_timeout = Some(10 * CALL_TIMEOUT);
        });
        check_sums(&mut workers, &[1000]);
        daemon.stop(Signal::SIGKILL);
        in_parallel(workers.iter_mut().zip(&lan.workers), |_, (worker, host)| {
            host.enter();
            let error = worker.allreduce(&mut [1; 1000]).unwrap_err();
            match way {
                // The Tofino's set-up keeps no stream open, so its ranks only miss their results.
                (_, true) => assert!(matches!(error, Error::Stalled { .. }), "{error}"),
                (Transport::Udp, _) => assert_says(&error, &["no result", "198.18.0.254:50099"]),
                _ => assert!(matches!(error, Error::SwitchStopped { .. }), "{error}"),
            }
            assert_poisoned(worker);
        });
    }
}

#[test]
fn a_call_that_another_rank_never_makes_ends_at_the_deadline() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("");
    let hosts = vec![Netns::machine(); 2];
    for tofino_format in [false, true] {
        let mut workers = join(&hosts, loopback.controller_address(), |options| {
            (options.call_timeout, options.tofino_format) = (Some(CALL_TIMEOUT), tofino_format);
        });
        let error = workers[0].allreduce(&mut [1.0; 10]).unwrap_err();
        assert!(matches!(error, Error::Stalled { waited: CALL_TIMEOUT, .. }), "{error}");
        assert_poisoned(&mut workers[0]);
    }
}

#[test]
fn ranks_with_different_lengths_both_get_an_error_in_the_tofinos_format() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("");
    let workers = join(&vec![Netns::machine(); 2], loopback.controller_address(), |options| {
        options.tofino_format = true
    });
    in_parallel(workers, |rank, mut worker| {
        let error = worker.allreduce(&mut vec![1; 10 + rank]).unwrap_err();
        assert!(matches!(error, Error::Mismatch), "{error}");
        assert_poisoned(&mut worker);
    });
}

#[test]
fn a_rank_left_over_from_the_last_launch_changes_no_sum() {
    require_root!();
    let lan = Lan::new(2);
    let daemon = lan.serve("");
    let launch = || {
        join(&lan.workers, lan.controller_address(), |options| {
            (options.transport, options.tofino_format) = (Transport::Roce, true);
        })
    };
    let mut leftover = launch().remove(1);
    let canceller = leftover.canceller();
    let mut workers = launch();
    thread::scope(|scope| {
        scope.spawn(|| {
            lan.workers[1].enter();
            leftover.allreduce(&mut [1000; 100]).unwrap_err();
        });
        let rank = || daemon.admin("show workers")[1].clone();
        wait_until("its packets to arrive", || rank()["last_heard_seconds"].is_number());
        let sums = in_parallel(&mut workers, |_, worker| {
            let mut values = [1; 100];
            worker.allreduce(&mut values).map(|()| values).ok()
        });
        canceller.cancel();
        assert_eq!(sums, [Some([2; 100]); 2]);
    });
}

#[test]
fn a_rank_that_began_with_a_dead_rank_0_goes_on_with_its_successor() {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("");
    let broadcast = BroadcastRequest { value: 7, rank: 0, num_workers: 2, root: 0 };
    let first_rank_0 = daemon.controller();
    first_rank_0.broadcast(broadcast).wait().unwrap();
    let options = |rank| {
        let mut options = Options::new(loopback.controller_address().to_string(), rank, 2);
        options.tofino_format = true;
        options
    };
    thread::scope(|scope| {
        let early = scope.spawn(|| Worker::join(&options(1)).unwrap());
        wait_until("rank 1 to take the value", || daemon.admin("top")["setting_up"][0].is_object());
        drop(first_rank_0);
        let successor = Worker::join(&options(0)).unwrap();
        check_sums(&mut [successor, early.join().unwrap()], &[1000]);
    });
}
