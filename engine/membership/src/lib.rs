//! Named jobs at one controller: how ranks form one, what they tell each other, and what the others
//! hear when one is gone. It has no I/O or clock, so the simulation runs it too.
//! `docs/internals/native-protocol.md` has the rules.
//!
//! The caller turns each rank's `Join` call into [`NamedJobs::claim`], [`NamedJobs::step`] and
//! [`NamedJobs::lose`], and forwards the news that arrives in the rank's channel. It calls
//! [`NamedJobs::tick`] every [`TICK_EVERY`] while [`NamedJobs::needs_ticks`], and [`SETTLE_TIME`]
//! after each offer.

mod departures;
mod forming;
mod hosts;
mod job;
mod jobs;
mod member;
mod relay;
mod terms;

use std::{io, net::IpAddr};

pub use departures::{BROKEN_STREAM, Loss};
pub use forming::SETTLE_TIME;
pub use job::{NamedJob, rank_list};
pub use jobs::{NamedJobs, TICK_EVERY, Ticket};
pub use member::{Member, Silence};
use swml_switch::{Change, Nanos};
pub use terms::least_terms;

/// What named jobs act on.
pub trait Switch {
    /// Returns once every core has made the changes. Only a new job's memory can fail.
    fn apply(&mut self, changes: &[Change]) -> io::Result<()>;

    /// When the job's latest packet came, if any has.
    fn last_heard(&self, _job: &NamedJob) -> Option<Nanos> {
        None
    }

    fn record(&mut self, job: &NamedJob, event: Event<'_>);
}

/// Something for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Joined {
        rank: u16,
        ip: IpAddr,
    },
    Left {
        rank: u16,
        ip: IpAddr,
        why: &'a str,
        is_failure: bool,
    },
    Ended {
        why: &'a str,
    },
    /// The job has become a guest, and no other is one.
    NoPlace,
}
