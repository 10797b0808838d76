//! The switch's pipeline: frames in, frames out. It has no I/O, threads or clock.
//!
//! Each poll core runs one [`Pipeline`], which holds the slots that the core owns. Only
//! [`Pipeline::new`] and [`Change::prepare`] allocate.
//!
//! [`Pipeline::process_burst`] takes each frame to its [`Verdict`], a `run` of one flow at a time. It
//! looks in the flow cache (`flows`), and otherwise parses the frame. `udp` or `roce` finds the sender
//! and the slot, `aggregate` has the slot take the packet, and `udp` or `roce` writes any replies.
//! `native` does all of that for swml's own protocol, on `native_slots`, which may hold frames that
//! [`Pipeline::process_lent`] was given. Other frames go to `responder` for ARP and ping, or to `bridge`.

mod aggregate;
mod arrival;
mod bridge;
mod change;
mod congestion;
mod counters;
mod directory;
mod flows;
mod insistence;
mod job;
mod job_number;
mod keys;
mod late;
mod latency;
mod mac_table;
mod member;
mod native;
mod native_slots;
pub mod observe;
mod output;
mod per_rank;
mod pipeline;
mod pool;
mod prefetch;
mod queue_pair;
mod reading;
pub mod reduce;
mod responder;
mod roce;
mod run;
mod settings;
mod slots;
mod stale;
mod strangers;
mod streak;
pub mod sum;
mod udp;
mod verdict;
mod zeroed;

pub use change::{Change, Prepared};
pub use counters::{Counter, MemberCounters, MemberTotals, Published, QueuePairCounters};
pub use directory::Directory;
pub use job::JobSpec;
pub use job_number::JobNumbers;
pub use keys::{job_key, job_partition};
pub use latency::Latencies;
pub use mac_table::{MacEntry, MacTable};
pub use member::MemberSpec;
pub use native::{Claims, Loan};
pub use native_slots::Layout;
pub use output::{Output, Recipient};
pub use pipeline::Pipeline;
pub use queue_pair::{QueuePairSpec, Reassembly};
pub use reading::{JobReading, RankReading, SETS_PER_VISIT, SetReading};
pub use settings::{Address, Settings, Steering};
pub use slots::{Contribution, Position, Ranks, Round, Slots};
pub use strangers::{Stranger, Strangers};
pub use streak::{Setback, Streak};
pub use swml_limits::MAX_JOBS;
pub use verdict::{Verdict, Verdicts};

/// Indexes the switch's ports.
pub type PortId = u8;
/// Indexes the switch's jobs, below [`MAX_JOBS`].
pub type JobId = u16;
/// Time since any fixed moment that is the same for all cores.
pub type Nanos = u64;
