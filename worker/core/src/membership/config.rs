//! Which job a rank wants to join, and how long it will try.

use std::time::Duration;

use swml_proto::Claim;

use super::Name;
use crate::{Error, NO_TIMEOUT};

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The daemons, or a meeting point that the program has opened.
    pub names: Vec<Name>,
    /// Rank 0's addresses, at which the ranks meet if no daemon lets them.
    pub rendezvous: Vec<Name>,
    /// Whether that is only loopback, in case all ranks are on one host.
    pub is_rendezvous_guessed: bool,
    /// Rank 0 of a job that embeds shares has a meeting point, with this instance and port.
    pub meeting_point: Option<(u64, u16)>,
    /// What the rank claims with each controller, but for its addresses.
    pub claim: Claim,
    /// Why the claim has no name. That matters only if there is a daemon, as a Tofino has no names.
    pub namelessness: Option<Error>,
    pub wants_tofino_format: bool,
    /// Whether the program has chosen the address to send from.
    pub has_own_address: bool,
    /// When joining fails. Finding a controller may take only `timeout` of that.
    pub deadline: Duration,
    pub timeout: Duration,
    pub call_timeout: Duration,
    /// For how long a call that has no timeout outlasts an outage.
    pub outage_timeout: Duration,
}

impl Config {
    /// For how long a call with `timeout` outlasts an outage.
    pub(super) fn patience(&self, timeout: Duration) -> Duration {
        if timeout >= NO_TIMEOUT { self.outage_timeout } else { timeout }
    }

    /// The claim for a meeting point that stands in for daemons. Launches of one name may use
    /// different daemons, and must not mix there.
    pub(super) fn spare_claim(&self) -> Claim {
        let mut names: Vec<_> =
            self.names.iter().map(|it| format!("{}:{}", it.host, it.port)).collect();
        names.sort();
        let hash = crc32fast::hash(format!("{},{}", self.claim.launch, names.join(",")).as_bytes());
        let launch = if self.claim.is_introduced { String::new() } else { format!("{hash:08x}") };
        Claim { launch, ..self.claim.clone() }
    }

    pub(super) fn ranks(&self) -> usize {
        self.claim.num_workers as usize
    }
}
