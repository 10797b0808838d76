//! How long reading a job's status keeps a poll core from its rings.

use std::{mem, time::Duration};

use anyhow::{Result, ensure};
use swml_cores::{CorePlan, Dataplane};
use swml_switch::{JobSpec, Layout, MemberSpec, Pipeline, Settings};
use swml_wire::{
    HeaderTemplate, MAX_SLOTS, MAX_WORKERS, PayloadSize, Route, Transport, UdpPorts, native,
    switchml,
};

use super::{ROUTE, Testbed, memory::Direct, on_cpu, traffic::Shape};
use crate::report::{Figure, Target};

const TARGET_US: f64 = 20.0;
const WORKERS: u8 = MAX_WORKERS as u8;
const SHAPE: Shape = Shape { transport: Transport::Udp, size: PayloadSize::MIN, workers: WORKERS };
const KEY: u64 = 1 << 32;

/// Measures the largest job in each format. Every slot of the UDP ones waits for all ranks but one.
pub fn run(testbed: &Testbed) -> Result<Vec<Figure>> {
    let (tofino, members) = SHAPE.job();
    let header = |slot| switchml::Header { slot, ..Default::default() }.to_bytes();
    let tofino_data = |slot| [&header(slot)[..], &[0; PayloadSize::MIN.bytes()]].concat();
    let layout = Layout { payload: native::MIN_PAYLOAD, slots: MAX_SLOTS };
    let native_data = |slot| native::Header { key: KEY, slot, ..Default::default() }.wrap(&[]);
    let read_slots = |dataplane: &Dataplane, spec: &JobSpec| {
        let waiting = dataplane.read_job(0, spec, None).unfinished_sets;
        ensure!(waiting == MAX_SLOTS, "only {waiting} slots wait");
        Ok(())
    };
    let roce = JobSpec::roce(1, PayloadSize::MIN, 1, MAX_SLOTS, false);
    let connected = MemberSpec { queue_pairs: vec![None; MAX_SLOTS], ..members[0].clone() };

    let native = JobSpec::native(WORKERS, KEY, layout);
    let jobs = [
        ("tofino", tofino, &tofino_data as &dyn Fn(u16) -> Vec<u8>),
        ("native", native, &native_data),
    ];
    let mut figures = Vec::new();
    for (format, spec, data) in jobs {
        let mut pipeline = Pipeline::with_job(settings(), &spec, &members)?;
        send_to_every_slot(&mut pipeline, &members[0], data);
        figures.push(longest_visit(testbed, format, pipeline, |it| read_slots(it, &spec))?);
    }
    let pipeline = Pipeline::with_job(settings(), &roce, &[connected])?;
    figures.push(longest_visit(testbed, "queue_pairs", pipeline, |dataplane| {
        dataplane.read_queue_pairs(0, 0, MAX_SLOTS);
        Ok(())
    })?);
    Ok(figures)
}

fn settings() -> Settings {
    Settings::new(ROUTE.destination_mac, ROUTE.destination_ip)
}

fn send_to_every_slot(pipeline: &mut Pipeline, from: &MemberSpec, data: &dyn Fn(u16) -> Vec<u8>) {
    let std::net::IpAddr::V4(source_ip) = from.ip else { unreachable!("members have IPv4") };
    let template = HeaderTemplate::new(&Route { source_ip, ..ROUTE }, Transport::Udp);
    let ports = UdpPorts { source: 4000, destination: *switchml::PORTS.start() };
    let mut sink = SHAPE.sink(Default::default());
    for slot in 0..MAX_SLOTS as u16 {
        pipeline.process(0, &template.wrap(ports, &data(slot)), &mut Direct::<false>(&mut sink));
    }
}

/// Gives a core `pipeline`, and returns the median over many readings of each one's longest visit.
fn longest_visit(
    testbed: &Testbed,
    name: &str,
    pipeline: Pipeline,
    read: impl Fn(&Dataplane) -> Result<()> + Sync,
) -> Result<Figure> {
    let plan = CorePlan { cpu: Some(testbed.cpus[1]), settings: settings(), ports: Vec::new() };
    let dataplane = Dataplane::start(vec![plan], Duration::MAX)?;
    dataplane.run_on(0, pipeline, |pipeline, core| mem::swap(pipeline, &mut core.pipeline));
    let take_longest =
        || dataplane.run_on(0, 0, |ns, core| *ns = mem::take(&mut core.longest_task));
    let mut longest: Vec<_> = on_cpu(testbed.cpus[0], || {
        (0..testbed.turns(21)).map(|_| read(&dataplane).map(|()| take_longest())).collect()
    })?;
    longest.sort_unstable();
    Ok(Figure {
        name: format!("status_visit_{name}"),
        value: longest[longest.len() / 2] as f64 / 1e3,
        target: Some(Target::AtMost(TARGET_US)),
        unit: "µs",
    })
}
