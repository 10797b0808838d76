//! `bench/run load`: the generator on a host of its own.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use swml_io::{Backend, Filter, PortOptions};
use swml_wire::{MAX_SLOTS, PayloadSize, Route, Transport, switchml};

use super::{Format, Frames, Framing, Generator, Job, Measurement, ROUTE, Sockets};

#[derive(clap::Args)]
pub struct Args {
    /// The switch's controller. Its job is replaced
    #[arg(long, value_name = "HOST:PORT")]
    controller: String,
    /// The address to send from: this host's for the udp back end, otherwise an unused one
    #[arg(long)]
    ip: Ipv4Addr,
    /// The port that leads to the switch, for a raw back end
    #[arg(long)]
    interface: Option<String>,
    /// The generator's own back end
    #[arg(long, default_value = "af-xdp", value_parser = ["af-xdp", "af-packet", "dpdk", "udp"])]
    backend: String,
    /// Arguments for DPDK
    #[arg(long, allow_hyphen_values = true, default_value = "")]
    eal: String,
    #[arg(long, value_enum, default_value = "udp")]
    transport: Transport,
    /// Bytes of values in a packet
    #[arg(long, default_value_t = 1024)]
    payload: usize,
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..=128))]
    workers: u8,
    /// Packets in flight for each worker
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=MAX_SLOTS as i64))]
    window: Option<u16>,
    /// The share of requests, and of replies, to lose
    #[arg(long, default_value_t = 0.0)]
    loss: f64,
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
}

pub fn run(args: &Args) -> Result<Measurement> {
    let backend: Backend = args.backend.parse().map_err(anyhow::Error::msg)?;
    ensure!((0.0..1.0).contains(&args.loss), "--loss is a share: give at least 0 and less than 1");
    let size = PayloadSize::from_bytes(args.payload)
        .context("give --payload a power of two from 128 to 4096")?;
    let Args { transport, loss, workers, .. } = *args;
    let mut job =
        Job { transport, format: Format::Tofino(size), loss, ..Job::new(backend.name(), workers) };
    job.slots = args.window.unwrap_or(job.slots);
    let duration = Duration::from_secs(args.seconds);

    if backend == Backend::Udp {
        ensure!(transport == Transport::Udp, "RoCE needs a raw back end: give another --backend");
        return on_sockets(&args.controller, args.ip, job)?.run(duration);
    }
    let mut port = swml_io::open(&PortOptions {
        backend,
        interface: args.interface.clone().context("a raw back end needs --interface")?,
        filter: Filter::OwnAddress { ip: args.ip, mac: ROUTE.source_mac },
        cores: vec![0],
        ring_size: (usize::from(job.slots) * usize::from(job.workers)).clamp(4096, 1 << 18),
        eal_args: args.eal.split_whitespace().map(Into::into).collect(),
    })?;
    ensure!(
        size.bytes() + swml_wire::roce::OVERHEAD <= port.info.mtu,
        "the MTU of {} is too small for {size}",
        port.info.name
    );
    on_lane(&args.controller, args.ip, port.lanes.remove(0), job)?.run(duration)
}

/// Registers `job` and readies a generator for it.
pub fn on_sockets(controller: &str, ip: Ipv4Addr, mut job: Job) -> Result<Generator<Sockets>> {
    let mut sockets = Sockets::bind(ip, &job)?;
    let (_, switch, streams) = job.register(controller, ip, &sockets.ports()?)?;
    sockets.format = job.format;
    sockets.connect(SocketAddrV4::new(switch, *switchml::PORTS.start()))?;
    Ok(Generator { _streams: streams, ..Generator::new(sockets, job) })
}

/// Registers `job` and readies a generator for it.
pub fn on_lane(
    controller: &str,
    ip: Ipv4Addr,
    mut lane: swml_io::Lane,
    mut job: Job,
) -> Result<Generator<Frames>> {
    let (destination_mac, destination_ip, streams) =
        job.register(controller, ip, &Framing::ports(job.workers))?;
    // Replies to an earlier job could pass for this one's.
    while lane.receiver.receive(usize::MAX, &mut |_| {}) > 0 {}
    let route = Route { destination_mac, source_ip: ip, destination_ip, ..ROUTE };
    Ok(Generator { _streams: streams, ..Generator::new(Frames::new(lane, &route, &job), job) })
}
