//! From a rank's claims to a job that has formed: it probes each daemon, finds its host, and offers.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use swml_limits::check_native_version;
use swml_proto::{DescribeResponse, Embedding, Formed, Offer, join_step::Step};
use swml_wire::{MAX_MTU, MAX_SLOTS, MAX_WORKERS, native, switchml};
use tracing::warn;

use super::{
    Config, Event, Found, Paths, Route, System,
    controllers::{Controller, Controllers},
    discovery::leave_out,
    probing::{Probing, Target},
};
use crate::Error;

const REPORT_TIMEOUT: Duration = Duration::from_millis(400);

pub(super) enum Forming {
    Claimed,
    Probing(Probing),
    /// Until this time, a daemon whose echoes have not come may say whether it has had any probe.
    Inquiring(Vec<Target>, Duration),
    FindingHost(Option<Result<u64, Error>>),
    Offered,
}

impl Forming {
    /// Claims a place with each controller that this rank can work with. There must be one.
    pub fn claim(
        config: &Config,
        found: &[Found],
        controllers: &mut Controllers,
        system: &mut dyn System,
    ) -> Result<Self, Error> {
        let mut errors = Vec::new();
        for &(address, description) in found {
            let Some(description) = description else {
                warn!("the switch at {address} is left out, as it has only the Tofino's format");
                continue;
            };
            match routes(config, address, &description, system.paths()) {
                Ok(routes) => {
                    controllers.claim(&config.claim, address, description, routes, system)
                }
                Err(Error::Refused(why)) if found.len() > 1 => {
                    errors.push(Error::Refused(format!("at {address}, {why}")))
                }
                Err(error) => errors.push(error),
            }
        }
        keep_any(errors, controllers).map(|()| Self::Claimed)
    }

    pub fn handle(&mut self, event: Event) {
        match (self, event) {
            (Self::Probing(probing), Event::Echo(path, datagram)) => {
                probing.handle(path, &datagram)
            }
            (Self::FindingHost(host), Event::Host(outcome)) => *host = Some(outcome),
            _ => {}
        }
    }

    /// Returns the job once it has formed. Only the controllers that all ranks reach are left then,
    /// in the order that all ranks have them in.
    pub fn poll(
        &mut self,
        config: &Config,
        controllers: &mut Controllers,
        now: Duration,
        system: &mut dyn System,
    ) -> Result<Option<Formed>, Error> {
        loop {
            let joined = &mut controllers.joined;
            *self = match self {
                Self::Claimed if joined.iter().any(|it| it.heard.key.is_none()) => return Ok(None),
                Self::Claimed => {
                    let sender = (config.claim.rank as usize % MAX_WORKERS) as u8;
                    let target = |daemon: &mut _| target(daemon, sender, system.paths());
                    let targets = controllers.daemons().map(target).collect::<Result<_, _>>()?;
                    Self::Probing(Probing::new(targets, now, config.deadline))
                }
                Self::Probing(probing) => {
                    if !probing.poll(now, system.paths()) {
                        return Ok(None);
                    }
                    blocked(joined, &probing.targets).for_each(|daemon| daemon.inquire(system));
                    Self::Inquiring(std::mem::take(&mut probing.targets), now + REPORT_TIMEOUT)
                }
                Self::Inquiring(targets, until) => {
                    if now < *until && blocked(joined, targets).any(|it| it.heard.report.is_none())
                    {
                        return Ok(None);
                    }
                    prepare_offers(targets, controllers, system)?;
                    // All ranks on a host take the key of the same daemon, however they name it.
                    let first = controllers.joined.iter().min_by_key(|it| it.description.instance);
                    match first.filter(|_| config.claim.embed) {
                        Some(first) => {
                            system.find_host(first.key(), threads(first));
                            Self::FindingHost(None)
                        }
                        None => offer(None, controllers, system),
                    }
                }
                Self::FindingHost(host) => {
                    let Some(host_id) = host.take().transpose()? else { return Ok(None) };
                    let ip = joined[0].routes[0].from;
                    let ports = system.reserve_ports(ip, threads(&joined[0]))?;
                    offer(Some(Embedding { host_id, ipv4: ip.into(), ports }), controllers, system)
                }
                Self::Offered => return settle(controllers, system),
            };
        }
    }

    /// While it has one, the deadline of joining does not count, so that a blocked path is named.
    pub fn next_tick(&self) -> Option<Duration> {
        match self {
            Self::Probing(probing) => Some(probing.next_tick()),
            Self::Inquiring(_, until) => Some(*until),
            _ => None,
        }
    }
}

fn routes(
    config: &Config,
    dialled: SocketAddr,
    description: &DescribeResponse,
    paths: &mut dyn Paths,
) -> Result<Vec<Route>, Error> {
    check_native_version(native::VERSION, description.native_version)
        .map_err(|refusal| Error::Refused(refusal.text))?;
    let daemon = Some(description).filter(|it| !it.is_meeting_point);
    let (own, mut route) = (Ipv4Addr::from(description.ipv4), |ip| paths.route(ip, daemon));
    // The ICRC covers the addresses, so RoCE cannot cross NAT.
    let may_be_translated = description.is_called_on_ipv4 && !config.claim.roce;
    // Rank 0 reaches all of its own addresses, and must not offer one that the others do not.
    let has_choice = config.claim.rank == 0 && config.names.len() > 1 && !config.has_own_address;
    match dialled.ip().to_canonical() {
        _ if daemon.is_none() && has_choice => Ok(vec![route(Ipv4Addr::LOCALHOST)?]),
        IpAddr::V4(dialled) if daemon.is_none() => Ok(vec![route(dialled)?]),
        IpAddr::V4(dialled) if may_be_translated && dialled != own => {
            Ok([route(dialled)?].into_iter().chain(route(own).ok()).collect())
        }
        _ => Ok(vec![route(own)?]),
    }
}

fn target(daemon: &Controller, sender: u8, paths: &mut dyn Paths) -> Result<Target, Error> {
    let open =
        |&route| paths.open(route, *switchml::PORTS.start(), daemon.description.mtu as usize);
    Ok(Target::new(daemon.routes.iter().map(open).collect::<Result<_, _>>()?, daemon.key(), sender))
}

fn blocked<'a>(
    joined: &'a mut [Controller],
    targets: &[Target],
) -> impl Iterator<Item = &'a mut Controller> {
    joined.iter_mut().zip(targets).filter(|it| it.1.found().is_none()).map(|(daemon, _)| daemon)
}

/// Leaves the daemons that are blocked, and finds what this rank can do with the others.
fn prepare_offers(
    targets: &[Target],
    controllers: &mut Controllers,
    system: &mut dyn System,
) -> Result<(), Error> {
    let (mut errors, mut mtu) = (Vec::new(), MAX_MTU);
    for (daemon, target) in controllers.joined.iter_mut().zip(targets) {
        if let Some((route, found)) = target.found() {
            daemon.routes.swap(0, route);
            mtu = mtu.min(found);
        } else {
            let has_arrived = daemon.heard.report.as_ref().map(|report| report.probes > 0);
            let error = Error::PathBlocked(target.explain(has_arrived, system.paths()));
            errors.push((daemon.stream, error));
        }
    }
    for (stream, error) in &errors {
        controllers.leave(|it| it.stream == *stream, Some(error), false, system);
    }
    keep_any(errors.into_iter().map(|(_, error)| error).collect(), controllers)?;
    for it in &mut controllers.joined {
        let mtu = if it.is_daemon() { mtu } else { mtu.min(it.routes[0].mtu) };
        it.offer = system.paths().offer(&it.description, it.key(), it.routes[0], mtu)?;
    }
    Ok(())
}

/// Warns of the errors, or returns the first if no controller is left.
fn keep_any(mut errors: Vec<Error>, controllers: &Controllers) -> Result<(), Error> {
    if controllers.joined.is_empty() {
        return Err(errors.remove(0));
    }
    errors.iter().for_each(leave_out);
    Ok(())
}

fn threads(controller: &Controller) -> usize {
    controller.offer.terms.unwrap_or_default().threads as usize
}

/// Every controller must come to the same job, so the offers differ only in their windows.
fn offer(
    embedding: Option<Embedding>,
    controllers: &mut Controllers,
    system: &mut dyn System,
) -> Forming {
    let daemons: Vec<_> = controllers.daemons().map(|it| it.description.instance).collect();
    let (launch, secret) = (system.random(), system.random());
    for Controller { stream, offer, .. } in &mut controllers.joined {
        (offer.launch, offer.secret) = (launch, secret);
        (offer.daemons, offer.embedding) = (daemons.clone(), embedding.clone());
        system.send(*stream, Step::Offer(offer.clone()));
    }
    Forming::Offered
}

fn settle(controllers: &mut Controllers, system: &mut dyn System) -> Result<Option<Formed>, Error> {
    let formed =
        || controllers.joined.iter().filter_map(|it| Some((it, it.heard.formed.as_ref()?)));
    let Some((_, first)) = formed().min_by_key(|(it, _)| it.description.instance) else {
        return Ok(None);
    };
    if !formed().all(|(it, formed)| formed.launch == first.launch && is_possible(formed, &it.offer))
    {
        let why = "it formed another job than this rank offered: start all ranks again";
        return Err(Error::Refused(why.into()));
    } else if formed().count() < first.daemons.len() {
        return Ok(None);
    }
    let (first, is_unformed) = (first.clone(), |it: &Controller| it.heard.formed.is_none());
    for Controller { address, .. } in controllers.joined.iter().filter(|it| is_unformed(it)) {
        warn!("a daemon is left out: not every rank reaches {address}");
    }
    controllers.leave(is_unformed, None, false, system);
    controllers.joined.sort_by_key(|it| it.description.instance);
    Ok(Some(first))
}

fn is_possible(formed: &Formed, offer: &Offer) -> bool {
    let (terms, most) = (formed.terms.unwrap_or_default(), offer.terms.unwrap_or_default());
    (native::MIN_PAYLOAD as u32..=most.payload).contains(&terms.payload)
        && (terms.payload as usize).is_multiple_of(native::PAYLOAD_STEP)
        && (1..=MAX_SLOTS as u32).contains(&terms.window)
        && (1..=most.packets_per_message).contains(&terms.packets_per_message)
        && (1..=most.threads).contains(&terms.threads)
        && formed.hosts.len() <= MAX_WORKERS
        && formed.hosts.iter().all(|host| host.ports.len() >= terms.threads as usize)
        && (offer.embedding.is_none() || (formed.host as usize) < formed.hosts.len())
}
