//! A job whose ranks are threads of this process, each on its own host.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use swml_tests::Netns;
use swml_worker::{Options, Statistics, Worker};

pub struct Job {
    pub workers: Vec<Worker>,
    hosts: Vec<Netns>,
}

/// Runs `work` for each item on a thread of its own.
pub fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(usize, T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let work = &work;
    thread::scope(|scope| {
        let start = |(index, item)| scope.spawn(move || work(index, item));
        let threads: Vec<_> = items.into_iter().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("no rank panics")).collect()
    })
}

impl Job {
    pub fn join(
        hosts: &[Netns],
        controller: &str,
        adjust: impl Fn(&mut Options) + Sync,
    ) -> Result<Self> {
        let workers = in_parallel(hosts, |rank, host| {
            let mut options = Options::new(controller, rank, hosts.len());
            options.fallback_job = Some("bench".into());
            adjust(&mut options);
            host.enter();
            Ok(Worker::join(&options)?)
        })?;
        Ok(Self { workers, hosts: hosts.into() })
    }

    /// Makes `calls` sums of `bytes` of `f32`, and returns the Mbit/s of one rank's values.
    pub fn sum(&mut self, bytes: usize, calls: usize) -> Result<f64> {
        let count = self.workers.len();
        let times = in_parallel(&mut self.workers, |rank, worker| {
            // A call opens the sockets of a share that has joined.
            self.hosts[rank].enter();
            let (mut values, mut time) = (vec![0.0; bytes / 4], Duration::ZERO);
            // This lines the ranks up, as a barrier would.
            worker.allreduce(&mut [0])?;
            for call in 0..calls {
                values.fill((rank + call) as f32);
                let start = Instant::now();
                worker.allreduce(&mut values)?;
                time += start.elapsed();
                let sum = (count * call + count * (count - 1) / 2) as f32;
                ensure!(values.iter().all(|value| (value - sum).abs() < 0.01), "a sum is wrong");
            }
            Ok(time)
        })?;
        let slowest = times.into_iter().max().unwrap_or_default();
        Ok((bytes * calls) as f64 * 8e-6 / slowest.as_secs_f64())
    }

    /// Makes calls until `stop` is set on rank 0, and returns the Mbit/s of all ranks together.
    pub fn keep_summing(&mut self, stop: &AtomicBool) -> Result<f64> {
        let start = Instant::now();
        let bytes = in_parallel(&mut self.workers, |rank, worker| {
            let (mut values, mut bytes) = (vec![0; 64 << 10], 0);
            while values[0] == 0 {
                values[0] = i32::from(rank == 0 && stop.load(Relaxed));
                worker.allreduce(&mut values)?;
                bytes += size_of_val(&values[..]);
            }
            Ok(bytes)
        })?;
        Ok(bytes.iter().sum::<usize>() as f64 * 8e-6 / start.elapsed().as_secs_f64())
    }

    /// The sum of one count over all ranks.
    pub fn total(&self, count: impl Fn(Statistics) -> u64) -> u64 {
        self.workers.iter().map(|worker| count(worker.statistics())).sum()
    }
}
