//! Feeds the profiler with a finished run: as the daemon would, or as a capture.

use std::time::Duration;

use pcap_file::{
    TsResolution,
    pcap::{PcapHeader, PcapPacket, PcapWriter},
};
use swml_profile::{
    JobInfo, Summary, capture,
    live::{self, Launch, Recording, Tick},
    summary::Load,
};
use swml_switch::observe::Observation;
use swml_wire::Transport;

use super::cluster::{Cluster, Setup};

pub fn first_tick(setup: &Setup) -> Tick {
    let info = JobInfo {
        name: "50099".into(),
        transport: if setup.is_roce { Transport::Roce } else { Transport::Udp },
        addresses: vec![String::new(); setup.hosts.len()],
        largest_payload: 1024,
    };
    Tick {
        time: 0,
        stride: setup.stride,
        observations: 0,
        missed: 0,
        jobs: vec![Launch { id: 0, since: 0, info, counts: Vec::new() }],
        ports: Vec::new(),
        cores: Vec::new(),
    }
}

pub fn observations(setup: &Setup) -> Vec<Observation> {
    Cluster::run(setup).pipeline.observer.unwrap().observations
}

pub fn add(recording: &mut Recording, tick: &Tick, observations: &[Observation]) {
    let mut encoded = Vec::new();
    observations.iter().for_each(|observation| live::encode(observation, &mut encoded));
    let time = observations.last().unwrap().time;
    recording.add(&Tick { time, observations: observations.len(), ..tick.clone() }, &encoded);
}

/// With every tick like `tick`.
pub fn record(tick: &Tick, observations: &[Observation]) -> Summary {
    let mut recording = Recording::new(tick.clone());
    observations.chunks(1000).for_each(|some| add(&mut recording, tick, some));
    recording.finish("a simulation".into()).summary
}

pub fn live(setup: &Setup) -> Summary {
    record(&first_tick(setup), &observations(setup))
}

/// The same run from the pipeline's observations, and from a capture with a snap length of 128.
pub fn live_and_captured(setup: &Setup) -> [Summary; 2] {
    let cluster = Cluster::run(setup);
    let file = tempfile::NamedTempFile::new().unwrap();
    let header = PcapHeader { ts_resolution: TsResolution::NanoSecond, ..PcapHeader::default() };
    let mut writer = PcapWriter::with_header(Vec::new(), header).unwrap();
    for (time, frame) in &cluster.capture {
        let packet =
            PcapPacket::new(Duration::from_nanos(*time), frame.len() as u32, &frame[..128]);
        writer.write_packet(&packet).unwrap();
    }
    std::fs::write(&file, writer.into_writer()).unwrap();
    let observations = cluster.pipeline.observer.unwrap().observations;
    [record(&first_tick(setup), &observations), capture::profile(file.path()).unwrap().summary]
}

pub fn load(name: &str, busy_share: f64) -> Vec<Load> {
    vec![Load { name: name.into(), busy_share }]
}
