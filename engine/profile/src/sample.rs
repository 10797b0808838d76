//! What a source tells the analysis.

pub use swml_switch::Nanos;
use swml_switch::{JobSpec, Verdict};
use swml_wire::Transport;
use swml_wire::native::Operation;

pub const MICROSECOND: Nanos = 1_000;
pub const MILLISECOND: Nanos = 1_000_000;

pub fn seconds(nanos: Nanos) -> f64 {
    nanos as f64 / 1e9
}

/// One packet from a worker.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The time since the recording began.
    pub time: Nanos,
    pub rank: usize,
    pub slot: u16,
    pub set: u8,
    /// Unless this is 0, the rank had fewer than 2 to this power blocks in flight.
    pub lead_bits: u8,
    /// The low bits of a native packet's call, or the Tofino's job number. RoCE has neither, and 0.
    pub call: u16,
    /// A number that rises within a call: the native block, UDP's tsi, or the id in the last packet
    /// of a RoCE message.
    pub index: u32,
    /// A native packet's, whose length may be left out. It is the default in the Tofino's format.
    pub operation: Operation,
    /// The bytes of its values. An all-gather's request has none.
    pub bytes: u32,
    /// The length of the message that this packet opens. A UDP packet is a message by itself.
    pub opens_message: Option<u32>,
    pub ends_message: bool,
    /// What the switch made of it. The only drops are `HeldOff` and `SequenceViolation`.
    /// `Probed` is a request that got a ticket, and will come again.
    pub verdict: Verdict,
}

/// The layout of a job's packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Tofino,
    Native,
}

impl Format {
    /// A named RoCE job has a key too, but only for its probes.
    pub fn of(spec: &JobSpec) -> Self {
        if spec.key.is_some() && spec.transport == Transport::Udp {
            Self::Native
        } else {
            Self::Tofino
        }
    }
}

/// What is known of one launch of a job before any of its packets.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct JobInfo {
    pub name: String,
    /// The controller port, which a capture does not tell.
    pub port: Option<u16>,
    pub transport: Transport,
    pub format: Format,
    /// Each rank's address, or an empty string where it is unknown.
    pub addresses: Vec<String>,
    /// The most bytes of values that the switch would take in a packet.
    pub largest_payload: u32,
}

/// A rank's traffic towards the switch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Counts {
    pub packets: u64,
    pub bytes: u64,
    pub retransmissions: u64,
    pub sequence_violations: u64,
}

impl Counts {
    pub(crate) fn combine(self, other: Self, each: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            packets: each(self.packets, other.packets),
            bytes: each(self.bytes, other.bytes),
            retransmissions: each(self.retransmissions, other.retransmissions),
            sequence_violations: each(self.sequence_violations, other.sequence_violations),
        }
    }
}
