//! A rank with two threads against a rank with one.
//!
//! A peer would need CPUs of its own. So the rank is alone in its job, and its packets go to its
//! embedded share.

use std::time::Instant;

use anyhow::{Result, ensure};
use swml_worker::{Options, Worker};

use super::{Testbed, millis};
use crate::turns::{self, Comparison};

/// This fits in a cache. A longer call would measure the memory, which both threads share.
const ELEMENTS: usize = 1 << 20;
const TURNS: usize = 3;

pub fn two(testbed: &Testbed) -> Result<Comparison> {
    let (mut two, mut one) = (join(2)?, join(1)?);
    turns::compare(testbed.turns(TURNS), || turn(&mut two), || turn(&mut one))
}

fn join(threads: usize) -> Result<Worker> {
    let mut options = Options::new("", 0, 1);
    (options.embed, options.threads) = (true, Some(threads));
    // The name picks the port at which a job meets.
    options.job = Some(format!("threads-{threads}"));
    options.rendezvous = Some("127.0.0.1".into());
    let worker = Worker::join(&options)?;
    ensure!(worker.threads() == threads, "the rank did not get {threads} threads");
    Ok(worker)
}

/// The calls follow each other without a gap, so that no thread sleeps.
fn turn(worker: &mut Worker) -> Result<f64> {
    let input: Vec<_> = (0..ELEMENTS).map(|at| at as f32).collect();
    let (mut values, mut calls) = (input.clone(), 0);
    let start = Instant::now();
    while start.elapsed() < millis(150) {
        worker.allreduce(&mut values)?;
        calls += 1;
    }
    let rate = (calls * ELEMENTS) as f64 / start.elapsed().as_secs_f64();
    ensure!(values == input, "a sum is wrong");
    Ok(rate)
}
