//! Which job a rank wants to join, and how long it will try.

use std::time::Duration;

use swml_proto::Claim;

use super::{Name, discovery::Discovery};
use crate::Error;

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub names: Vec<Name>,
    /// Whether the names are rank 0's, which opens a meeting point there for each job.
    pub is_rendezvous: bool,
    /// What the rank claims with each controller, but for its addresses.
    pub claim: Claim,
    /// Why the claim has no name. That matters only if there is a daemon, as a Tofino has no names.
    pub namelessness: Option<Error>,
    pub wants_tofino_format: bool,
    /// Whether the program has chosen the address to send from.
    pub has_own_address: bool,
    /// When joining fails. Finding the controllers may take only `timeout` of that.
    pub deadline: Duration,
    pub timeout: Duration,
    pub call_timeout: Duration,
}

impl Config {
    pub(super) fn discovery(&self, from: Duration) -> Discovery {
        Discovery::new(self.names.len(), from, self.deadline.min(from + self.timeout))
    }

    /// Goes on waiting for the other ranks, unless time is up and no probe is on its way.
    pub(super) fn wait<T>(
        &self,
        next_tick: Option<Duration>,
        now: Duration,
    ) -> Result<Option<T>, Error> {
        if next_tick.is_some() || now < self.deadline {
            return Ok(None);
        }
        let (workers, diagnosis) = (self.claim.num_workers as usize, String::new());
        Err(Error::RanksMissing { workers, waited: self.timeout, diagnosis })
    }
}
