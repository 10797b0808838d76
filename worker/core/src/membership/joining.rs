//! From a rank's first look for its controllers to a job that has formed.
//!
//! The rank claims a place with every controller that it finds, and proposes the same to each. The
//! first at which all ranks have offered says that they have *met*. They then find their hosts, and
//! the job *forms*. Any controller may be lost at any point, since all come to the same.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use swml_limits::MAX_DAEMONS;
use swml_membership::least_terms;
use swml_proto::{Embedding, Formed, Location, MeetingPoint, Met, Proposal};
use swml_wire::MAX_MTU;

use super::{
    Config, Found, MissKind, Name, QUIET_FOR, Route, System,
    controller::{Controller, another_job, are_within},
    controllers::Controllers,
    discovery::Wants,
};
use crate::Error;

/// What joining has come to.
pub(super) enum Outcome {
    Stock(Found),
    Formed(Formed, Route),
}

#[derive(Default)]
pub(super) struct Joining {
    began: Duration,
    /// It is set once the daemons have had time to answer.
    is_claiming: bool,
    /// Since when the rank has had no controller that is of use.
    alone_since: Option<Duration>,
    /// The route that the other ranks reach this one by, and the instance that it leads to.
    home: Option<(Route, u64)>,
    is_finding_host: bool,
    pub host: Option<Result<u64, Error>>,
    last_complaint: String,
    next_tick: Option<Duration>,
}

impl Joining {
    pub fn new(now: Duration) -> Self {
        Self { began: now, alone_since: Some(now), ..Self::default() }
    }

    /// What to look for until the ranks have met. The rendezvous is only for when the daemons fail,
    /// or take so long that another rank may be missing them.
    pub fn wants(&self, config: &Config, controllers: &Controllers, now: Duration) -> Wants {
        let discovery = &controllers.discovery;
        let has_daemon = discovery.found().next().is_some() || controllers.daemons().any(is_of_use);
        let is_late = now >= self.began + QUIET_FOR
            || (!has_daemon && now >= discovery.awaited_until(config));
        let has_meeting_point = controllers.meeting_point().is_some()
            || discovery.found().any(|(_, it)| it.is_some_and(|it| it.is_meeting_point));
        let rendezvous = discovery.may_fall_back() && is_late && !has_meeting_point;
        Wants { daemons: true, rendezvous, is_eager: true }
    }

    pub fn poll(
        &mut self,
        config: &Config,
        controllers: &mut Controllers,
        now: Duration,
        system: &mut dyn System,
    ) -> Result<Option<Outcome>, Error> {
        let awaited_until = controllers.discovery.awaited_until(config);
        if !self.is_claiming && now >= awaited_until {
            if let Some(stock) = choose_format(config, controllers)? {
                return Ok(Some(Outcome::Stock(stock)));
            }
            self.is_claiming = controllers.discovery.found().next().is_some();
            controllers.discovery.note_silences();
        }
        if self.is_claiming {
            controllers.claim_found(config, now, system)?;
            controllers.poll(config.deadline, now, system);
        }
        if controllers.statement.met.is_none() {
            self.check_hope(config, controllers, now)?;
        }
        let alone_until = self.alone_since.map(|since| since + config.timeout);
        let times = [Some(awaited_until), Some(self.began + QUIET_FOR), alone_until];
        self.next_tick = times.into_iter().flatten().filter(|&time| time > now).min();

        if controllers.statement.proposal.is_none()
            && !controllers.open().any(Controller::is_unsettled)
        {
            self.propose(config, controllers, system)?;
        }
        self.find_host(config, controllers, system)?;
        let formed = controllers.all.iter().find_map(|controller| controller.formed.clone());
        if let Some(first) = formed.as_ref().and_then(|formed| formed.hosts.first()) {
            note_meeting_point(first.location, controllers);
        }
        Ok(formed.zip(self.home).map(|(formed, (route, _))| Outcome::Formed(formed, route)))
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.next_tick
    }

    /// Fails if the ranks have nowhere to meet, and waiting will not help or has not.
    fn check_hope(
        &mut self,
        config: &Config,
        controllers: &Controllers,
        now: Duration,
    ) -> Result<(), Error> {
        let discovery = &controllers.discovery;
        let has_daemons = discovery.has_daemons();
        let troubles = if has_daemons { controllers.troubles() } else { discovery.misses(true) };
        let has_fallback =
            has_daemons && discovery.may_fall_back() && !config.is_rendezvous_guessed;
        let is_final = |kind| match kind {
            MissKind::Unfit => !has_fallback,
            kind => kind == MissKind::Refusing,
        };
        let has_choice = controllers
            .open()
            .any(|it| it.is_daemon() == has_daemons && is_of_use(it))
            || (!self.is_claiming
                && (now < discovery.awaited_until(config) || discovery.found().next().is_some()));
        if let Some((_, miss)) =
            troubles.iter().find(|(_, miss)| !has_choice && is_final(miss.kind))
        {
            return Err(miss.error.clone());
        } else if has_choice || (has_fallback && controllers.meeting_point().is_some()) {
            self.alone_since.take_if(|_| self.is_claiming);
            return Ok(());
        }
        let since = *self.alone_since.get_or_insert(now);
        let time_left = config.deadline.min(since + config.timeout).saturating_sub(now);
        let mut error =
            troubles.into_iter().next().map_or_else(|| discovery.failure(), |it| it.1.error);
        if time_left.is_zero() {
            if let Error::Unreachable { reason, .. } = &mut error
                && config.is_rendezvous_guessed
                && !config.rendezvous.is_empty()
            {
                *reason += "; to start without it, ranks on several hosts need SWML_RENDEZVOUS";
            }
            return Err(error);
        } else if now >= since + QUIET_FOR && error.to_string() != self.last_complaint {
            self.last_complaint = error.to_string();
            tracing::info!("waiting up to {time_left:.0?} more: {error}");
        }
        Ok(())
    }

    /// The job's packets are to fit all of the daemons that are there now.
    fn propose(
        &mut self,
        config: &Config,
        controllers: &mut Controllers,
        system: &mut dyn System,
    ) -> Result<(), Error> {
        let Some(first) = first_of(controllers) else { return Ok(()) };
        let (route, instance) = *self.home.insert((first.route(), first.description.instance));
        let has_daemon = first.is_daemon();
        let counts = |it: &Controller| it.is_daemon() == has_daemon && it.mtu().is_some();
        let mtu = controllers
            .open()
            .filter(|it| counts(it))
            .filter_map(Controller::mtu)
            .fold(MAX_MTU, usize::min);
        let counted = controllers.all.iter_mut().filter(|it| counts(it));
        let offers = counted.filter_map(|it| it.prepare_offer(mtu, system.paths()).cloned());
        let offers: Vec<_> = offers.collect::<Result<_, _>>()?;

        let location = Some(Location { ip: Some(route.from.into()), beside: instance });
        let own = config.meeting_point.map(|(instance, port)| MeetingPoint {
            instance,
            location,
            port: port.into(),
        });
        let given = (!controllers.discovery.has_daemons()).then_some(MeetingPoint {
            instance,
            location,
            port: 0,
        });
        controllers.statement.proposal = Some(Proposal {
            secret: system.random(),
            terms: Some(least_terms(offers.iter().map(|offer| offer.terms))),
            daemons: if has_daemon { offers.len() as u32 } else { 0 },
            meeting_point: given.or(own).filter(|_| config.claim.rank == 0),
        });
        Ok(())
    }

    fn find_host(
        &mut self,
        config: &Config,
        controllers: &mut Controllers,
        system: &mut dyn System,
    ) -> Result<(), Error> {
        // A daemon that has come since the proposal may be where the others know this host from.
        let first = first_of(controllers).filter(|it| it.is_daemon() && !self.is_finding_host);
        self.home =
            self.home.map(|home| first.map_or(home, |it| (it.route(), it.description.instance)));
        let statement = &mut controllers.statement;
        let (Some(met), Some(own), Some((route, beside))) =
            (&statement.met, statement.proposal, self.home)
        else {
            return Ok(());
        };
        let threads = own.terms.unwrap_or_default().threads as usize;
        if config.claim.embed && !std::mem::replace(&mut self.is_finding_host, true) {
            system.find_host(met.agreed.unwrap_or_default().secret, threads);
        }
        if let Some(host_id) = self.host.take().transpose()? {
            let location = Some(Location { ip: Some(route.from.into()), beside });
            let ports = system.reserve_ports(route.from, threads)?;
            statement.embedding = Some(Embedding { host_id, location, ports });
        }
        Ok(())
    }
}

/// Takes in a controller's news that the ranks have met.
pub(super) fn note_met(
    config: &Config,
    controllers: &mut Controllers,
    met: Met,
) -> Result<(), Error> {
    if let Some(known) = &controllers.statement.met {
        return if *known == met { Ok(()) } else { Err(another_job()) };
    }
    let (own, agreed) =
        (controllers.statement.proposal.unwrap_or_default(), met.agreed.unwrap_or_default());
    if met.nonces.get(config.claim.rank as usize) != Some(&config.claim.nonce)
        || !are_within(agreed.terms.unwrap_or_default(), own.terms.unwrap_or_default())
    {
        return Err(another_job());
    }
    controllers.statement.met = Some(met);
    note_meeting_point(agreed.meeting_point.and_then(|it| it.location), controllers);
    Ok(())
}

/// Adds rank 0's `location` to those at which its meeting point is looked for.
fn note_meeting_point(location: Option<Location>, controllers: &mut Controllers) {
    if let Some(MeetingPoint { port: port @ 1.., .. }) = controllers.statement.meeting_point() {
        let host = locate(location, controllers).to_string();
        controllers.discovery.add(Name { host, port: port as u16 }, true);
    }
}

/// The controller whose network the job takes. That is a daemon, if any is of use.
fn first_of(controllers: &Controllers) -> Option<&Controller> {
    controllers
        .open()
        .filter(|it| it.mtu().is_some())
        .min_by_key(|it| (!it.is_daemon(), it.address))
}

/// A rank on a controller's own host gives loopback, as it cannot know how the others reach it.
pub(super) fn locate(location: Option<Location>, controllers: &Controllers) -> IpAddr {
    let Location { ip, beside } = location.unwrap_or_default();
    let controller = controllers.all.iter().find(|it| it.description.instance == beside);
    match (
        IpAddr::from(ip.unwrap_or_default()),
        controller.or(controllers.all.first()).map(|it| it.route().to),
    ) {
        (ip, _) if !ip.is_loopback() => ip,
        (_, Some(ip)) if ip.is_ipv6() || !ip.is_loopback() => ip,
        _ => Ipv4Addr::LOCALHOST.into(),
    }
}

/// Whether the ranks could meet there. A daemon may let them although it has no share for them.
fn is_of_use(controller: &Controller) -> bool {
    let may_offer = controller.mtu().is_some();
    controller.trouble().is_none_or(|miss| may_offer && miss.kind != MissKind::Refusing)
}

/// Returns the controller to set up with, if that must be done as a stock worker does it.
fn choose_format(config: &Config, controllers: &Controllers) -> Result<Option<Found>, Error> {
    let found: Vec<_> = controllers.discovery.found().collect();
    let mut instances: Vec<_> =
        found.iter().filter_map(|(_, it)| it.map(|it| it.instance)).collect();
    instances.sort_unstable();
    instances.dedup();
    if config.wants_tofino_format || instances.is_empty() {
        return Ok(found.first().copied());
    } else if instances.len() > MAX_DAEMONS {
        let count = instances.len();
        return Err(Error::Invalid(format!(
            "a job uses at most {MAX_DAEMONS} daemons, not {count}"
        )));
    }
    config.namelessness.clone().map_or(Ok(None), Err)
}
