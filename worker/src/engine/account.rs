//! Says what a call that is spread over shares waits for, which no one daemon can see.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use swml_membership::rank_list;

use crate::{embedded::EmbeddedShare, protocol::native::Shares};

/// A share that is there answers a waiting rank's queries four times a second.
const STUCK_AFTER: Duration = Duration::from_millis(600);

#[derive(Clone)]
pub struct Account {
    pub waited: Duration,
    /// It completes a sentence that begins with the rank.
    pub text: String,
}

/// Where a host's calls go.
pub struct Peers {
    /// The address of each share, and whether it is embedded.
    pub shares: Vec<(SocketAddr, bool)>,
    /// The rank that sends for each host.
    pub leaders: Vec<u32>,
    pub own_share: Option<Arc<EmbeddedShare>>,
}

impl Peers {
    pub fn late_followers(waited: Duration, ranks: impl Iterator<Item = u32>) -> Option<Account> {
        let text = || format!("waits for {} on its own host", ranks_in_words(ranks));
        (waited >= STUCK_AFTER).then(|| Account { waited, text: text() })
    }

    /// Names the shares that do not answer, or else the hosts that this one's share lacks.
    pub fn account(&self, shares: &Shares, now: Duration) -> Option<Account> {
        let waits = || shares.exchanges().map(|exchange| exchange.waited(now).unwrap_or_default());
        let waited = waits().map(|(waited, _)| waited).max().filter(|&it| it >= STUCK_AFTER)?;
        // A job's only daemon has the whole picture.
        if matches!(self.shares[..], [(_, false)]) {
            return None;
        }
        let name = |(&(address, is_embedded), _): (&(SocketAddr, bool), _)| match is_embedded {
            true => format!("the embedded share at {address}"),
            false => format!("the daemon at {}", address.ip()),
        };
        let silent = self.shares.iter().zip(waits()).filter(|(_, wait)| wait.1 >= STUCK_AFTER);
        let silent: Vec<_> = silent.map(name).take(4).collect();
        let text = if silent.is_empty() {
            let mut hosts =
                self.own_share.as_ref()?.server().missing_hosts().into_iter().peekable();
            hosts.peek()?;
            let ranks = ranks_in_words(hosts.map(|host| self.leaders[host]));
            format!("serves a share that waits for the host of {ranks}")
        } else {
            format!(
                "has no answer from {}, which is stopped or behind a firewall",
                silent.join(" or ")
            )
        };
        Some(Account { waited, text })
    }
}

fn ranks_in_words(ranks: impl Iterator<Item = u32>) -> String {
    let ranks: Vec<_> = ranks.map(|rank| rank as usize).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, rank_list(&ranks))
}
