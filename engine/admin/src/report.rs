//! What the daemon says about itself. These are the keys that `--json` prints.
//!
//! A job is known by its [`JobLabel`], and a port by its interface. Rates cover about the last
//! second.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use swml_control::JobName;
pub use swml_cores::Loss;
use swml_cores::{CoreCounters, PortCounters};
pub use swml_events::JobLabel;
pub use swml_io::LinkState;
pub use swml_profile::Format;
pub(crate) use swml_profile::seconds;
use swml_switch::{JobId, Latencies, MemberTotals};
use swml_wire::{MacAddr, Transport};

/// What is older than this many seconds is not offered as the cause of a hang.
pub(crate) const RECENT: f64 = 300.0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub uptime_seconds: f64,
    pub address: Address,
    pub loss: Loss,
    pub ports: Vec<Port>,
    pub jobs: Vec<Job>,
    pub workers: Vec<Worker>,
    pub cores: Vec<Core>,
    /// Frames that were not dropped, by verdict.
    pub handled: BTreeMap<String, u64>,
    pub drops: Vec<Drops>,
    /// Jobs with unfinished slots, and others that have stalled after their set-up.
    pub waiting: Vec<Waiting>,
    /// Jobs whose ranks wait at the controller, before any packet.
    pub setting_up: Vec<Waiting>,
    /// Trouble that may hang workers although no job is seen to wait.
    pub hints: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub mac: MacAddr,
    pub ip: IpAddr,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub link: LinkState,
    /// Why the port cannot send, if it cannot.
    pub fault: Option<String>,
    pub mode: String,
    /// Why the port did not get the fastest mode.
    pub slower_because: Option<String>,
    pub mac: MacAddr,
    pub mtu: usize,
    pub queues: usize,
    pub megabits_per_second: Option<u32>,
    /// Received frames that the cores still hold in the port's buffers.
    #[serde(default)]
    pub lent_frames: usize,
    #[serde(flatten)]
    pub counters: PortCounters,
    #[serde(flatten)]
    pub rates: Rates,
}

/// Traffic as the switch sees it. The bytes of a job or a worker count only values, not headers,
/// and their packets leave out probes and queries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub rx_packets: u64,
    pub tx_packets: u64,
    pub rx_bytes: u64,
    pub tx_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rates {
    pub rx_packets_per_second: u64,
    pub tx_packets_per_second: u64,
    pub rx_bits_per_second: u64,
    pub tx_bits_per_second: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    /// Some ranks have not registered, or are still probing their paths.
    Forming,
    Active,
    Idle,
    Stalled,
    /// It runs on its other shares, since not all of its ranks can use this one.
    Unused,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    #[serde(flatten)]
    pub job: JobLabel,
    /// The daemon's uptime when this launch of the job began.
    pub started_seconds: f64,
    pub state: JobState,
    pub transport: Transport,
    pub format: Format,
    pub workers: usize,
    pub registered: usize,
    /// The part of each large call that goes to this daemon, from 0 to 1.
    pub share: f32,
    /// If the job registered without a size, this is unknown until its first packet.
    pub payload_bytes: Option<usize>,
    /// Whether the late duplicates of all of its ranks are dropped.
    pub reorder_safe: bool,
    pub slots_used: usize,
    pub unfinished_slots: usize,
    pub completed: u64,
    pub retransmissions: u64,
    pub dropped: u64,
    #[serde(flatten)]
    pub traffic: Traffic,
    #[serde(flatten)]
    pub rates: Rates,
    #[serde(skip)]
    pub(crate) latencies: Latencies,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Worker {
    #[serde(flatten)]
    pub job: JobLabel,
    pub rank: usize,
    pub transport: Transport,
    pub format: Format,
    pub ip: IpAddr,
    /// The address that its packets come from and its replies go to, which differs behind NAT.
    pub reply_ip: Option<IpAddr>,
    /// Where replies go, once a packet has shown the way. Until then `mac` is the registered one.
    pub port: Option<String>,
    pub mac: MacAddr,
    pub vlan: Option<u16>,
    /// The DSCP of the worker's requests, which its replies carry too.
    pub dscp: Option<u8>,
    /// Whether it registered for UDP without our optional fields, as the stock worker does.
    pub stock: bool,
    /// Whether its packets have shown a numbering in which late duplicates cannot be recognised.
    pub own_numbering: bool,
    /// Why it has left its named job, if it has.
    pub left: Option<String>,
    pub last_heard_seconds: Option<f64>,
    /// The same without probes and queries. Among those it may be up to a second too low.
    pub last_data_seconds: Option<f64>,
    pub queries: u64,
    pub retransmissions: u64,
    #[serde(flatten)]
    pub totals: MemberTotals,
    /// The worker's dropped frames, by reason.
    pub drops: BTreeMap<String, u64>,
    #[serde(flatten)]
    pub traffic: Traffic,
    #[serde(flatten)]
    pub rates: Rates,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Core {
    pub core: usize,
    pub cpu: usize,
    #[serde(flatten)]
    pub counters: CoreCounters,
    pub packets_per_second: u64,
    pub handed_off: u64,
    pub busy_seconds: f64,
    pub asleep_seconds: f64,
    /// The share of its time that the core spends on frames, from 0 to 1.
    pub load: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drops {
    pub reason: String,
    pub count: u64,
    pub per_second: u64,
    /// The time since the count last rose.
    pub last_seconds: Option<f64>,
    pub explanation: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    #[serde(skip)]
    pub(crate) id: JobId,
    #[serde(flatten)]
    pub job: JobLabel,
    /// Whether the job has waited for longer than `--stall-after`.
    pub stalled: bool,
    pub waiting_seconds: f64,
    pub in_setup: bool,
    pub unfinished_slots: usize,
    /// These two are set if the fault is the switch's own. No rank is listed then.
    pub cause: Option<Cause>,
    pub explanation: Option<String>,
    pub missing_ranks: Vec<usize>,
    /// What is known of each of `missing_ranks`.
    pub ranks: Vec<MissingRank>,
    /// Trouble at the switch that belongs to no rank, but may be the cause.
    pub hints: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MissingRank {
    pub rank: usize,
    pub ip: Option<IpAddr>,
    pub waiting_seconds: f64,
    pub cause: Cause,
    /// If its frames are dropped, the reason in `swml show drops`.
    pub reason: Option<String>,
    pub explanation: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NeverRegistered,
    NeverHeard,
    FramesDropped,
    GoneSilent,
    /// The rank is still sending, but not yet to the slots that wait.
    Behind,
    /// The rank has claimed its place in a named job, and has yet to find a way for packets.
    Probing,
    /// The rank keeps asking about its packets, and sends nothing new.
    Querying,
    Left,
    /// The rank keeps asking for results that it has been sent.
    ResultsLost,
    /// The rank says that it is in a call, and nothing comes from it.
    PathBlocked,
    /// The rank sends from another address than it registered.
    OtherAddress,
    ClaimedTwice,
    Refused,
    /// A port of the switch is down, gone or unable to send.
    LinkDown,
    /// The switch no longer has the address that the job's ranks were given.
    AddressChanged,
    /// The job waits at another of its shares, as its ranks report.
    WaitsElsewhere,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueuePair {
    #[serde(flatten)]
    pub job: JobLabel,
    pub rank: usize,
    pub queue: usize,
    pub switch_qpn: u32,
    pub worker_qpn: u32,
    pub packets: u64,
    pub messages: u64,
    pub sequence_violations: u64,
}

/// One of a slot's two sets. A native slot has one, which is the parity of its round.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlotSet {
    #[serde(flatten)]
    pub job: JobLabel,
    pub slot: u16,
    pub set: u8,
    /// The bitmap of the ranks that the set has seen, in hex. Bit `r` is rank `r`.
    pub seen: String,
    /// The ranks that the set still waits for, if it is unfinished.
    pub missing_ranks: Vec<usize>,
    /// The time since the set began or, if it is finished, since it completed. A set that was
    /// never used has no age.
    pub age_seconds: Option<f64>,
    pub completed: u32,
    pub resent: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Forwarding {
    pub mac: MacAddr,
    pub port: String,
    /// Whether the entry was configured, rather than learned.
    pub permanent: bool,
    /// Where its frames arrive, if it is configured on another port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub heard_on: Option<String>,
}

/// A frame from the capture.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Frame {
    /// The time since the Unix epoch.
    pub time_ns: u64,
    pub port: String,
    /// A frame that the switch sent has no verdict.
    pub verdict: Option<String>,
    /// Frames that the capture had no room for since the one before.
    pub missed: u64,
    #[serde(with = "hex")]
    pub bytes: Vec<u8>,
}

impl Status {
    pub fn all_waiting(&self) -> impl Iterator<Item = &Waiting> {
        self.waiting.iter().chain(&self.setting_up)
    }

    /// Returns each job with its workers, which are listed in the order of the jobs.
    pub(crate) fn launches(&self) -> impl Iterator<Item = (&Job, &[Worker])> {
        let mut rest = &self.workers[..];
        self.jobs.iter().map(move |job| (job, rest.split_off(..job.registered).unwrap_or_default()))
    }

    pub(crate) fn launches_mut(&mut self) -> impl Iterator<Item = (&mut Job, &mut [Worker])> {
        let mut rest = &mut self.workers[..];
        self.jobs.iter_mut().map(move |job| {
            let workers = rest.split_off_mut(..job.registered).unwrap_or_default();
            (job, workers)
        })
    }
}

impl Job {
    /// Returns a key that tells this launch from every other.
    pub(crate) fn launch(&self) -> (JobLabel, u64) {
        (self.job.clone(), self.started_seconds.to_bits())
    }
}

pub(crate) fn label(job: &JobName) -> JobLabel {
    // The id of a job without a name says no more than its port does.
    JobLabel { port: job.port, name: job.name.clone(), id: job.name.as_ref().map(|_| job.id) }
}

impl From<PortCounters> for Traffic {
    fn from(PortCounters { rx_packets, tx_packets, rx_bytes, tx_bytes, .. }: PortCounters) -> Self {
        Self { rx_packets, tx_packets, rx_bytes, tx_bytes }
    }
}
