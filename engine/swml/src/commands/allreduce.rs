//! `swml allreduce`: one rank of a job, from a shell.

use std::{
    io::{self, Write},
    net::Ipv4Addr,
    thread,
    time::Duration,
};

use anyhow::Result;
use clap::value_parser;
use serde::Serialize;
use swml_wire::Transport;
use swml_worker::Options;

use crate::workload::{ElementType, Speed, Timings, Workload};

#[derive(clap::Args)]
pub struct Args {
    /// The switch's controller; the port defaults to 50099
    #[arg(long, value_name = "HOST[:PORT]")]
    controller: String,
    /// This worker's number, from 0
    #[arg(long, value_name = "R")]
    rank: usize,
    /// The number of ranks in the job
    #[arg(long, value_name = "N")]
    workers: usize,
    /// The types to sum, separated by commas
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',', default_value = "i32")]
    types: Vec<ElementType>,
    /// The lengths to sum, separated by commas
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1048576")]
    elements: Vec<usize>,
    /// Calls for each type and length
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u64).range(1..))]
    iterations: u64,
    /// Bytes of values in a packet, a power of two from 128 to 4096 [default: the most that fits]
    #[arg(long, value_name = "BYTES")]
    payload: Option<usize>,
    /// Packets in flight [default: what the switch's ring and the socket buffers hold]
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// UDP ports to send from [default: one for each of the switch's cores]
    #[arg(long, value_name = "N")]
    ports: Option<usize>,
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
    #[arg(long, value_name = "A")]
    ip: Option<Ipv4Addr>,
    /// Seconds to wait for the other ranks, and for any progress in a call
    #[arg(long, value_name = "S", default_value = "30", value_parser = seconds)]
    timeout: Duration,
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
    packets_sent: u64,
    retransmissions: u64,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    r#type: ElementType,
    elements: usize,
    iterations: u64,
    #[serde(flatten)]
    speed: Speed,
}

pub fn run(args: Args) -> Result<()> {
    let Args { rank, workers, transport, iterations, .. } = args;
    let mut workload = Workload::join(&args.options())?;
    let (payload, window) = (workload.worker.payload(), workload.worker.window());
    let mut text: Box<dyn Write> =
        if args.json { Box::new(io::sink()) } else { Box::new(io::stdout()) };
    writeln!(text, "rank {rank} of {workers}: {payload} B payloads, {window} in flight")?;

    let mut results = Vec::new();
    for &r#type in &args.types {
        for &elements in &args.elements {
            let mut timings = Timings::new();
            for _ in 0..iterations {
                thread::sleep(Duration::from_millis(args.delay));
                timings.record(workload.call(r#type, elements)?);
            }
            let speed = timings.speed(elements);
            let name = format!("{type:?}").to_lowercase();
            let (throughput, latency) = (speed.throughput(), speed.latency());
            writeln!(text, "{elements:>10} {name} {throughput:>20}   {latency}")?;
            results.push(Row { r#type, elements, iterations, speed });
        }
    }

    let swml_worker::Statistics { packets_sent, retransmissions, .. } =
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
            packets_sent,
            retransmissions,
            results,
        };
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
    }
    Ok(())
}

impl Args {
    fn options(&self) -> Options {
        let mut options = Options::new(&self.controller, self.rank, self.workers);
        options.transport = self.transport;
        options.interface = self.interface.clone();
        options.ip = self.ip;
        options.payload = self.payload;
        options.window = self.window;
        options.ports = self.ports;
        options.packets_per_message = self.packets_per_message;
        options.timeout = self.timeout;
        options
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
    duration.ok_or("write a number of seconds, such as 30 or 0.5")
}
