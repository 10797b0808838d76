//! Tells the user why a job cannot go on, once that has lasted, and when it can again.

use std::time::Duration;

use swml_proto::Left;
use tracing::warn;

use super::controllers::Controllers;
use crate::printable;

/// After an outage, all ranks are back with their controllers within this time.
const RETURN_TIME: Duration = Duration::from_secs(3);

/// One reason for which the job stands still.
#[derive(Default)]
struct Stall {
    since: Option<Duration>,
    is_told: bool,
}

#[derive(Default)]
pub(super) struct Stalls {
    no_share: Stall,
    silent_rank: Stall,
    no_agreement: Stall,
    /// Whether a warning has said that the job waits, and none yet that this is over.
    has_warned: bool,
    next_tick: Option<Duration>,
}

/// What holds a job up now.
pub(super) struct Hindrances<'a> {
    pub is_stranded: bool,
    pub silent_rank: Option<&'a Left>,
    /// Whether the job needs other shares, and whether the user has been told that one is silent.
    pub needs_change: bool,
    pub has_silent_share: bool,
    /// For how long calls outlast an outage.
    pub patience: Duration,
}

impl Stalls {
    pub fn poll(&mut self, hindrances: &Hindrances<'_>, controllers: &Controllers, now: Duration) {
        let &Hindrances { is_stranded, silent_rank, needs_change, has_silent_share, patience } =
            hindrances;
        let no_share = is_stranded.then(|| {
            format!("no share is left that all ranks can use, and the job waits up to {patience:?} for one")
        });
        let silent = silent_rank
            .map(|left| format!("{}, and calls wait up to {patience:?} for it", silence_of(left)));
        let no_agreement = needs_change.then(|| disagreement(controllers)).flatten();
        self.next_tick = None;
        for (stall, text, delay) in [
            (&mut self.no_share, no_share, Duration::ZERO),
            (&mut self.silent_rank, silent, RETURN_TIME),
            (&mut self.no_agreement, no_agreement, RETURN_TIME),
        ] {
            let Some(text) = text else {
                *stall = Stall::default();
                continue;
            };
            let due = *stall.since.get_or_insert(now) + delay;
            if now < due {
                self.next_tick = self.next_tick.into_iter().chain([due]).min();
            } else if !std::mem::replace(&mut stall.is_told, true) {
                warn!("{text}");
                self.has_warned = true;
            }
        }
        self.has_warned |= has_silent_share;
        if self.has_warned && !(is_stranded || silent_rank.is_some() || needs_change) {
            warn!("the job can go on again");
            self.has_warned = false;
        }
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.next_tick
    }
}

pub(super) fn silence_of(Left { rank, address, .. }: &Left) -> String {
    format!("the host of rank {rank} at {} is silent", printable(address))
}

/// Why the ranks could not agree on other shares, if no controller has all of them.
pub(super) fn disagreement(controllers: &Controllers) -> Option<String> {
    if controllers.open().any(|it| it.formed.is_some()) {
        return None;
    }
    let awaited = controllers.open().find(|it| !it.awaited.is_empty()).map(|it| {
        let advice = if it.is_daemon() {
            "it may have died, or be cut off from that daemon"
        } else {
            "let TCP pass to rank 0"
        };
        format!("the job at {} waits for {}: {advice}", it.address, printable(&it.awaited))
    });
    let unreached = controllers.discovery.misses(true).pop().map(|(at, _)| {
        format!("no daemon is left, and rank 0 does not answer at {at}: let TCP pass to it")
    });
    Some(format!("the ranks cannot agree on other shares, as {}", awaited.or(unreached)?))
}
