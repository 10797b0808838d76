//! Named jobs: how ranks form one, and what the others are told when one leaves. It has no I/O or
//! clock, so the simulation runs it too. `docs/internals/native-protocol.md` has the rules.
//!
//! The caller turns each rank's `Join` call into [`NamedJobs::claim`], [`NamedJobs::step`] and
//! [`NamedJobs::leave`], and forwards the news that arrives in the rank's channel. It calls
//! [`NamedJobs::tick`] several times a second, and [`SETTLE_TIME`] after each offer.

mod hosts;
mod job;
mod jobs;
mod terms;

use std::{io, net::Ipv4Addr};

pub use job::{Member, NamedJob, Silence, rank_list};
pub use jobs::{BROKEN_STREAM, NamedJobs, SETTLE_TIME, Ticket};
use swml_switch::Change;

/// What named jobs act on.
pub trait Switch {
    /// Returns once every core has made the changes. Only a new job's memory can fail.
    fn apply(&mut self, changes: &[Change]) -> io::Result<()>;

    fn record(&mut self, job: &NamedJob, event: Event<'_>);
}

/// Something for the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Joined { rank: u16, ip: Ipv4Addr },
    Left { rank: u16, ip: Ipv4Addr, why: &'a str, is_failure: bool },
    Ended { why: &'a str },
}
