//! The format of `summary.json`. Times are seconds since the recording began, bytes and bits count
//! values without headers, and a share runs from 0 to 1.

use serde::{Deserialize, Serialize};
use swml_wire::Transport;

pub use crate::kind::{Collective, Kind};
pub use crate::sample::{Counts, Format};

/// The version rises when a key goes away or changes its meaning.
pub const FORMAT_VERSION: u32 = 1;
pub(crate) const FILE_NAME: &str = "summary.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub format_version: u32,
    /// The capture's path, or the daemon's admin socket.
    pub source: String,
    pub duration_s: f64,
    pub sampling: Sampling,
    /// What the reader should know about how the figures came about.
    pub notes: Vec<String>,
    pub jobs: Vec<Job>,
    pub ports: Vec<Load>,
    pub cores: Vec<Load>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sampling {
    /// Whether anything was left out: slots, packets, or calls from a job's list.
    pub sampled: bool,
    /// One slot in this many was followed, at the sparsest.
    pub slot_stride: u32,
    pub packets_analysed: u64,
    /// Packets of followed slots for which there was no room.
    pub packets_missed: u64,
}

/// How full a port or a poll core was.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    pub name: String,
    /// The median over the intervals in which a job was sending.
    pub busy_share: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    /// The controller port, which a capture does not tell.
    pub port: Option<u16>,
    pub transport: Transport,
    #[serde(default)]
    pub format: Format,
    pub workers: usize,
    /// If the job is spread over several shares, the part of each large call that was recorded.
    pub share: Option<f32>,
    pub findings: Vec<Finding>,
    /// The slowest rank comes first. The list is empty when no rank stands out.
    pub slow_ranks: Vec<SlowRank>,
    /// When the first packet came, and how long until the last.
    pub start_s: f64,
    pub duration_s: f64,
    /// Time spent inside calls.
    pub busy_s: f64,
    /// The size of the calls over the time spent in them.
    pub bits_per_s: f64,
    pub call_count: u64,
    /// The kind with the most bytes comes first. It is empty in a summary from before this key.
    #[serde(default)]
    pub kinds: Vec<KindTotal>,
    /// The time from a slot's first contribution to its last.
    pub slot_latency: Percentiles,
    pub call_duration: Percentiles,
    pub slots_in_use: u64,
    /// The values of the longest packet. It is 0 in a summary from before this key.
    #[serde(default)]
    pub payload_bytes: u64,
    /// The most packets that a rank had in flight. A congestion window may allow fewer.
    pub window: u64,
    /// The length of one step of each series. The first begins at `start_s`.
    pub interval_s: f64,
    /// A series of the mean number of slots that held some contributions and lacked others.
    pub slots_waiting: Vec<f64>,
    pub ranks: Vec<Rank>,
    /// `wait_matrix_s[a][b]` is how long rank `a` waited for rank `b`.
    pub wait_matrix_s: Vec<Vec<f64>>,
    /// Every call, or evenly spaced blocks of them if there were too many.
    pub calls: Vec<Call>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub comparison: Vec<Change>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    LateStart,
    SlowLink,
    Loss,
    Silent,
    SmallWindow,
    SmallPackets,
    SaturatedPort,
    SaturatedCore,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub cause: Cause,
    /// There is no rank when the cause lies with the whole job.
    pub rank: Option<usize>,
    pub headline: String,
    pub evidence: String,
    pub advice: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlowRank {
    pub rank: usize,
    pub cause: Cause,
    pub arrived_last: u64,
    pub arrived_last_share: f64,
    pub others_waited_s: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rank {
    pub rank: usize,
    pub address: String,
    #[serde(flatten)]
    pub counts: Counts,
    /// Packets to or from this rank that look lost. Several in a row count once.
    pub losses: u64,
    /// Results for which this rank came strictly after every other.
    pub arrived_last: u64,
    pub arrived_last_share: f64,
    /// How long the median rank waited for this one.
    pub others_waited_s: f64,
    /// These three add up to the job's `duration_s`.
    pub transfer_s: f64,
    pub waiting_s: f64,
    pub idle_s: f64,
    /// A series of the rate at which this rank sent.
    pub bits_per_s: Vec<f64>,
    pub packet_sizes: Vec<SizeCount>,
    pub message_sizes: Vec<SizeCount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SizeCount {
    /// The size, rounded up to a power of two.
    pub bytes: u64,
    pub count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KindTotal {
    #[serde(flatten)]
    pub kind: Kind,
    pub count: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// Counts the job's calls in this recording, from 0.
    pub number: u64,
    #[serde(flatten)]
    pub kind: Kind,
    pub start_s: f64,
    pub duration_s: f64,
    /// The values of all of its segments, as they travel.
    pub bytes: u64,
    pub bits_per_s: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50_s: f64,
    pub p90_s: f64,
    pub p99_s: f64,
    pub max_s: f64,
    /// Each bucket is twice as wide as the one before.
    pub histogram: Vec<Bucket>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Bucket {
    pub up_to_s: f64,
    pub count: u64,
}

/// One figure of a job, or of one of its ranks, against the baseline.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub figure: String,
    pub rank: Option<usize>,
    pub baseline: f64,
    pub current: f64,
    pub difference: f64,
}
