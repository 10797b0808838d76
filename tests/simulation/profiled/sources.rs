//! Feeds the profiler with a scenario that has been played: as the daemon would, or as a capture.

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

use crate::{scenario::Scenario, world::World};

pub fn first_tick(scenario: &Scenario) -> Tick {
    let info = JobInfo {
        name: "50099".into(),
        transport: if scenario.is_roce { Transport::Roce } else { Transport::Udp },
        addresses: vec![String::new(); scenario.hosts.len()],
        largest_payload: 1024,
        ..JobInfo::default()
    };
    Tick {
        time: 0,
        stride: scenario.stride.unwrap(),
        observations: 0,
        missed: 0,
        jobs: vec![Launch { id: 0, since: 0, info, counts: Vec::new(), spread: None }],
        ports: Vec::new(),
        cores: Vec::new(),
    }
}

pub fn observations(scenario: &Scenario) -> Vec<Observation> {
    World::play(scenario).into_observations()
}

pub fn add(recording: &mut Recording, tick: &Tick, observations: &[Observation]) {
    let mut encoded = Vec::new();
    observations.iter().for_each(|observation| live::encode(observation, &mut encoded));
    let time = observations.last().unwrap().time;
    recording.add(&Tick { time, observations: observations.len(), ..tick.clone() }, &encoded);
}

/// Profiles `observations` as a live recording in which every tick is like `tick`.
pub fn record(tick: &Tick, observations: &[Observation]) -> Summary {
    let mut recording = Recording::new(tick.clone());
    observations.chunks(1000).for_each(|some| add(&mut recording, tick, some));
    recording.finish("a simulation".into()).summary
}

pub fn live(scenario: &Scenario) -> Summary {
    record(&first_tick(scenario), &observations(scenario))
}

/// The same launch, profiled from the pipeline's observations, and from a capture with a snap length of 128.
pub fn live_and_captured(scenario: &Scenario) -> [Summary; 2] {
    let switch = World::play(scenario);
    let file = tempfile::NamedTempFile::new().unwrap();
    let header = PcapHeader { ts_resolution: TsResolution::NanoSecond, ..PcapHeader::default() };
    let mut writer = PcapWriter::with_header(Vec::new(), header).unwrap();
    for (time, frame) in &switch.capture {
        let packet =
            PcapPacket::new(Duration::from_nanos(*time), frame.len() as u32, &frame[..128]);
        writer.write_packet(&packet).unwrap();
    }
    std::fs::write(&file, writer.into_writer()).unwrap();
    let observations = switch.into_observations();
    [record(&first_tick(scenario), &observations), capture::profile(file.path()).unwrap().summary]
}

pub fn load(name: &str, busy_share: f64) -> Vec<Load> {
    vec![Load { name: name.into(), busy_share }]
}
