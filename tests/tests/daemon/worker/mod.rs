//! The worker library, `swml allreduce` and `swml demo`, against the running daemon.

mod command;
mod demo;
mod failures;
mod paths;
mod sums;
mod tofino;

use std::{net::SocketAddr, thread};

use fastrand::Rng;
use swml_tests::{Netns, TIMEOUT};
use swml_worker::{Options, Worker, float_error_bound};

/// Joins a rank on each of `hosts`. `adjust` changes the default options.
pub fn join(
    hosts: &[Netns],
    controller: SocketAddr,
    adjust: impl Fn(&mut Options) + Sync,
) -> Vec<Worker> {
    in_parallel(hosts, |rank, host| {
        let mut options = Options::new(controller.to_string(), rank, hosts.len());
        options.timeout = TIMEOUT;
        adjust(&mut options);
        host.enter();
        Worker::join(&options).unwrap()
    })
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
