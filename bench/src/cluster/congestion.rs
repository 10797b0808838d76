//! Congestion control: many ranks behind one port of the switch, alone and with competition.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use swml_tests::{Daemon, Lan, Link, Netns, Station};

use super::{
    BURST_KIB, Cases, Finding, WORKER_MEGABITS,
    job::{Job, in_parallel},
};
use crate::report::Target::{AtLeast, AtMost};

const KIB: usize = 1024;

/// The ranks, the switch's port in workers' links, its queue in KiB, and a call's KiB.
const INCASTS: &[(usize, u32, u32, usize)] = &[
    (4, 1, 64, 4096),
    (4, 8, 64, 256),
    (8, 1, 128, 4096),
    (8, 8, 128, 256),
    (8, 2, 1024, 256),
    (16, 4, 256, 4096),
    (16, 2, 64, 256),
    (32, 1, 64, 256),
    (32, 8, 64, 4096),
];

struct Network {
    lan: Lan,
    _daemon: Daemon,
    /// The Mbit/s at which each rank could send, if packets had no headers.
    bottleneck: f64,
}

impl Network {
    fn new(ranks: usize, port: u32, queue_kib: u32, backend: &str) -> Self {
        let lan = Lan::new(ranks);
        let link = Link { megabits: WORKER_MEGABITS, queue_kib, burst_kib: BURST_KIB };
        (0..ranks).for_each(|rank| lan.shape(Some(rank), link));
        // A large bucket here would add to the queue that is under test.
        lan.shape(None, Link { megabits: port * WORKER_MEGABITS, queue_kib, burst_kib: 0 });
        let daemon = lan.serve(&format!("--backend {backend} --idle-sleep 0"));
        let bottleneck = f64::from(WORKER_MEGABITS) * (f64::from(port) / ranks as f64).min(1.0);
        Self { lan, _daemon: daemon, bottleneck }
    }

    fn join(&self, hosts: &[Netns], name: Option<&str>) -> Result<Job> {
        Job::join(hosts, &self.lan.controller_address().to_string(), |options| {
            (options.job, options.tofino_format) = (name.map(String::from), name.is_none());
        })
    }

    /// How many calls of `bytes` take about `seconds`.
    fn calls(&self, bytes: usize, seconds: f64) -> usize {
        (seconds * self.bottleneck / (bytes as f64 * 8e-6)).ceil() as usize
    }

    /// The bytes that all workers have given their links, whether or not those had room.
    fn sent_bytes(&self) -> Result<f64> {
        let of_host = |host: &Netns| -> Result<f64> {
            let qdiscs: serde_json::Value =
                serde_json::from_str(&host.sh("tc -s -j qdisc show dev eth0"))?;
            let count = |key: &str| qdiscs[0][key].as_f64().unwrap_or_default();
            Ok(count("bytes") + 1514.0 * count("drops"))
        };
        self.lan.workers.iter().map(of_host).sum()
    }
}

pub fn run(cases: &mut Cases<'_>) -> Result<()> {
    let seconds = if cases.is_quick { 1.5 } else { 5.0 };
    // Only the `udp` back end sends through its host's queue, and only the others get single frames.
    for backend in ["udp", "af-xdp"] {
        for &(ranks, port, queue, call) in INCASTS {
            let case =
                format!("incast_{}_{ranks}r_{port}x_{queue}k_{call}k", backend.replace('-', "_"));
            let network = || Network::new(ranks, port, queue, backend);
            cases.measure(&case, || incast(&network(), Some("incast"), call * KIB, seconds))?;
        }
    }
    cases.measure("tofino_8r_1x_128k_4096k", || {
        incast(&Network::new(8, 1, 128, "udp"), None, 4096 * KIB, seconds)
    })?;
    for queue in [64, 256] {
        cases.measure(&format!("two_jobs_{queue}k"), || two_jobs(queue, 2.0 * seconds))?;
        cases.measure(&format!("beside_tcp_{queue}k"), || beside_tcp(queue, 2.0 * seconds))?;
    }
    cases.measure("late_rank", late_rank)
}

/// A job without a name uses the Tofino's format.
fn incast(
    network: &Network,
    name: Option<&str>,
    bytes: usize,
    seconds: f64,
) -> Result<Vec<Finding>> {
    let mut job = network.join(&network.lan.workers, name)?;
    let calls = network.calls(bytes, seconds);
    let rate = job.sum(bytes, calls)?;
    let sent = network.sent_bytes()? / (bytes * calls * job.workers.len()) as f64;
    let has_targets = name.is_some();
    Ok(vec![
        (
            "rate",
            rate / network.bottleneck,
            has_targets.then_some(AtLeast(0.85)),
            "of the bottleneck",
        ),
        ("sent", sent, has_targets.then_some(AtMost(1.15)), "times the data, with all headers"),
    ])
}

/// Jobs of 4 and 8 ranks share the switch's port, and the second starts when the first has it all.
fn two_jobs(queue_kib: u32, seconds: f64) -> Result<Vec<Finding>> {
    let network = Network::new(12, 2, queue_kib, "udp");
    let (few, many) = network.lan.workers.split_at(4);
    let mut jobs = [network.join(few, Some("few"))?, network.join(many, Some("many"))?];
    jobs[0].sum(4096 * KIB, 1)?;
    let stop = AtomicBool::new(false);
    let rates = thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_secs_f64(seconds));
            stop.store(true, Relaxed);
        });
        in_parallel(&mut jobs, |_, job| job.keep_summing(&stop))
    })?;
    let ratio = (rates[0] / rates[1]).max(rates[1] / rates[0]);
    Ok(vec![(
        "ratio",
        ratio,
        Some(AtMost(2.0)),
        "the faster job's share of the link over the other's",
    )])
}

fn beside_tcp(queue_kib: u32, seconds: f64) -> Result<Vec<Finding>> {
    let network = Network::new(9, 1, queue_kib, "udp");
    let Lan { workers, switch, .. } = &network.lan;
    let mut job = network.join(&workers[..8], Some("beside"))?;
    let listener = switch.run(|| TcpListener::bind((Station::SWITCH.ip, 0)))?;
    let mut sender = workers[8].run(|| TcpStream::connect(listener.local_addr()?))?;
    let (mut receiver, stop) = (listener.accept()?.0, AtomicBool::new(false));
    let (ours, tcp) = thread::scope(|scope| {
        scope.spawn(move || while sender.write_all(&[0; 64 * KIB]).is_ok() {});
        let tcp = scope.spawn(|| {
            let (start, mut bytes) = (Instant::now(), 0);
            while start.elapsed().as_secs_f64() < seconds {
                bytes +=
                    io::copy(&mut (&mut receiver).take(64 << 10), &mut io::sink()).unwrap_or(0);
            }
            drop(receiver);
            stop.store(true, Relaxed);
            bytes as f64 * 8e-6 / start.elapsed().as_secs_f64()
        });
        (job.keep_summing(&stop), tcp.join().expect("it does not panic"))
    });
    let link = f64::from(WORKER_MEGABITS);
    Ok(vec![
        ("tcp", tcp / link, Some(AtLeast(0.25)), "of the link"),
        ("job", ours? / link, None, "of the link"),
    ])
}

fn late_rank() -> Result<Vec<Finding>> {
    const LATENESS: Duration = Duration::from_secs(2);
    let network = Network::new(2, 2, 256, "udp");
    let mut job = network.join(&network.lan.workers, Some("late"))?;
    job.sum(1024 * KIB, 1)?;
    let extra = |job: &Job| job.total(|counts| counts.queries + counts.retransmissions);
    let before = extra(&job);
    in_parallel(&mut job.workers, |rank, worker| {
        thread::sleep(LATENESS * rank as u32);
        Ok(worker.allreduce(&mut vec![0; 256 * KIB])?)
    })?;
    let rate = (extra(&job) - before) as f64 / LATENESS.as_secs_f64();
    Ok(vec![("packets", rate, Some(AtMost(20.0)), "each second, from the rank that waits")])
}
