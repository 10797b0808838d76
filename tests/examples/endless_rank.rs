//! A rank that makes calls until it is told to stop, checks every sum, and prints its shares.
//! [`swml_tests::Job`] starts it.

use std::{fs, io, path::PathBuf, process::ExitCode, thread, time::Duration};

use clap::Parser;
use fastrand::Rng;
use swml_tests::{ROUND_OF_CALLS, wait_for};
use swml_worker::{Error, Op, Options, Transport, Worker};

/// They are from less than a packet to many windows.
const LENGTHS: [usize; ROUND_OF_CALLS] = [60_000, 1, 5000, 150_001, 300];

/// The `SWML_` variables have the rest.
#[derive(Parser)]
struct Args {
    rank: usize,
    workers: usize,
    /// All ranks share it. A file named `stop` in it ends the job.
    directory: PathBuf,
    /// Join through the caller, with an all-gather that is made of files.
    #[arg(long)]
    introduced: bool,
    #[arg(long, default_value = "udp")]
    transport: Transport,
    /// Milliseconds to sleep before each call.
    #[arg(long, default_value_t = 20)]
    delay: u64,
    /// Have no timeout, as MPI and NCCL have none.
    #[arg(long)]
    no_timeout: bool,
}

/// One rank's values for a pair of calls, and their sums.
struct Case {
    integers: Vec<i32>,
    integer_sums: Vec<i32>,
    floats: Vec<f32>,
    exact_sums: Vec<f64>,
    /// The bits that the floats summed to the first time, and must sum to on any other shares.
    first_sums: Option<Vec<f32>>,
}

impl Case {
    fn new(len: usize, &Args { rank, workers, .. }: &Args) -> Self {
        let mut rng = Rng::with_seed(len as u64);
        let bases: Vec<_> = (0..len).map(|_| rng.i32(..)).collect();
        let times = |factor: usize| bases.iter().map(|it| it.wrapping_mul(factor as i32)).collect();
        let float = |rank: usize, base: &i32| *base as f32 / (rank as f32 + 0.7);
        let exact = |base| (0..workers).map(|rank| f64::from(float(rank, base))).sum();
        Self {
            integers: times(rank + 1),
            integer_sums: times(workers * (workers + 1) / 2),
            floats: bases.iter().map(|base| float(rank, base)).collect(),
            exact_sums: bases.iter().map(exact).collect(),
            first_sums: None,
        }
    }

    /// Both calls are in flight together. The first is in place, so its input is gone for a redo.
    fn check(&mut self, worker: &mut Worker) -> Result<(), Error> {
        let integers = worker.start_in_place(self.integers.clone(), Op::Sum);
        let floats = worker.start(self.floats.clone(), vec![0.0; self.floats.len()], Op::Sum);
        assert!(integers.wait()? == self.integer_sums, "wrong sums of integers");
        let (_, sums) = floats.wait()?;
        let first = self.first_sums.get_or_insert_with(|| {
            let is_near = |(&sum, exact): (&f32, &f64)| (f64::from(sum) / exact - 1.0).abs() < 1e-5;
            // A RoCE job sums in fixed point, where small values lose their digits.
            let mut large = sums.iter().zip(&self.exact_sums).filter(|it| it.1.abs() > 1e8);
            assert!(large.all(is_near), "wrong sums of floats");
            sums.clone()
        });
        let bytes = bytemuck::cast_slice::<f32, u8>;
        assert!(bytes(&sums) == bytes(first), "sums of floats have changed their bits");
        Ok(())
    }
}

fn join(args: &Args) -> Result<Worker, Error> {
    let mut options = Options::new("", args.rank, args.workers);
    options.transport = args.transport;
    options.call_timeout = args.no_timeout.then_some(Options::MAX_TIMEOUT);
    if !args.introduced {
        options.job = Some(format!("endless{}", args.directory.file_name().unwrap().display()));
        return Worker::join(&options);
    }
    Worker::join_through(&options, "endless", |own| {
        let path = |rank: usize| args.directory.join(rank.to_string());
        fs::write(path(args.rank), own)?;
        let read = |rank| fs::read(path(rank)).ok().filter(|card| card.len() == own.len());
        Ok((0..args.workers).flat_map(|rank| wait_for("a card", || read(rank))).collect())
    })
}

fn run(args: &Args) -> Result<(), Error> {
    let mut cases = LENGTHS.map(|len| Case::new(len, args));
    let mut worker = join(args)?;
    loop {
        for case in &mut cases {
            thread::sleep(Duration::from_millis(args.delay));
            case.check(&mut worker)?;
            let shares: Vec<_> = worker.shares().iter().map(|it| it.address.ip()).collect();
            println!("{}", serde_json::json!(shares));
        }
        let mut stops = [i32::from(args.directory.join("stop").exists())];
        worker.allreduce(&mut stops)?;
        if stops != [0] {
            return Ok(());
        }
    }
}

fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(io::stderr).with_ansi(false).with_target(false).init();
    let outcome = run(&Args::parse()).inspect_err(|error| eprintln!("{error}"));
    ExitCode::from(u8::from(outcome.is_err()))
}
