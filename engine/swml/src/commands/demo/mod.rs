//! `swml demo`: a daemon and its workers on one machine.
//!
//! A [`testbed`] starts the [`daemon`] as a child process, on loopback or on a private [`network`].
//! The [`ranks`] are threads of this process.

pub mod daemon;
mod network;
mod ranks;
mod testbed;

use std::{
    io::{self, Write},
    panic,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use ranks::{Outcome, Plan};
use serde::Serialize;
use swml_io::Backend;
use swml_wire::{MAX_WORKERS, Transport};
use swml_worker::Options;
use testbed::{Testbed, unprivileged};

use crate::timings::Speed;

const BACKENDS: [&str; 3] = ["af-xdp", "af-packet", "udp"];
const CALLS: usize = 20;
/// The ranks of a call share this many elements, so that the demo takes about as long with any
/// number of ranks.
const TOTAL_ELEMENTS: usize = 1 << 20;
/// Beside a slow rank calls are short, so that on a busy machine filling them hides no delay.
const ELEMENTS_WITH_SLOW_RANK: usize = 1 << 16;
/// With more loss than this, the demo would take minutes.
const MAX_LOSS: f64 = 0.5;
const PROFILE_SECONDS: &str = "3";
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// The number of workers
    #[arg(long, value_name = "N", default_value_t = 4)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_WORKERS as u64))]
    workers: usize,
    /// The probability that a frame is lost, in each direction, such as 0.01
    #[arg(long, value_name = "P", default_value = "0", value_parser = loss)]
    loss: f64,
    /// What the workers speak; RoCE needs no RDMA device
    #[arg(long, default_value = "udp")]
    transport: Transport,
    /// [default: af-xdp for root; otherwise udp, or af-packet for RoCE]
    #[arg(long, value_parser = PossibleValuesParser::new(BACKENDS).try_map(|n| n.parse::<Backend>()))]
    backend: Option<Backend>,
    /// Make this rank start every call late
    #[arg(long, value_name = "R")]
    slow_rank: Option<usize>,
    /// Run `swml profile` on the job, and write its report here
    #[arg(long, value_name = "DIR")]
    profile: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    verified: bool,
    backend: &'static str,
    transport: Transport,
    workers: usize,
    loss: f64,
    #[serde(flatten)]
    figures: Option<&'a Figures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct Figures {
    calls: usize,
    elements: usize,
    payload: usize,
    #[serde(flatten)]
    speed: Speed,
    packets_sent: u64,
    retransmissions: u64,
    /// What `swml profile` printed.
    #[serde(skip)]
    findings: String,
}

pub fn run(args: &Args) -> Result<()> {
    let Args { workers, loss, transport, .. } = *args;
    if let Some(rank) = args.slow_rank {
        ensure!(rank < workers, "there is no rank {rank}: give --slow-rank 0 to {}", workers - 1);
    }
    let mut backend = args.backend.unwrap_or(unprivileged(transport));
    let figures = Testbed::start(args.backend, transport).and_then(|mut testbed| {
        backend = testbed.backend;
        prepare(args, &mut testbed)?;
        run_job(args, &testbed).or_else(|error| testbed.daemon.check().and(Err(error)))
    });

    let mut out = io::stdout();
    if args.json {
        let report = Report {
            verified: figures.is_ok(),
            backend: backend.name(),
            transport,
            workers,
            loss,
            figures: figures.as_ref().ok(),
            error: figures.as_ref().err().map(|error| format!("{error:#}")),
        };
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
        figures.map(drop)
    } else {
        Ok(figures?.print(&mut out)?)
    }
}

fn prepare(args: &Args, testbed: &mut Testbed) -> Result<()> {
    if args.loss > 0.0 {
        let loss = args.loss.to_string();
        let arguments = ["loss", "--ingress", &loss, "--egress", &loss, "--seed", "1"];
        testbed.daemon.admin("set", arguments)?;
    }
    if !args.json {
        let mut out = io::stdout();
        let speaking = if args.transport == Transport::Roce { "RoCEv2" } else { "UDP" };
        writeln!(out, "back end    {} {}", testbed.backend.name(), testbed.place)?;
        writeln!(out, "workers     {}, speaking {speaking}", args.workers)?;
    }
    Ok(())
}

fn run_job(args: &Args, testbed: &Testbed) -> Result<Figures> {
    let total = if args.slow_rank.is_some() { ELEMENTS_WITH_SLOW_RANK } else { TOTAL_ELEMENTS };
    let elements = total / args.workers.next_power_of_two();
    let plan = &Plan::new(elements, args.profile.is_none().then_some(CALLS), args.slow_rank);
    let (outcomes, findings) = thread::scope(|scope| {
        let start = |rank| {
            let mut options = Options::new(testbed.controller.to_string(), rank, args.workers);
            (options.transport, options.timeout) = (args.transport, TIMEOUT);
            options.job = Some("demo".into());
            scope.spawn(move || plan.run_rank(&options))
        };
        let ranks: Vec<_> = (0..args.workers).map(start).collect();
        let findings = args.profile.as_deref().map(|directory| {
            while plan.state().calls == 0 && !ranks.iter().any(|rank| rank.is_finished()) {
                thread::sleep(Duration::from_millis(10));
            }
            let arguments = ["--seconds", PROFILE_SECONDS, "--out"].map(Path::new);
            let findings =
                testbed.daemon.admin("profile", arguments.into_iter().chain([directory]));
            plan.stop();
            findings
        });
        let ended = ranks.into_iter().map(|rank| rank.join());
        let outcomes = ended.map(|end| end.unwrap_or_else(|cause| panic::resume_unwind(cause)));
        (outcomes.collect::<Result<Vec<Outcome>>>(), findings)
    });

    let (outcomes, state) = (outcomes?, plan.state());
    Ok(Figures {
        calls: state.calls,
        elements,
        payload: outcomes[0].payload,
        speed: state.timings.speed(elements),
        packets_sent: outcomes.iter().map(|rank| rank.statistics.packets_sent).sum(),
        retransmissions: outcomes.iter().map(|rank| rank.statistics.retransmissions).sum(),
        findings: findings.transpose()?.unwrap_or_default(),
    })
}

impl Figures {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { calls, elements, payload, speed, packets_sent, retransmissions, .. } = self;
        writeln!(out, "calls       {calls} of {elements} elements, i32 and f32 in turn")?;
        writeln!(
            out,
            "packets     {packets_sent} of {payload} B, {retransmissions} of them resent"
        )?;
        writeln!(out, "throughput  {}", speed.throughput())?;
        writeln!(out, "latency     {}", speed.latency())?;
        writeln!(out, "verified    every sum, on every worker")?;
        if !self.findings.is_empty() {
            write!(out, "\n{}", self.findings)?;
        }
        Ok(())
    }
}

fn loss(text: &str) -> Result<f64, String> {
    let probability = text.parse().ok().filter(|loss| (0.0..=MAX_LOSS).contains(loss));
    probability
        .ok_or_else(|| format!("give a probability from 0 to {MAX_LOSS}: for 5%, write 0.05"))
}
