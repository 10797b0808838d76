//! A whole allreduce against Open MPI's over TCP, on the same two CPUs.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Barrier,
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};
use swml_tests::{Daemon, Loopback, Netns, Process, Station, has_root};
use swml_worker::{Options, Worker};

use super::{
    Testbed,
    hosts::{ELEMENTS, two_hosts},
    on_cpu,
};
use crate::turns::{self, Comparison, Spread};

const CALLS: i32 = 3;
const TURNS: usize = 3;

/// The fastest of Open MPI's six algorithms here, with the fastest segments from 128 KiB to 8 MiB.
/// Its own choice faults in a large buffer each call.
const SEGMENTED_RING: &str = "--mca coll_tuned_use_dynamic_rules 1 \
    --mca coll_tuned_allreduce_algorithm 5 --mca coll_tuned_allreduce_algorithm_segmentsize 2097152";

fn median_rate(seconds: Vec<f64>) -> f64 {
    ELEMENTS as f64 / Spread::of(seconds).median
}

struct Rank {
    factor: i32,
    worker: Worker,
    values: Vec<f32>,
}

impl Rank {
    /// Does what `mpi_calls.c` does, and returns the seconds that each call took.
    fn turn(&mut self, barrier: &Barrier) -> Result<Vec<f64>> {
        let value = |seed: i32, factor: i32| ((seed & 0xffff) * factor) as f32;
        let call = |call: i32| {
            self.values
                .iter_mut()
                .zip(call..)
                .for_each(|(place, seed)| *place = value(seed, self.factor));
            barrier.wait();
            let start = Instant::now();
            let outcome = self.worker.allreduce(&mut self.values);
            barrier.wait();
            let seconds = start.elapsed().as_secs_f64();
            outcome?;
            ensure!(
                self.values.iter().zip(call..).all(|(&sum, seed)| sum == value(seed, 3)),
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

/// Builds `mpi_calls.c` in `directory`, and returns the program.
pub fn compile(directory: &Path) -> Result<PathBuf> {
    let (source, program) = (directory.join("allreduce.c"), directory.join("allreduce"));
    fs::write(&source, include_str!("../mpi_calls.c"))?;
    let mut command = Netns::machine().command("mpicc");
    command.arg("-O3").arg(&source).arg("-o").arg(&program);
    Process::run(command).success();
    Ok(program)
}

/// Two ranks and a daemon on loopback, against Open MPI's own choice of algorithm.
pub fn untuned(testbed: &Testbed) -> Result<Comparison> {
    with_daemon(testbed, "")
}

fn with_daemon(testbed: &Testbed, tuning: &str) -> Result<Comparison> {
    let loopback = Loopback::claim();
    let [first, second] = testbed.cpus;
    // Ranks and switch share the CPUs, so a switch that spun would only be in the way.
    let _daemon = Daemon::start(
        &testbed.netns,
        &format!("{} --cores {first},{second} --idle-sleep 0", loopback.arguments()),
    );
    compare(testbed, tuning, "a daemon on loopback", |rank| {
        Options::new(loopback.controller_address().to_string(), rank, 2)
    })
}

/// Two hosts with embedded shares, against Open MPI's fastest algorithm.
pub fn tuned(testbed: &Testbed) -> Result<Comparison> {
    // Ranks in one namespace would be one host, and would sum through shared memory.
    if !has_root() {
        eprintln!("Embedded shares need root here, so ours goes through a daemon.");
        return with_daemon(testbed, SEGMENTED_RING);
    }
    let hosts = two_hosts();
    compare(testbed, SEGMENTED_RING, "embedded shares on veth", |rank| {
        hosts[rank].enter();
        let mut options = Options::new("", rank, 2);
        (options.embed, options.rendezvous) = (true, Some(Station::worker(0).ip.to_string()));
        options
    })
}

/// `mpirun` gets the extra arguments in `tuning`. `options` runs on the thread that then joins.
fn compare(
    testbed: &Testbed,
    tuning: &str,
    way: &str,
    options: impl Fn(usize) -> Options + Sync,
) -> Result<Comparison> {
    let directory = tempfile::tempdir()?;
    let program = compile(directory.path())?;
    let [first, second] = testbed.cpus;
    let mut ranks = on_both([0, 1], |rank| {
        let worker = on_cpu(testbed.cpus[rank], || {
            let mut options = options(rank);
            options.job = Some("bench".into());
            Ok(Worker::join(&options)?)
        })?;
        Ok(Rank { factor: rank as i32 + 1, worker, values: vec![0.0; ELEMENTS] })
    })?;
    let note = format!("ours uses {way}, with {} B payloads", ranks[0].worker.payload());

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
