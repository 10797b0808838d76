//! Finds the daemons behind a list of names, and waits for those that are not up yet.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use swml_limits::MAX_DAEMONS;
use swml_proto::{DEFAULT_PORT, DescribeResponse};

use super::{Event, System};
use crate::Error;

/// A daemon that was started with its workers is up within this time, and no wait is reported.
pub const QUIET_FOR: Duration = Duration::from_secs(1);
/// Once one daemon has answered, the others of a list have this long, if the timeout allows.
const GRACE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(1);

/// `HOST` or `HOST:PORT`.
#[derive(Clone, Debug)]
pub struct Name {
    pub host: String,
    pub port: u16,
}

impl Name {
    pub fn parse(text: &str, default_port: u16) -> Result<Self, Error> {
        let (host, port) = match text.rsplit_once(':').filter(|_| text.parse::<IpAddr>().is_err()) {
            Some((host, port)) => (host.trim_matches(['[', ']']), port.parse().ok()),
            None => (text, Some(default_port)),
        };
        let is_plain = |c: char| c.is_alphanumeric() || ".-_:%".contains(c);
        let port = port.filter(|_| !host.is_empty() && host.chars().all(is_plain));
        port.map(|port| Self { host: host.into(), port }).ok_or_else(|| {
            Error::Invalid(format!(
                "{text:?} is no address: write SWML_CONTROLLER, SWML_RENDEZVOUS and their options \
                 as HOST or HOST:PORT, such as 198.18.0.254:{DEFAULT_PORT}"
            ))
        })
    }

    /// Reads names that commas or white space separate.
    pub fn parse_list(text: &str, default_port: u16) -> Result<Vec<Self>, Error> {
        let names = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|it| !it.is_empty());
        names.map(|name| Self::parse(name, default_port)).collect()
    }
}

/// A controller that has answered. A Tofino's gives no description.
pub type Found = (SocketAddr, Option<DescribeResponse>);

/// What has become of one name in the current round.
#[derive(Default)]
struct Lookup {
    is_resolving: bool,
    dialled: Vec<SocketAddr>,
    failures: Vec<(Option<SocketAddr>, Error)>,
    has_answered: bool,
    /// It stands for a last round that had no time even to resolve the name.
    last_error: Option<Error>,
}

/// Each round tries all addresses of all names that are still missing, at once.
pub(super) struct Discovery {
    lookups: Vec<Lookup>,
    found: Vec<Found>,
    began: Duration,
    deadline: Duration,
    /// This comes forward once a daemon has answered.
    give_up_at: Duration,
    next_round: Option<Duration>,
    last_complaint: String,
}

impl Discovery {
    pub fn new(names: usize, began: Duration, deadline: Duration) -> Self {
        let lookups = (0..names).map(|_| Lookup::default()).collect();
        let (found, last_complaint, next_round) = (Vec::new(), String::new(), Some(began));
        Self { lookups, found, began, deadline, give_up_at: deadline, next_round, last_complaint }
    }

    pub fn handle(&mut self, event: Event, now: Duration, system: &mut dyn System) {
        match event {
            Event::Resolved(index, addresses) if self.lookups[index].is_resolving => {
                let lookup = &mut self.lookups[index];
                let addresses = addresses.map_err(|error| lookup.failures.push((None, error)));
                (lookup.dialled, lookup.is_resolving) = (addresses.unwrap_or_default(), false);
                lookup.dialled.iter().for_each(|&address| system.describe(address));
            }
            Event::Described(address, outcome) => {
                for lookup in self.lookups.iter_mut().filter(|it| it.dialled.contains(&address)) {
                    lookup.dialled.retain(|&other| other != address);
                    match outcome.clone() {
                        Ok(description) => self.found.push((address, description)),
                        Err(error) => lookup.failures.push((Some(address), error)),
                    }
                    lookup.has_answered |= outcome.is_ok();
                }
                if outcome.is_ok() {
                    // The rest of joining needs some of the time too.
                    let grace = GRACE.min(self.deadline.saturating_sub(now) / 2);
                    self.give_up_at = self.give_up_at.min(now + grace);
                }
            }
            _ => {}
        }
    }

    /// In the end it returns each daemon once, and at least one, in the order of their addresses.
    pub fn poll(
        &mut self,
        names: &[Name],
        now: Duration,
        system: &mut dyn System,
    ) -> Result<Option<Vec<Found>>, Error> {
        if self.next_round.take_if(|time| now >= *time).is_some() {
            let lookups = self.lookups.iter_mut().enumerate();
            for (index, lookup) in lookups.filter(|(_, lookup)| !lookup.has_answered) {
                lookup.is_resolving = true;
                system.resolve(index, &names[index]);
            }
        }
        // The other names are only other addresses of the same rank.
        let is_rank = |found: &&Found| found.1.is_some_and(|it| it.is_meeting_point);
        if let Some(&rank) = self.found.iter().find(is_rank) {
            return Ok(Some(vec![rank]));
        }
        let is_busy = self.lookups.iter().any(|it| it.is_resolving || !it.dialled.is_empty());
        if self.next_round.is_some() || (is_busy && now < self.give_up_at) {
            return Ok(None);
        }

        let lookups = self.lookups.iter_mut().zip(names);
        let mut errors: Vec<_> =
            lookups.filter_map(|(lookup, name)| lookup.end_round(name)).collect();
        let time_left = self.give_up_at.saturating_sub(now + RETRY_PAUSE);
        if time_left.is_zero() || errors.iter().all(|error| matches!(error, Error::Refused(_))) {
            if self.found.is_empty() {
                return Err(errors.remove(0));
            }
            errors.iter().for_each(leave_out);
            return distinct(std::mem::take(&mut self.found)).map(Some);
        }
        if now - self.began > QUIET_FOR && errors[0].to_string() != self.last_complaint {
            self.last_complaint = errors[0].to_string();
            tracing::info!("waiting up to {time_left:.0?} more: {}", self.last_complaint);
        }
        // A name server should not get twenty questions a second from every rank for long.
        let pause = ((now - self.began) / 10).clamp(RETRY_PAUSE, MAX_RETRY_PAUSE);
        self.next_round = Some(now + pause.min(time_left));
        Ok(None)
    }

    pub fn next_tick(&self) -> Duration {
        self.next_round.unwrap_or(self.give_up_at)
    }
}

impl Lookup {
    /// Returns why the name is still missing, if it is.
    fn end_round(&mut self, Name { host, .. }: &Name) -> Option<Error> {
        let mut failures = std::mem::take(&mut self.failures);
        let silent = |address| Error::Unreachable { address, reason: "it is silent".into() };
        failures.extend(self.dialled.drain(..).map(|address| (Some(address), silent(address))));
        failures.sort_by_key(|&(address, _)| address);
        if self.has_answered {
            // A host's IPv6 address is seldom another daemon, and often has no listener.
            failures.retain(|(address, _)| address.is_some_and(|it| it.is_ipv4()));
            failures.iter().for_each(|(_, error)| leave_out(error));
            return None;
        }
        let late = Error::Invalid(format!("cannot find the controller {host:?} in time"));
        let error = failures.into_iter().next().map(|(_, error)| error).or(self.last_error.take());
        Some(self.last_error.insert(error.unwrap_or(late)).clone())
    }
}

pub(super) fn leave_out(error: &Error) {
    tracing::warn!("a daemon is left out: {error}");
}

fn distinct(mut found: Vec<Found>) -> Result<Vec<Found>, Error> {
    let instance = |found: &Found| found.1.map_or(0, |description| description.instance);
    found.sort_by_key(|found| (instance(found), found.0));
    found.dedup_by_key(|found| instance(found));
    found.sort_by_key(|found| found.0);
    let refusal = format!("a job uses at most {MAX_DAEMONS} daemons, not {}", found.len());
    if found.len() > MAX_DAEMONS { Err(Error::Invalid(refusal)) } else { Ok(found) }
}
