//! Profiles a running switch.
//!
//! The daemon sends a [`Tick`] many times a second, each followed by the packets that its cores
//! observed in that interval. A [`Recording`] sorts those by time, and feeds them to the analysis.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use swml_switch::observe::{Observation, What};
use swml_switch::{JobId, Verdict};
use swml_wire::Transport;

use crate::Profile;
use crate::analysis::{Analysis, Distribution, SwitchLoad};
use crate::sample::{Counts, JobInfo, Nanos, Sample};
pub use crate::spread::Spread;
use crate::summary::Load;

/// The state of the switch at the end of a short interval, whose observations go with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tick {
    /// The end of the interval, on the clock of the observations.
    pub time: Nanos,
    /// One slot in this many was observed.
    pub stride: u16,
    /// How many observations follow this tick.
    pub observations: usize,
    /// Observations that came after those, and found no room.
    pub missed: u64,
    pub jobs: Vec<Launch>,
    /// The load over the interval. A port of unknown speed is left out.
    pub ports: Vec<Load>,
    pub cores: Vec<Load>,
}

/// A named job, or one without a name from one registration of its rank 0 to the next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub id: JobId,
    /// When the launch began, which tells it from the job's other launches.
    pub since: Nanos,
    pub info: JobInfo,
    /// What each rank has sent since the launch began.
    pub counts: Vec<Counts>,
    /// This is set if the job also has shares elsewhere.
    pub spread: Option<Spread>,
}

/// The length of an observation on the admin socket. There are too many of them for JSON.
pub const OBSERVATION_LEN: usize = 26;

pub fn encode(observation: &Observation, out: &mut Vec<u8>) {
    let Observation { time, index, call, slot, bytes, job, rank, set, .. } = *observation;
    let flags = set
        | u8::from(observation.is_first) << 1
        | u8::from(observation.is_last) << 2
        | observation.lead_bits << 4;
    out.extend_from_slice(&time.to_le_bytes());
    out.extend_from_slice(&index.to_le_bytes());
    out.extend_from_slice([call, slot, bytes, job].map(u16::to_le_bytes).as_flattened());
    out.extend_from_slice(&[rank, flags, observation.verdict as u8]);
    out.extend_from_slice(&observation.what.0);
}

/// Returns `None` if the observation's verdict is unknown.
fn decode(encoded: &[u8; OBSERVATION_LEN]) -> Option<Observation> {
    let [rest @ .., rank, flags, verdict, w0, w1, w2] = *encoded;
    let [time @ .., i0, i1, i2, i3, c0, c1, s0, s1, b0, b1, j0, j1] = rest;
    Some(Observation {
        time: u64::from_le_bytes(time),
        index: u32::from_le_bytes([i0, i1, i2, i3]),
        call: u16::from_le_bytes([c0, c1]),
        slot: u16::from_le_bytes([s0, s1]),
        bytes: u16::from_le_bytes([b0, b1]),
        job: JobId::from_le_bytes([j0, j1]),
        rank,
        set: flags & 1,
        lead_bits: flags >> 4,
        what: What([w0, w1, w2]),
        is_first: flags & 2 != 0,
        is_last: flags & 4 != 0,
        verdict: *Verdict::ALL.get(usize::from(verdict))?,
    })
}

/// Turns ticks into a profile.
#[derive(Debug)]
pub struct Recording {
    analysis: Analysis,
    first: Tick,
    now: Nanos,
    /// The latest launch of each job, and the one before, which a tick may still have packets of.
    launches: BTreeMap<JobId, [Option<Launch>; 2]>,
    ports: Loads,
    cores: Loads,
}

impl Recording {
    /// `first` is the state of the switch when observing began.
    pub fn new(first: Tick) -> Self {
        let (ports, cores) = Default::default();
        let (analysis, now, launches) = (Analysis::default(), first.time, BTreeMap::new());
        let mut recording = Self { analysis, first: first.clone(), now, launches, ports, cores };
        recording.add(&first, &[]);
        recording
    }

    /// `encoded` holds the observations of one core after the other.
    pub fn add(&mut self, tick: &Tick, encoded: &[u8]) {
        let mut observations: Vec<_> = encoded.as_chunks().0.iter().filter_map(decode).collect();
        self.now = tick.time;
        tick.jobs.iter().for_each(|launch| self.remember(launch));
        observations.sort_by_key(|observation| observation.time);

        let before = self.analysis.analysed();
        for observation in &observations {
            let mut launches = self.launches.get(&observation.job).into_iter().flatten().flatten();
            if let Some(launch) = launches.find(|launch| launch.since <= observation.time)
                && let Some(sample) = sample(observation, &launch.info, self.first.time)
            {
                // Only a job that sends takes a place, since hundreds of others may be idle.
                let id = launch_id(launch.id, launch.since);
                self.analysis.add_job(id, &launch.info);
                self.analysis.add(id, sample, tick.stride.into());
            }
        }
        tick.jobs.iter().for_each(|launch| self.update(launch));
        if self.analysis.analysed() > before {
            self.ports.add(&tick.ports);
            self.cores.add(&tick.cores);
        }
        if tick.missed > 0 {
            self.analysis.miss(tick.missed);
        }
    }

    fn remember(&mut self, launch: &Launch) {
        let [latest, earlier] = self.launches.entry(launch.id).or_default();
        if let Some(replaced) = latest.replace(launch.clone()).filter(|it| it.since != launch.since)
        {
            *earlier = Some(replaced);
        }
    }

    fn update(&mut self, launch: &Launch) {
        let id = launch_id(launch.id, launch.since);
        self.analysis.set_addresses(id, &launch.info.addresses);
        self.analysis.set_spread(id, launch.spread.as_ref());
        let at_first = self.first.jobs.iter().find(|first| launch_id(first.id, first.since) == id);
        for (rank, counts) in launch.counts.iter().enumerate() {
            let earlier = at_first.and_then(|first| first.counts.get(rank)).copied();
            let counts = counts.combine(earlier.unwrap_or_default(), u64::saturating_sub);
            self.analysis.set_counts(id, rank, counts);
        }
    }

    pub fn elapsed(&self) -> std::time::Duration {
        std::time::Duration::from_nanos(self.now.saturating_sub(self.first.time))
    }

    pub fn packets(&self) -> u64 {
        self.analysis.analysed()
    }

    /// Adds a line to the profile's notes.
    pub fn note(&mut self, note: String) {
        self.analysis.note(note);
    }

    pub fn finish(self, source: String) -> Profile {
        let duration = self.now.saturating_sub(self.first.time);
        let load = SwitchLoad { ports: self.ports.medians(), cores: self.cores.medians() };
        self.analysis.finish(source, duration, load)
    }
}

/// Returns an id by which launches sort in the order in which they began.
fn launch_id(job: JobId, since: Nanos) -> u64 {
    since / 1000 * swml_switch::MAX_JOBS as u64 + u64::from(job)
}

fn sample(observation: &Observation, job: &JobInfo, origin: Nanos) -> Option<Sample> {
    let verdict = observation.verdict;
    if !matches!(verdict, Verdict::Added | Verdict::Completed | Verdict::Probed)
        && !verdict.is_retransmission()
    {
        return None;
    }
    let bytes = observation.bytes.into();
    let (call, index, message_bytes) = match job.transport {
        Transport::Udp => (observation.call, observation.index, bytes),
        Transport::Roce => (0, observation.call.into(), observation.index),
    };
    Some(Sample {
        time: observation.time.saturating_sub(origin),
        rank: observation.rank.into(),
        slot: observation.slot,
        set: observation.set,
        lead_bits: observation.lead_bits,
        call,
        index,
        operation: observation.what.operation()?,
        bytes,
        opens_message: observation.is_first.then_some(message_bytes),
        ends_message: observation.is_last,
        verdict,
    })
}

/// The busy shares of ports or cores, in hundredths.
#[derive(Debug, Default)]
struct Loads(BTreeMap<String, Distribution>);

impl Loads {
    fn add(&mut self, loads: &[Load]) {
        for load in loads {
            let hundredths = (load.busy_share.min(1.0) * 100.0).round() as u64;
            self.0.entry(load.name.clone()).or_default().record(hundredths);
        }
    }

    fn medians(self) -> Vec<Load> {
        let median = |shares: Distribution| shares.quantile(0.5).unwrap_or(0) as f64 / 100.0;
        self.0.into_iter().map(|(name, shares)| Load { name, busy_share: median(shares) }).collect()
    }
}
