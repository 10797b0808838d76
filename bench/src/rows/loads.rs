//! Rates and latencies of the daemon under many kinds of load.

use std::net::Ipv4Addr;

use anyhow::Result;
use swml_tests::{Loopback, has_root};
use swml_wire::{PayloadSize, Transport};

use super::{ROUTE, Testbed, echo::CONTROLLER, millis, on_cpu};
use crate::{
    load::{DataPath, Format, Generator, Job, Measurement, remote},
    report::Report,
};

/// Returns the jobs to measure. Each differs from four workers, 1024 B and no loss in one way.
fn jobs(backend: &'static str, transport: Transport) -> Vec<Job> {
    let with_workers = |workers| Job { transport, ..Job::new(backend, workers) };
    let mut jobs = Vec::from([2, 4, 8, 32, 128].map(with_workers));
    let size = PayloadSize::from_bytes(256).expect("a payload size");
    jobs.push(Job { format: Format::Tofino(size), ..with_workers(4) });
    jobs.extend([0.001, 0.01].map(|loss| Job { loss, ..with_workers(4) }));
    jobs.push(Job { slots: 1, ..with_workers(4) });
    jobs
}

/// Returns the turn with the median rate, after one that warms up.
fn measure<P: DataPath + Send>(
    testbed: &Testbed,
    generator: &mut Generator<P>,
) -> Result<Measurement> {
    let (turns, turn) = if testbed.is_quick { (1, millis(100)) } else { (5, millis(300)) };
    on_cpu(testbed.cpus[0], || {
        generator.run(millis(30))?;
        let mut turns = (0..turns).map(|_| generator.run(turn)).collect::<Result<Vec<_>>>()?;
        turns.sort_by(|a, b| a.mpps.total_cmp(&b.mpps));
        Ok(turns.swap_remove(turns.len() / 2))
    })
}

pub fn run(testbed: &Testbed, report: &mut Report) -> Result<()> {
    let loopback = Loopback::claim();
    let daemon = testbed.serve(&loopback.arguments());
    let controller = loopback.controller_address().to_string();
    for job in jobs("udp", Transport::Udp) {
        let mut generator = remote::on_sockets(&controller, Ipv4Addr::LOCALHOST, job)?;
        report.loads.push(measure(testbed, &mut generator)?);
    }
    drop(daemon);
    if !has_root() {
        eprintln!("skipped the loads on AF_XDP, which need root");
        return Ok(());
    }

    let mut port = testbed.xdp_veth("loaded", 1500)?;
    let daemon = testbed.serve_raw("--interface loaded");
    let mut lane = port.lanes.remove(0);
    for job in [jobs("af-xdp", Transport::Udp), jobs("af-xdp", Transport::Roce)].concat() {
        let mut generator = remote::on_lane(CONTROLLER, ROUTE.source_ip, lane, job)?;
        report.loads.push(measure(testbed, &mut generator)?);
        if job.workers == 8 {
            report.resident_mib = Some(daemon.resident_kib() as f64 / 1024.0);
        }
        lane = generator.path.lane;
        // Requests that were sent twice must reach this job, not the next.
        std::thread::sleep(millis(10));
    }
    Ok(())
}
