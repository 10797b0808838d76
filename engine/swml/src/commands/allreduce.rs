//! `swml allreduce`: one rank of a job, from a shell.

use std::{
    io::{self, Write},
    net::{IpAddr, SocketAddr},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::{ValueEnum, value_parser};
use serde::Serialize;
use swml_wire::Transport;
use swml_worker::{Op, Options};

use crate::{
    timings::{Speed, Timings},
    workload::{Collective, ElementType, Task, Workload},
};

#[derive(clap::Args)]
pub struct Args {
    /// The daemons, separated by commas; the port defaults to 50099 [default: SWML_CONTROLLER]
    #[arg(long, value_name = "HOST[:PORT]")]
    controller: Option<String>,
    /// Have each host serve a share, after its ranks have reduced among themselves
    #[arg(long)]
    embed: bool,
    /// Rank 0's address, for --embed without a daemon [default: SWML_RENDEZVOUS, or the launcher's]
    #[arg(long, value_name = "HOST[:PORT]", requires = "embed")]
    rendezvous: Option<String>,
    /// This worker's number, from 0 [default: from torchrun, Slurm or the MPI launcher]
    #[arg(long, value_name = "R")]
    rank: Option<usize>,
    /// The number of ranks in the job [default: from the launcher]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// The name under which the ranks meet [default: SWML_JOB, or from the launcher, or "default"]
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// The collectives, separated by commas
    #[arg(long = "call", value_name = "CALL", value_delimiter = ',', default_value = "allreduce")]
    calls: Vec<Collective>,
    /// The operators, separated by commas
    #[arg(long = "op", value_name = "OP", value_delimiter = ',', default_value = "sum")]
    ops: Vec<Op>,
    /// The types, separated by commas
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',', default_value = "i32")]
    types: Vec<ElementType>,
    /// The lengths, separated by commas; they count all ranks' segments
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1048576")]
    elements: Vec<usize>,
    /// Calls for each collective, type, operator and length
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u64).range(1..))]
    iterations: u64,
    /// Bytes of values in a packet, a power of two from 128 to 4096 [default: the most that fits]
    #[arg(long, value_name = "BYTES")]
    payload: Option<usize>,
    /// The most packets in flight [default: what the daemon's ring and the socket buffers hold]
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// UDP ports that a thread sends from [default: one for each of the daemon's cores]
    #[arg(long, value_name = "N")]
    ports: Option<usize>,
    /// The threads that send a long call [default: SWML_THREADS, or as many as help]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// RoCE uses a packet socket, and needs CAP_NET_RAW but no RDMA device
    #[arg(long, default_value = "udp")]
    transport: Transport,
    /// Packets in a RoCE message, a power of two
    #[arg(long, value_name = "N", default_value_t = 1)]
    packets_per_message: usize,
    /// The interface that leads to the switch [default: by the routing table]
    #[arg(long, value_name = "IF")]
    interface: Option<String>,
    /// The address to send from [default: the interface's]
    #[arg(long, value_name = "A", value_parser = swml_config::parse_ip)]
    ip: Option<IpAddr>,
    /// Seconds to wait for the daemon, and for the other ranks to join [default: SWML_TIMEOUT, or 30]
    #[arg(long, value_name = "S", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Seconds that a call waits for any progress [default: as --timeout]
    #[arg(long, value_name = "S", value_parser = seconds)]
    call_timeout: Option<Duration>,
    /// Use the Tofino's set-up and format, even with a daemon that has better
    #[arg(long)]
    tofino_format: bool,
    /// Milliseconds to sleep before each call, as a slow rank would compute
    #[arg(long, value_name = "MS", default_value_t = 0)]
    delay: u64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    verified: bool,
    rank: usize,
    workers: usize,
    transport: Transport,
    payload: usize,
    window: usize,
    threads: usize,
    packets_sent: u64,
    retransmissions: u64,
    queries: u64,
    shares: Vec<Share>,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Share {
    address: SocketAddr,
    embedded: bool,
    fraction: f32,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    task: Task,
    iterations: u64,
    #[serde(flatten)]
    speed: Speed,
}

pub fn run(args: Args) -> Result<()> {
    crate::logging::start_for_worker();
    let (options, iterations) = (args.options()?, args.iterations);
    let Options { rank, workers, transport, .. } = options;
    let mut workload = Workload::join(&options)?;
    let (payload, window) = (workload.worker.payload(), workload.worker.window());
    let mut text: Box<dyn Write> =
        if args.json { Box::new(io::sink()) } else { Box::new(io::stdout()) };
    let from = match (workload.worker.threads(), workload.worker.most_threads()) {
        (_, 1) => String::new(),
        (threads, most) if threads == most => format!(" from {threads} threads"),
        (_, most) => format!(" from up to {most} threads"),
    };
    writeln!(text, "rank {rank} of {workers}: {payload} B payloads, {window} in flight{from}")?;

    let mut results = Vec::new();
    for task in args.tasks(workers) {
        let mut timings = Timings::new();
        for _ in 0..iterations {
            thread::sleep(Duration::from_millis(args.delay));
            timings.record(workload.call(task)?);
        }
        let speed = timings.speed(task.elements);
        let (name, throughput, latency) = (args.name(task), speed.throughput(), speed.latency());
        writeln!(text, "{:>10} {name} {throughput:>20}   {latency}", task.elements)?;
        results.push(Row { task, iterations, speed });
    }

    let share = |it: swml_worker::Share| Share {
        address: it.address,
        embedded: it.is_embedded,
        fraction: it.fraction,
    };
    let shares: Vec<_> = workload.worker.shares().into_iter().map(share).collect();
    for Share { address, embedded, fraction } in shares.iter().filter(|_| shares.len() > 1) {
        let kind = if *embedded { "embedded share" } else { "daemon" };
        writeln!(
            text,
            "{:>9.1}% of a large call goes to the {kind} at {address}",
            fraction * 100.0
        )?;
    }
    let swml_worker::Statistics { packets_sent, retransmissions, queries, .. } =
        workload.worker.statistics();
    writeln!(text, "every sum verified; {retransmissions} of {packets_sent} packets were resent")?;
    if args.json {
        let report = Report {
            verified: true,
            rank,
            workers,
            transport,
            payload,
            window,
            threads: workload.worker.threads(),
            packets_sent,
            retransmissions,
            queries,
            shares,
            results,
        };
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    }
    Ok(())
}

impl Args {
    fn tasks(&self, workers: usize) -> Vec<Task> {
        let mut tasks = Vec::new();
        for (&call, &r#type) in pairs(&self.calls, &self.types) {
            for (&op, &elements) in pairs(&self.ops, &self.elements) {
                let task = Task::allreduce(r#type, op, elements).into_call(call, workers);
                // Several operators, or several formats on the wire, come to the same all-gather.
                if call != Collective::AllGather || !tasks.contains(&task) {
                    tasks.push(task);
                }
            }
        }
        tasks
    }

    /// It leaves the collective and the operator out if only the default was asked for.
    fn name(&self, task: Task) -> String {
        let call = (self.calls != [Collective::Allreduce]).then(|| task.call.to_possible_value());
        let op = task.op.filter(|_| self.ops != [Op::Sum]).and_then(|op| op.to_possible_value());
        let words = [call.flatten(), task.r#type.to_possible_value(), op];
        words.iter().flatten().map(|word| word.get_name()).collect::<Vec<_>>().join(" ")
    }

    fn options(&self) -> Result<Options> {
        let controller = self.controller.clone().unwrap_or_default();
        let mut options = Options::or_from_launcher(controller, self.rank, self.workers)
            .context("--rank or --workers is missing")?;
        options.choose_embed(self.embed.then_some(true), false);
        options.rendezvous = self.rendezvous.clone();
        options.job = self.job.clone();
        // Every sum is checked, so ranks of two launches that meet do no harm.
        options.fallback_job = Some("default".into());
        options.call_timeout = self.call_timeout;
        options.tofino_format = self.tofino_format;
        options.transport = self.transport;
        options.interface = self.interface.clone();
        options.ip = self.ip;
        options.payload = self.payload;
        options.window = self.window;
        options.ports = self.ports;
        options.threads = self.threads;
        options.packets_per_message = self.packets_per_message;
        options.choose_timeout(self.timeout, Duration::from_secs(30));
        Ok(options)
    }
}

fn pairs<'a, A, B>(outer: &'a [A], inner: &'a [B]) -> impl Iterator<Item = (&'a A, &'a B)> {
    outer.iter().flat_map(move |first| inner.iter().map(move |second| (first, second)))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
    duration.ok_or("write a number of seconds, such as 30 or 0.5")
}
