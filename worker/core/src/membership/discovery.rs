//! Finds the controllers behind a list of names, and looks for those that are missing for as long
//! as the job lasts.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use swml_proto::DescribeResponse;

use super::{Config, Event, Miss, MissKind, Name, System};
use crate::Error;

/// A daemon that was started with its workers is up within this time, and no wait is reported.
pub const QUIET_FOR: Duration = Duration::from_secs(1);
/// Once one daemon has answered, the others of a list have this long, if the timeout allows.
const GRACE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A daemon that will not have the job is asked again this often, in case it has been replaced.
const UNFIT_PAUSE: Duration = Duration::from_secs(5);
/// A name may get new addresses at any time. A name server should not get many questions from
/// every rank, so most ranks ask seldom until they know that something is missing.
const RESOLVE_EVERY: Duration = Duration::from_secs(2);
const RESOLVE_SELDOM: Duration = Duration::from_secs(60);

/// A controller that has answered. A Tofino's gives no description.
pub type Found = (SocketAddr, Option<DescribeResponse>);

/// What is to be looked for now.
#[derive(Clone, Copy, Default)]
pub(super) struct Wants {
    pub daemons: bool,
    pub rendezvous: bool,
    /// Whether to watch the names for new addresses.
    pub is_eager: bool,
}

struct Lookup {
    name: Name,
    is_rendezvous: bool,
    addresses: Vec<SocketAddr>,
    /// Why it has no address.
    error: Option<Error>,
    is_resolving: bool,
    resolved_at: Option<Duration>,
}

/// What has become of one address.
struct Dial {
    state: State,
    /// Why the latest try has failed.
    miss: Option<Miss>,
    /// When it was first tried, or when it was lost after serving for a while.
    missed_since: Duration,
}

impl Dial {
    fn has_answered(&self) -> bool {
        !matches!(self.state, State::Due(_) | State::Dialling)
    }
}

#[derive(Clone, Copy)]
enum State {
    Due(Duration),
    Dialling,
    Found(Option<DescribeResponse>),
    /// The rank has had a stream with it since then.
    InUse(Duration),
    /// It leads to a controller that the rank knows by another address.
    Alias,
}

pub(super) struct Discovery {
    lookups: Vec<Lookup>,
    dials: BTreeMap<SocketAddr, Dial>,
    wants: Wants,
    began: Duration,
    first_daemon_at: Option<Duration>,
}

impl Discovery {
    pub fn new(config: &Config, began: Duration) -> Self {
        let (lookups, dials, wants, first_daemon_at) = Default::default();
        let mut discovery = Self { lookups, dials, wants, began, first_daemon_at };
        config.names.iter().for_each(|name| discovery.add(name.clone(), false));
        config.rendezvous.iter().for_each(|name| discovery.add(name.clone(), true));
        discovery
    }

    pub fn add(&mut self, name: Name, is_rendezvous: bool) {
        if self.lookups.iter().any(|it| (&it.name, it.is_rendezvous) == (&name, is_rendezvous)) {
            return;
        }
        let (addresses, error, is_resolving, resolved_at) = Default::default();
        self.lookups.push(Lookup {
            name,
            is_rendezvous,
            addresses,
            error,
            is_resolving,
            resolved_at,
        });
    }

    pub fn handle(&mut self, event: Event, now: Duration) {
        match event {
            Event::Resolved(index, outcome) => {
                let lookup = &mut self.lookups[index];
                (lookup.is_resolving, lookup.resolved_at) = (false, Some(now));
                match outcome {
                    Ok(addresses) => (lookup.addresses, lookup.error) = (addresses, None),
                    // The name server may be down, and the daemons up.
                    Err(error) => {
                        lookup.error = Some(error).filter(|_| lookup.addresses.is_empty())
                    }
                }
                for &address in &lookup.addresses {
                    let new = Dial { state: State::Due(now), miss: None, missed_since: now };
                    self.dials.entry(address).or_insert(new);
                }
                let is_listed =
                    |it: &SocketAddr| self.lookups.iter().any(|by| by.addresses.contains(it));
                self.dials.retain(|at, dial| is_listed(at) || !matches!(dial.state, State::Due(_)));
            }
            Event::Described(address, Ok(description)) => {
                let Some(dial) = self.dials.get_mut(&address) else { return };
                (dial.state, dial.miss) = (State::Found(description), None);
                let is_listed = self.daemons().any(|it| it.addresses.contains(&address));
                match description {
                    // The other names are only other addresses of the same rank.
                    Some(DescribeResponse { is_meeting_point: true, .. }) if is_listed => {
                        self.lookups.iter_mut().for_each(|it| it.is_rendezvous = true);
                    }
                    _ if is_listed => _ = self.first_daemon_at.get_or_insert(now),
                    _ => {}
                }
            }
            Event::Described(address, Err(miss)) => self.note_miss(address, Some(miss), now),
            _ => {}
        }
    }

    /// An address has failed, or its stream has ended. It is tried again.
    pub fn note_miss(&mut self, address: SocketAddr, miss: Option<Miss>, now: Duration) {
        let Some(dial) = self.dials.get_mut(&address) else { return };
        let was_in_use = matches!(dial.state, State::InUse(_));
        let has_served = matches!(dial.state, State::InUse(since) if now >= since + QUIET_FOR);
        if has_served {
            dial.missed_since = now;
        }
        let pause = match miss.as_ref().map(|miss| miss.kind) {
            Some(MissKind::Unfit | MissKind::Refusing) => UNFIT_PAUSE,
            Some(MissKind::Busy) => MAX_RETRY_PAUSE,
            // The controllers take a rank for dead unless it is back at once.
            None if has_served => Duration::ZERO,
            None => RETRY_PAUSE,
            Some(_) => retry_pause(now - dial.missed_since),
        };
        (dial.state, dial.miss) = (State::Due(now + pause), miss);
        let aliases =
            self.dials.values_mut().filter(|it| was_in_use && matches!(it.state, State::Alias));
        aliases.for_each(|dial| dial.state = State::Due(now + pause));
    }

    pub fn note_alias(&mut self, address: SocketAddr) {
        self.dials.entry(address).and_modify(|dial| dial.state = State::Alias);
    }

    pub fn poll(&mut self, wants: Wants, now: Duration, system: &mut dyn System) {
        self.wants = wants;
        for index in 0..self.lookups.len() {
            if self.resolve_at(&self.lookups[index]).is_some_and(|time| now >= time) {
                self.lookups[index].is_resolving = true;
                system.resolve(index, &self.lookups[index].name);
            }
        }
        let due = self.dial_times().filter(|&(_, time)| now >= time);
        for address in BTreeMap::from_iter(due).into_keys() {
            self.dials.entry(address).and_modify(|dial| dial.state = State::Dialling);
            system.describe(address);
        }
    }

    pub fn next_tick(&self) -> Option<Duration> {
        let lookups = self.lookups.iter().filter_map(|lookup| self.resolve_at(lookup));
        lookups.chain(self.dial_times().map(|(_, time)| time)).min()
    }

    fn resolve_at(&self, lookup: &Lookup) -> Option<Duration> {
        if lookup.is_resolving || !self.is_wanted(lookup) {
            return None;
        }
        let Some(last) = lookup.resolved_at else { return Some(Duration::ZERO) };
        let pause = match self.has_answered(lookup) {
            _ if lookup.name.is_address() => return None,
            false => retry_pause(last - self.began) * 2,
            true if self.wants.is_eager => RESOLVE_EVERY,
            true => RESOLVE_SELDOM,
        };
        Some(last + pause)
    }

    fn dial_times(&self) -> impl Iterator<Item = (SocketAddr, Duration)> {
        let wanted = self.lookups.iter().filter(|lookup| self.is_wanted(lookup));
        wanted.flat_map(|lookup| self.dials_of(lookup)).filter_map(|(address, dial)| {
            match dial.state {
                State::Due(time) => Some((address, time)),
                _ => None,
            }
        })
    }

    fn is_wanted(&self, lookup: &Lookup) -> bool {
        if lookup.is_rendezvous { self.wants.rendezvous } else { self.wants.daemons }
    }

    /// A name's addresses of the two versions of IP seldom lead to different daemons. So once one
    /// version has answered, only that counts. IPv4 is preferred, and gets its first try anyway.
    fn dials_of(&self, lookup: &Lookup) -> impl Iterator<Item = (SocketAddr, &Dial)> {
        let all = || lookup.addresses.iter().map(|&address| (address, &self.dials[&address]));
        let answered = all().filter(|(_, dial)| dial.has_answered());
        let is_ipv6 = answered.map(|(address, _)| address.is_ipv6()).min();
        all().filter(move |(address, dial)| match is_ipv6 {
            Some(false) => address.is_ipv4(),
            Some(true) => address.is_ipv6() || dial.miss.is_none(),
            None => true,
        })
    }

    fn has_answered(&self, lookup: &Lookup) -> bool {
        lookup.addresses.iter().any(|address| self.dials[address].has_answered())
    }

    fn daemons(&self) -> impl Iterator<Item = &Lookup> {
        self.lookups.iter().filter(|lookup| !lookup.is_rendezvous)
    }

    pub fn has_daemons(&self) -> bool {
        self.daemons().next().is_some()
    }

    /// Whether the job could start without its daemons. A name that does not resolve is a mistake.
    pub fn may_fall_back(&self) -> bool {
        self.lookups.iter().any(|lookup| lookup.is_rendezvous)
            && (self.first_daemon_at.is_some() || self.daemons().all(|it| !it.addresses.is_empty()))
    }

    /// Whether a name still leads to this address.
    pub fn lists(&self, address: SocketAddr) -> bool {
        self.lookups.iter().any(|lookup| lookup.addresses.contains(&address))
    }

    /// Until when a job that is starting waits for its daemons' first answers. It waits a little
    /// for one that is down too, unless the ranks have been running for a while.
    pub fn awaited_until(&self, config: &Config) -> Duration {
        let from = self.first_daemon_at.unwrap_or(self.began);
        // The rest of joining needs some of the time too.
        let time_left = config.deadline.min(self.began + config.timeout).saturating_sub(from) / 2;
        let wait = |lookup: &Lookup| {
            let misses = || self.dials_of(lookup).map(|(_, dial)| (dial.state, dial.miss.as_ref()));
            let is_first_try = |it| matches!(it, (State::Due(_) | State::Dialling, None::<&Miss>));
            let is_down = |(_, miss): (_, Option<&Miss>)| miss.is_some_and(Miss::may_pass);
            let may_come = lookup.error.is_some() || misses().any(is_down);
            match lookup.resolved_at.is_none() || misses().any(is_first_try) {
                true => GRACE,
                false if may_come && !self.has_answered(lookup) && !config.claim.is_introduced => {
                    QUIET_FOR
                }
                false => Duration::ZERO,
            }
        };
        from + self.daemons().map(wait).max().unwrap_or_default().min(time_left)
    }

    /// Those that have not answered in the time that a job waits for them count as silent meanwhile.
    pub fn note_silences(&mut self) {
        for (&address, dial) in
            self.dials.iter_mut().filter(|it| matches!(it.1.state, State::Dialling))
        {
            dial.miss.get_or_insert_with(|| Miss::silent(address));
        }
    }

    /// The controllers that have answered and are not in use, in the order of their addresses.
    pub fn found(&self) -> impl Iterator<Item = Found> {
        self.dials.iter().filter_map(|(&address, dial)| match dial.state {
            State::Found(description) => Some((address, description)),
            _ => None,
        })
    }

    /// The caller must claim a place with each, or note a miss or an alias.
    pub fn take_found(&mut self, now: Duration) -> Vec<Found> {
        let found: Vec<_> = self.found().collect();
        for (address, _) in &found {
            self.dials.entry(*address).and_modify(|dial| dial.state = State::InUse(now));
        }
        found
    }

    /// Why each daemon is missing, or each rendezvous address, and which name or address that is.
    pub fn misses(&self, of_rendezvous: bool) -> Vec<(String, Miss)> {
        let lookups = || self.lookups.iter().filter(|it| it.is_rendezvous == of_rendezvous);
        let unresolved = lookups().filter_map(|Lookup { name, error, .. }| {
            Some((name.host.clone(), Miss { kind: MissKind::Silent, error: error.clone()? }))
        });
        let dials = BTreeMap::from_iter(lookups().flat_map(|lookup| self.dials_of(lookup)));
        let missed =
            dials.into_iter().filter_map(|(at, it)| Some((at.to_string(), it.miss.clone()?)));
        unresolved.chain(missed).collect()
    }

    /// The error of a rank that has found no controller in time.
    pub fn failure(&self) -> Error {
        let mut misses = [false, true].into_iter().flat_map(|it| self.misses(it));
        let Lookup { name, addresses, .. } = &self.lookups[0];
        let silent = addresses.iter().min().map(|&address| Miss::silent(address).error);
        let late = || Error::Invalid(format!("cannot find the controller {:?} in time", name.host));
        misses.next().map(|(_, miss)| miss.error).or(silent).unwrap_or_else(late)
    }
}

fn retry_pause(waited: Duration) -> Duration {
    (waited / 10).clamp(RETRY_PAUSE, MAX_RETRY_PAUSE)
}
