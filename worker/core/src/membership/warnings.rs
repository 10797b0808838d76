//! Tells the user, once for each time that it happens, which shares the job has lost and why.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use tracing::{info, warn};

use super::{
    Agreement, Destination, Miss, MissKind, Server, controller::Controller,
    controllers::Controllers, epochs::Epochs,
};
use crate::{
    Doubt, Error,
    native::{DOUBT_AFTER, Symptom},
};

/// A job moves away from a share within this time, unless it cannot.
const MOVE_TIME: Duration = Duration::from_secs(1);
/// A warning names this many shares at most.
const MAX_NAMED: usize = 4;

#[derive(Default)]
pub(super) struct Warnings {
    /// What was last said of each share that is left out, by its name or address.
    left_out: BTreeMap<String, String>,
    /// Those of them that were missed for a reason that may pass.
    awaited: BTreeSet<String>,
    /// The cause that each share was last doubted for, by its id.
    causes: BTreeMap<u64, String>,
    /// The threads' doubts by share. A halt ends those, and may itself last if no share is left.
    doubts: BTreeMap<u64, (Doubt, Duration)>,
    /// The doubts that have been warned of.
    silent: Vec<u64>,
    next_tick: Option<Duration>,
}

impl Warnings {
    /// Call it for each new agreement. `before` has no shares if that is the first.
    pub fn note_plan(&mut self, before: &Agreement, epochs: &Epochs, controllers: &Controllers) {
        let now = &*epochs.agreement;
        self.note_troubles(epochs, controllers);
        let is_out = |share: &&Destination| now.shares.iter().all(|it| it.address != share.address);
        let is_first = before.shares.is_empty();
        let embedded = epochs.embedding.all().filter(|_| is_first);
        for share in before.shares.iter().chain(embedded).filter(is_out) {
            let (at, cause) = (share.address, self.causes.remove(&share.id));
            let is_lost = controllers.open().all(|it| it.key != Some(share.id));
            let text = match (&share.server, cause) {
                (Server::Daemon(_), Some(cause)) => format!("a daemon is left out: {cause}"),
                (Server::Daemon(_), None) if is_lost => {
                    format!("a daemon is left out: {at} has closed its connection")
                }
                (Server::Daemon(_), None) => {
                    format!("a daemon is left out: not every rank reaches {at}")
                }
                (Server::Embedded { .. }, cause) => {
                    let why = cause.unwrap_or(match epochs.embedding.advice() {
                        Some(advice) => format!("not every host reaches {at}: {advice}"),
                        None => format!("not every host reaches {at}"),
                    });
                    format!(
                        "the share of rank {} is left out: {why}",
                        now.leaders[share.id as usize]
                    )
                }
            };
            self.leave_out(at.to_string(), text, false);
        }
        for at in
            controllers.daemons().filter(|_| is_first && !epochs.is_one_host()).map(|it| it.address)
        {
            if now.shares.iter().all(|it| it.address != at) {
                self.leave_out(
                    at.to_string(),
                    format!("a daemon is left out: not every rank reaches {at}"),
                    false,
                );
            }
        }
        for share in now.shares.iter().filter(|share| before.share(share.id).is_none()) {
            self.forget(share.address);
            if !is_first {
                info!("{share} has joined the job");
            }
        }
        self.silent.clear();
        self.causes.clear();
        self.doubts.clear();
    }

    /// Call it after each poll of a job that has a plan.
    pub fn poll(&mut self, epochs: &Epochs, controllers: &Controllers, now: Duration) {
        self.note_troubles(epochs, controllers);
        let (mut due, mut next_tick) = (Vec::new(), None);
        if !epochs.is_halted() {
            self.doubts.clear();
            self.silent.retain(|&id| epochs.doubts(id));
            self.causes.retain(|&id, _| epochs.doubts(id));
        }
        self.doubts.extend(epochs.doubts.iter().map(|&it| (it.0.share, it)));
        for &(doubt, since) in self.doubts.values() {
            let Some(share) = epochs.agreement.share(doubt.share) else { continue };
            // The silence of a daemon that has since been replaced needs no other cause.
            if !share.is_embedded() && controllers.all.iter().all(|it| it.key != Some(share.id)) {
                self.causes.remove(&share.id);
                continue;
            }
            let cause = cause(share, doubt.symptom, epochs, controllers);
            let is_told = self.silent.contains(&share.id);
            let tell_at = match doubt.symptom {
                // It is doubted at once, and is told as late as the others.
                Symptom::NoSocket => since + DOUBT_AFTER + MOVE_TIME,
                _ => since + MOVE_TIME,
            };
            if now < tell_at {
                next_tick = next_tick.into_iter().chain([tell_at]).min();
            } else if !is_told {
                self.silent.push(share.id);
                due.push(cause.clone());
            }
            self.causes.insert(share.id, cause);
        }
        if !due.is_empty() {
            let more = due.len().saturating_sub(MAX_NAMED);
            let more = if more > 0 {
                format!("; the same holds for {more} more shares")
            } else {
                String::new()
            };
            due.truncate(MAX_NAMED);
            warn!(
                "calls have waited for {:?}, as {}{more}",
                DOUBT_AFTER + MOVE_TIME,
                due.join("; ")
            );
        }
        self.next_tick = next_tick;
    }

    /// Warns of each daemon that this rank has found to be of no use.
    pub fn note_troubles(&mut self, epochs: &Epochs, controllers: &Controllers) {
        if epochs.is_one_host() {
            return;
        }
        // A daemon whose connection has only been broken is back with no new plan.
        let is_in_use = |it: &&Controller| {
            it.promising_key().and_then(|key| epochs.agreement.share(key)).is_some()
        };
        controllers.daemons().filter(is_in_use).for_each(|it| self.forget(it.address));
        for (at, miss) in controllers.troubles() {
            let has_served = epochs.agreement.shares.iter().any(|it| it.address.to_string() == at);
            let text = match (&miss.error, miss.kind) {
                (Error::Unreachable { reason, .. }, _) if has_served => {
                    format!(
                        "{at} has stopped or is cut off ({reason}), and is used again when it is back"
                    )
                }
                (_, MissKind::Busy) if has_served => {
                    format!("{at} is draining, and is used again when it is back")
                }
                _ => describe(&at, &miss),
            };
            // A daemon may come back as one that this rank cannot work with, or cannot reach.
            let is_news = if miss.may_pass() {
                self.awaited.insert(at.clone());
                false
            } else {
                self.awaited.remove(&at) || matches!(miss.error, Error::Refused(_))
            };
            self.leave_out(at, format!("a daemon is left out: {text}"), is_news);
        }
    }

    fn forget(&mut self, share: SocketAddr) {
        if !self.left_out.is_empty() {
            self.left_out.remove(&share.to_string());
            self.awaited.remove(&share.to_string());
        }
    }

    fn leave_out(&mut self, at: String, text: String, is_news: bool) {
        if self.left_out.get(&at).is_none_or(|told| is_news && *told != text) {
            warn!("{text}");
            self.left_out.insert(at, text);
        }
    }

    /// Whether a share has been said to be silent, and still is.
    pub fn has_silent_share(&self) -> bool {
        !self.silent.is_empty()
    }

    /// What a call that has timed out should say of the shares.
    pub fn diagnosis(&self, epochs: &Epochs, controllers: &Controllers) -> String {
        let troubles = controllers.troubles().into_iter().filter(|_| !epochs.is_one_host());
        let troubles =
            troubles.map(|(at, miss)| format!(" A daemon is left out: {}.", describe(&at, &miss)));
        let causes = self.causes.values().map(|cause| format!(" It waited as {cause}."));
        troubles.chain(causes).take(MAX_NAMED).collect()
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.next_tick
    }
}

fn describe(at: &str, miss: &Miss) -> String {
    match &miss.error {
        Error::Refused(why) => Error::Refused(format!("at {at}, {why}")).to_string(),
        Error::Unreachable { address, reason } => {
            format!(
                "no answer from the controller at {address} ({reason}), which is still looked for"
            )
        }
        error if error.to_string().contains(at) => error.to_string(),
        error => format!("at {at}, {error}"),
    }
}

/// Names the path to a share that is in doubt, and what is likely to be wrong with it.
fn cause(
    share: &Destination,
    symptom: Symptom,
    epochs: &Epochs,
    controllers: &Controllers,
) -> String {
    let (from, to) = (share.route.from, share.route.to);
    let mtu = epochs.needed_payload() + swml_wire::native::overhead(to);
    let is_up = controllers.open().any(|it| it.key == Some(share.id) && it.report.is_some());
    let likely = match symptom {
        Symptom::DataLost => format!(
            "gets short packets from {from}, but not long ones: the MTU on the way to {to} has \
             probably shrunk below {mtu}"
        ),
        Symptom::ResultsLost => format!(
            "gets short packets to {from}, but not long ones: the MTU on the way from {to} has \
             probably shrunk below {mtu}"
        ),
        Symptom::NoSocket => format!(
            "gets nothing from {from}, where this rank cannot open a socket: raise `ulimit -n`, or \
             see that the host still has that address"
        ),
        Symptom::Silence if is_up => format!(
            "answers over TCP, but not UDP from {from} to {to}: a firewall probably drops that"
        ),
        Symptom::Silence => format!(
            "does not answer UDP from {from} to {to}: its process is stopped, or its host, a \
             link or a firewall has cut it off"
        ),
    };
    format!("{share} {likely}")
}
