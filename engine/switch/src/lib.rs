//! The switch's pipeline: frames in, frames out. It has no I/O, threads or clock.
//!
//! Each poll core runs one [`Pipeline`], which holds the slots that the core owns. Only
//! [`Pipeline::new`] and [`Change::prepare`] allocate.

mod bridge;
mod change;
mod congestion;
mod counters;
mod directory;
mod flows;
mod job;
mod mac_table;
mod member;
pub mod observe;
mod pipeline;
mod reading;
mod responder;
mod roce;
mod settings;
mod slots;
pub mod sum;
mod udp;
mod verdict;
mod zeroed;

pub use change::{Change, Prepared};
pub use counters::{Counter, MemberCounters, MemberTotals, Published, QueuePairCounters};
pub use directory::Directory;
pub use job::JobSpec;
pub use mac_table::{MacEntry, MacTable};
pub use member::{MemberSpec, QueuePairSpec};
pub use pipeline::{Output, Pipeline};
pub use reading::{JobReading, Latencies, RankReading, SetReading};
pub use settings::{Address, Settings, Steering};
pub use slots::Ranks;
pub use swml_limits::MAX_JOBS;
pub use verdict::{Verdict, Verdicts};

/// Indexes the switch's ports.
pub type PortId = u8;
/// Indexes the switch's jobs, below [`MAX_JOBS`].
pub type JobId = u8;
/// Time since any fixed moment that is the same for all cores.
pub type Nanos = u64;
