//! The worker library, `swml allreduce` and `swml demo`, against the running daemon.

mod asynchronous;
mod blocked;
mod command;
mod demo;
mod departures;
mod diagnosis;
mod failover;
mod failures;
mod faults;
mod finding;
mod forming;
mod mismatches;
mod mtu;
mod named_jobs;
mod nat;
mod paths;
mod shares;
mod steering;
mod sums;
pub mod tampering;
mod threads;
pub mod tofino;
mod types;

use std::{net::SocketAddr, thread};

use fastrand::Rng;
use swml_tests::{Netns, Process, TIMEOUT};
use swml_worker::{Error, Options, Transport, Worker, float_error_bound};

const TRANSPORTS: [Transport; 2] = [Transport::Udp, Transport::Roce];
/// Each transport in a named job, and then with [`Options::tofino_format`].
const WAYS: [(Transport, bool); 4] = [
    (Transport::Udp, false),
    (Transport::Roce, false),
    (Transport::Udp, true),
    (Transport::Roce, true),
];

/// Joins a rank on each of `hosts`. `adjust` changes the default options.
///
/// The calling thread moves to the first host.
pub fn join(
    hosts: &[Netns],
    controller: SocketAddr,
    adjust: impl Fn(&mut Options) + Sync,
) -> Vec<Worker> {
    hosts[0].enter();
    in_parallel(hosts, |rank, host| {
        try_join(host, controller, (rank, hosts.len()), &adjust).unwrap()
    })
}

/// Joins one rank of `workers`, and moves the calling thread to its host.
fn try_join(
    host: &Netns,
    controller: SocketAddr,
    (rank, workers): (usize, usize),
    adjust: impl FnOnce(&mut Options),
) -> Result<Worker, Error> {
    let mut options = Options::new(controller.to_string(), rank, workers);
    (options.timeout, options.fallback_job) = (TIMEOUT, Some("default".into()));
    adjust(&mut options);
    host.enter();
    Worker::join(&options)
}

/// Drops workers whose daemon is gone. Otherwise they would wait for it, in case one lacks a result.
pub fn abandon(workers: Vec<Worker>) {
    workers.iter().for_each(|worker| worker.canceller().cancel());
}

/// Starts `swml allreduce` with short calls.
fn start_rank(host: &Netns, controller: SocketAddr, arguments: &str) -> Process {
    Process::spawn(host.swml(&format!(
        "allreduce --controller {controller} --elements 1000 --timeout 60 {arguments}"
    )))
}

#[track_caller]
fn assert_says(error: &Error, phrases: &[&str]) {
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "no {phrase:?} in: {error}");
    }
}

/// Runs `work` for each rank, on a thread each.
fn in_parallel<T: Send, R: Send>(
    ranks: impl IntoIterator<Item = T>,
    work: impl Fn(usize, T) -> R + Sync,
) -> Vec<R> {
    let work = &work;
    thread::scope(|scope| {
        let start = |(rank, item)| scope.spawn(move || work(rank, item));
        let threads: Vec<_> = ranks.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Sums random integers, then random floats, of each length. Returns the packets resent.
pub fn check_sums(workers: &mut [Worker], lengths: &[usize]) -> u64 {
    let count = workers.len();
    let mut rng = Rng::with_seed(count as u64);
    for &len in lengths {
        let mut integers: Vec<Vec<i32>> =
            (0..count).map(|_| (0..len).map(|_| rng.i32(..)).collect()).collect();
        let mut floats: Vec<Vec<f32>> =
            (0..count).map(|_| (0..len).map(|_| rng.f32() * 6.0 - 3.0).collect()).collect();
        let integer_sum =
            |at: usize| integers.iter().fold(0, |sum, own: &Vec<i32>| own[at].wrapping_add(sum));
        let integer_sums: Vec<i32> = (0..len).map(integer_sum).collect();
        let float_sums: Vec<f64> =
            (0..len).map(|at| floats.iter().map(|own| f64::from(own[at])).sum()).collect();

        let ranks = workers.iter_mut().zip(&mut integers).zip(&mut floats);
        in_parallel(ranks, |_, ((worker, integers), floats)| {
            worker.allreduce(integers).unwrap();
            worker.allreduce(floats).unwrap();
        });

        assert!(integers.iter().all(|sums| *sums == integer_sums), "wrong i32 sums of {len}");
        assert!(floats.iter().all(|sums| *sums == floats[0]), "ranks differ in {len} f32 sums");
        for (&sum, exact) in floats[0].iter().zip(float_sums) {
            let bound = float_error_bound(count, 3.0, exact);
            assert!((f64::from(sum) - exact).abs() <= bound, "{sum} for {exact}, of {len}");
        }
    }
    workers.iter().map(|worker| worker.statistics().retransmissions).sum()
}
