//! What is measured against what, and the targets.

mod backends;
mod echo;
mod gloo;
mod hosts;
mod loads;
mod memory;
pub mod mpi;
mod mxfp8;
mod native;
mod threads;
mod traffic;
mod unsteered;
mod visits;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use core_affinity::CoreId;
use swml_tests::{Netns, has_program, has_root};
use swml_wire::{
    Transport::{Roce, Udp},
    native::ValueType,
};

use crate::{
    load::ROUTE,
    pytorch,
    report::{Report, Row},
    turns::Comparison,
};

#[derive(Clone, Copy)]
enum Needs {
    Nothing,
    Root,
    Dpdk,
    Mpi,
    PyTorch,
}

type Measure = fn(&Testbed) -> Result<Comparison>;

/// Each row's name, target ratio, unit, needs and measurement.
#[rustfmt::skip]
const ROWS: &[(&str, f64, &str, Needs, Measure)] = &[
    ("pipeline_udp_1024",  0.9,  "packets",  Needs::Nothing, |testbed| memory::pipeline(testbed, Udp, 1024)),
    ("pipeline_udp_256",   0.5,  "packets",  Needs::Nothing, |testbed| memory::pipeline(testbed, Udp, 256)),
    ("pipeline_roce_1024", 0.75, "packets",  Needs::Nothing, |testbed| memory::pipeline(testbed, Roce, 1024)),
    ("pipeline_f32",       1.0,  "packets",  Needs::Nothing, |testbed| native::pipeline(testbed, ValueType::F32, 1500)),
    ("pipeline_f32_jumbo", 1.8,  "packets",  Needs::Nothing, |testbed| native::pipeline(testbed, ValueType::F32, 9000)),
    ("pipeline_bf16",      0.9,  "packets",  Needs::Nothing, |testbed| native::pipeline(testbed, ValueType::Bf16, 1500)),
    ("pipeline_mxfp8",     1.0,  "values",   Needs::Nothing, native::mxfp8_versus_bf16),
    ("cores_2",            1.8,  "packets",  Needs::Nothing, memory::two_cores),
    ("cores_2_unsteered",  1.3,  "packets",  Needs::Nothing, unsteered::two_cores),
    ("workers_128",        0.9,  "packets",  Needs::Nothing, memory::many_workers),
    ("profiler_off",       0.99, "packets",  Needs::Nothing, |testbed| memory::profiler(testbed, None)),
    ("profiler_on",        0.9,  "packets",  Needs::Nothing, memory::profiler_on),
    ("af_xdp_1024",        0.9,  "packets",  Needs::Root,    echo::af_xdp),
    ("udp_1024",           0.85, "packets",  Needs::Nothing, echo::udp),
    ("versus_mpi_tcp",     1.0,  "elements", Needs::Mpi,     mpi::untuned),
    ("versus_mpi_tuned",   1.1,  "elements", Needs::Mpi,     mpi::tuned),
    ("versus_gloo",        1.8,  "elements", Needs::PyTorch, gloo::compare),
    ("threads_2",          1.6,  "elements", Needs::Root,    threads::two),
    ("dpdk_memif_1024",    0.8,  "packets",  Needs::Dpdk,    echo::memif),
];

impl Needs {
    fn lacking(self) -> Option<&'static str> {
        match self {
            Self::Root | Self::Dpdk | Self::PyTorch if !has_root() => Some("root"),
            Self::Dpdk if !cfg!(feature = "dpdk") => Some("libdpdk-dev"),
            Self::Mpi if !has_program("mpirun") || !has_program("mpicc") => Some("libopenmpi-dev"),
            Self::PyTorch if !pytorch::is_installed() => Some(pytorch::NEEDS),
            _ => None,
        }
    }
}

/// Where and how long things run.
pub struct Testbed {
    is_quick: bool,
    /// The generator runs on the first CPU, and what is measured on the second.
    cpus: [usize; 2],
    /// Root gets a private namespace. Other users stay in the machine's, and use only its loopback.
    netns: Netns,
}

impl Testbed {
    pub fn new(is_quick: bool) -> Result<Self> {
        let cpus = core_affinity::get_core_ids().unwrap_or_default();
        let &[first, second] = cpus.last_chunk().context("the benchmark needs two CPUs")?;
        let netns = if has_root() { Netns::private() } else { Netns::machine() };
        netns.enter();
        Ok(Self { is_quick, cpus: [first.id, second.id], netns })
    }

    /// Returns the number of turns: `quick` with `--quick`, and otherwise five times as many.
    fn turns(&self, quick: usize) -> usize {
        if self.is_quick { quick } else { 5 * quick }
    }
}

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Runs `work` on a new thread that is pinned to `cpu`.
fn on_cpu<T: Send>(cpu: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let pinned = scope.spawn(|| {
            ensure!(core_affinity::set_for_current(CoreId { id: cpu }), "cannot pin to CPU {cpu}");
            work()
        });
        pinned.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

pub fn run(testbed: &Testbed, is_wanted: impl Fn(&str) -> bool, report: &mut Report) -> Result<()> {
    for &(name, target, unit, needs, measure) in ROWS.iter().filter(|row| is_wanted(row.0)) {
        if let Some(lacking) = needs.lacking() {
            report.skip(name, lacking);
            continue;
        }
        eprintln!("measuring {name}");
        let comparison = measure(testbed).with_context(|| format!("{name} failed"))?;
        report.add(Row { name, target, unit, comparison });
    }
    backends::run(testbed, &is_wanted, report)?;
    if is_wanted("status_visit") {
        eprintln!("measuring status_visit");
        report.visits = visits::run(testbed)?;
    }
    if is_wanted("mxfp8_codec") {
        eprintln!("measuring mxfp8_codec");
        report.codec = mxfp8::run(testbed)?;
    }
    if is_wanted("loads") {
        eprintln!("measuring loads");
        loads::run(testbed, report)?;
    }
    Ok(())
}
