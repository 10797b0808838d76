//! A whole allreduce against Open MPI's over TCP, on the same two CPUs.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Barrier,
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};
use swml_tests::{Daemon, Loopback, Netns, Process};
use swml_worker::{Options, Worker};

use super::{Testbed, on_cpu};
use crate::turns::{self, Comparison, Spread};

const ELEMENTS: usize = 16 << 20;
const CALLS: i32 = 3;
const TURNS: usize = 3;

/// The fastest of Open MPI's six algorithms here. Its own choice faults in a large buffer each call.
pub const SEGMENTED_RING: &str = "--mca coll_tuned_use_dynamic_rules 1 \
    --mca coll_tuned_allreduce_algorithm 5 --mca coll_tuned_allreduce_algorithm_segmentsize 524288";

fn median_rate(seconds: Vec<f64>) -> f64 {
    ELEMENTS as f64 / Spread::of(seconds).median
}

struct Rank {
    factor: i32,
    worker: Worker,
    values: Vec<i32>,
}

impl Rank {
    /// Does what `mpi_allreduce.c` does, and returns the seconds that each call took.
    fn turn(&mut self, barrier: &Barrier) -> Result<Vec<f64>> {
        let call = |call: i32| {
            self.values
                .iter_mut()
                .zip(call..)
                .for_each(|(value, seed)| *value = seed * self.factor);
            barrier.wait();
            let start = Instant::now();
            let outcome = self.worker.allreduce(&mut self.values);
            barrier.wait();
            let seconds = start.elapsed().as_secs_f64();
            outcome?;
            ensure!(
                self.values.iter().zip(call..).all(|(&sum, seed)| sum == 3 * seed),
                "a sum is wrong"
            );
            Ok(seconds)
        };
        // A rank that fails goes on, or the other would wait at the barrier for ever.
        (0..CALLS).map(call).collect::<Vec<_>>().into_iter().collect()
    }
}

/// Runs `work` for both ranks at once, and returns what it gave for each.
fn on_both<I: Send, T: Send>(
    inputs: [I; 2],
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<[T; 2]> {
    thread::scope(|scope| {
        let [first, second] = inputs
            .map(|input| scope.spawn(|| work(input)))
            .map(|rank| rank.join().expect("no rank panics"));
        Ok([first?, second?])
    })
}

fn mpi_turn(testbed: &Testbed, program: &Path, tuning: &str) -> Result<f64> {
    let [first, second] = testbed.cpus;
    let mut command = testbed.netns.command("mpirun");
    let options = format!(
        "--allow-run-as-root -np 2 --cpu-list {first},{second} --bind-to cpu-list:ordered --use-hwthread-cpus \
         --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo {tuning}"
    );
    command
        .args(options.split_whitespace())
        .arg(program)
        .args([ELEMENTS.to_string(), CALLS.to_string()]);
    let output = Process::run(command).success();
    Ok(median_rate(output.lines().map(str::parse).collect::<Result<_, _>>()?))
}

/// Builds `mpi_allreduce.c` in `directory`, and returns the program.
pub fn compile(directory: &Path) -> Result<PathBuf> {
    let (source, program) = (directory.join("allreduce.c"), directory.join("allreduce"));
    fs::write(&source, include_str!("../mpi_allreduce.c"))?;
    let mut command = Netns::machine().command("mpicc");
    command.arg("-O3").arg(&source).arg("-o").arg(&program);
    Process::run(command).success();
    Ok(program)
}

/// Compares the worker with Open MPI, whose `mpirun` gets the extra arguments in `tuning`.
pub fn compare(testbed: &Testbed, tuning: &str) -> Result<Comparison> {
    let directory = tempfile::tempdir()?;
    let program = compile(directory.path())?;

    let loopback = Loopback::claim();
    let [first, second] = testbed.cpus;
    // Ranks and switch share the CPUs, so a switch that spun would only be in the way.
    let _daemon = Daemon::start(
        &testbed.netns,
        &format!("{} --cores {first},{second} --idle-sleep 0", loopback.arguments()),
    );
    let mut ranks = on_both([0, 1], |rank| {
        let worker =
            Worker::join(&Options::new(loopback.controller_address().to_string(), rank, 2))?;
        Ok(Rank { factor: rank as i32 + 1, worker, values: vec![0; ELEMENTS] })
    })?;
    let note = format!(
        "ours uses the udp back end on loopback, with {} B payloads",
        ranks[0].worker.payload()
    );

    let barrier = Barrier::new(2);
    let ours = || {
        let [zero, one] = &mut ranks;
        let [seconds, _] = on_both([(first, zero), (second, one)], |(cpu, rank)| {
            on_cpu(cpu, || rank.turn(&barrier))
        })?;
        Ok(median_rate(seconds))
    };
    let comparison =
        turns::compare(testbed.turns(TURNS), ours, || mpi_turn(testbed, &program, tuning))?;
    Ok(Comparison { note: Some(note), ..comparison })
}
