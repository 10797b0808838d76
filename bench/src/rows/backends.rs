//! The daemon sums native `f32` from four ranks, on each real back end.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use swml_io::Backend;
use swml_tests::{Daemon, Loopback};
use swml_wire::native::payload_within;

use super::{
    Needs, ROUTE, Testbed,
    echo::{CONTROLLER, daemon_turn},
    on_cpu,
};
use crate::{
    load::{DataPath, Format, Generator, Job, remote},
    report::{Figure, Report},
    turns::Spread,
};

const TURNS: usize = 7;
/// A worker has no more than this in flight on a short path.
const WINDOW_BYTES: usize = 512 << 10;

/// Each figure's name, needs, back end and MTU. memif has no jumbo frames.
const FIGURES: &[(&str, Needs, Backend, usize)] = &[
    ("native_udp_1500", Needs::Nothing, Backend::Udp, 1500),
    ("native_udp_9000", Needs::Nothing, Backend::Udp, 9000),
    ("native_af_xdp_1500", Needs::Root, Backend::AfXdp, 1500),
    ("native_af_xdp_9000", Needs::Root, Backend::AfXdp, 9000),
    ("native_af_packet_1500", Needs::Root, Backend::AfPacket, 1500),
    ("native_af_packet_9000", Needs::Root, Backend::AfPacket, 9000),
    ("native_dpdk_memif_1500", Needs::Dpdk, Backend::Dpdk, 1500),
];

pub fn run(testbed: &Testbed, is_wanted: impl Fn(&str) -> bool, report: &mut Report) -> Result<()> {
    for &(name, needs, backend, mtu) in FIGURES.iter().filter(|figure| is_wanted(figure.0)) {
        if let Some(lacking) = needs.lacking() {
            report.skipped.insert(name, lacking);
            continue;
        }
        eprintln!("measuring {name}");
        let packets = measure(testbed, backend, mtu).with_context(|| format!("{name} failed"))?;
        let value = packets * payload_within(mtu) as f64 * 8.0 / 1e9;
        let unit = "Gbit/s for a core";
        report.native.push(Figure { name: name.into(), value, target: None, unit });
    }
    Ok(())
}

/// Returns the packets for each second that the daemon's core was busy.
fn measure(testbed: &Testbed, backend: Backend, mtu: usize) -> Result<f64> {
    let payload = payload_within(mtu);
    let mut job = Job { format: Format::Native { payload, key: 0 }, ..Job::new(backend.name(), 4) };
    job.slots = job.slots.min((WINDOW_BYTES / payload) as u16);
    if backend == Backend::Udp {
        let loopback = Loopback::claim();
        let daemon = testbed.serve(&loopback.arguments());
        let controller = loopback.controller_address().to_string();
        let generator = remote::on_sockets(&controller, Ipv4Addr::LOCALHOST, job)?;
        return median(testbed, &daemon, generator);
    }
    let (daemon, mut port);
    if backend == Backend::Dpdk {
        daemon = testbed.serve_memif("native");
        port = testbed.memif_client("net_memif3")?;
    } else {
        let veth = format!("{}{mtu}", backend.name().trim_start_matches("af-"));
        port = testbed.xdp_veth(&veth, mtu)?;
        daemon = testbed.serve_raw(&format!("--backend {} --interface {veth}", backend.name()));
    }
    let generator = remote::on_lane(CONTROLLER, ROUTE.source_ip, port.lanes.remove(0), job)?;
    median(testbed, &daemon, generator)
}

fn median<P: DataPath + Send>(
    testbed: &Testbed,
    daemon: &Daemon,
    mut generator: Generator<P>,
) -> Result<f64> {
    on_cpu(testbed.cpus[0], || {
        let turns = (0..=testbed.turns(TURNS)).map(|_| daemon_turn(daemon, &mut generator));
        // The first turn warms up.
        Ok(Spread::of(turns.collect::<Result<Vec<_>>>()?.split_off(1)).median)
    })
}
