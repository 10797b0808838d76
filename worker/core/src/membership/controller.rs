//! A rank's place with one controller: a daemon's, or a meeting point.
//!
//! ```text
//! claim ──► Admitted ──► probes ──► offer ──► Formed
//! ```
//!
//! A place outlasts its stream, since the same controller may give it back.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use swml_limits::check_native_version;
use swml_proto::{
    Admitted, Claim, DescribeResponse, Formed, Inquiry, Left, Met, Offer, Report, Terms, Withdrawn,
    join_step::Step,
};
use swml_wire::{MAX_SLOTS, MAX_WORKERS, native, switchml};

use super::{
    Agreement, Config, Destination, Miss, MissKind, Paths, Route, Server, Stream, System,
    reach::{Reach, Target},
    statement::{Sent, Statement},
};
use crate::{Error, printable};

/// A daemon that is there answers a claim within this time.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(3);
/// A daemon whose echoes have not come has this long to say whether it has had any probe.
const REPORT_TIMEOUT: Duration = Duration::from_millis(400);
/// A daemon's share is used for this long without a stream, in case only the connection has broken.
const RETURN_TIME: Duration = Duration::from_millis(200);

pub(super) struct Controller {
    pub address: SocketAddr,
    pub description: DescribeResponse,
    embeds: bool,
    pub stream: Option<Stream>,
    /// Until then, an answer to the claim is waited for, or a lost stream's successor.
    awaited_until: Option<Duration>,
    /// Whether the stream has had `Admitted`.
    is_admitted: bool,
    inquiry_until: Option<Duration>,
    /// Whether the daemon answered over TCP when the first probes had failed, as in no outage.
    is_path_at_fault: bool,
    sent: Sent,
    /// There is at least one, the likeliest first.
    routes: Vec<Route>,
    pub key: Option<u64>,
    /// Only a daemon that has admitted the rank is probed.
    pub reach: Option<Reach>,
    offer: Option<Result<Offer, Error>>,
    pub formed: Option<Formed>,
    pub withdrawn: Option<Withdrawn>,
    pub absent: Vec<Left>,
    /// Which ranks the job waits for here, until it has formed.
    pub awaited: String,
    pub report: Option<Report>,
}

impl Controller {
    pub fn new(
        config: &Config,
        address: SocketAddr,
        description: DescribeResponse,
        is_spare: bool,
        paths: &mut dyn Paths,
    ) -> Result<Self, Miss> {
        check_native_version(native::VERSION, description.native_version)
            .map_err(|it| Miss { kind: MissKind::Unfit, error: Error::Refused(it.text) })?;
        let routes = routes(config, address, &description, is_spare, paths);
        Ok(Self {
            address,
            description,
            embeds: config.claim.embed,
            stream: None,
            awaited_until: None,
            is_admitted: false,
            inquiry_until: None,
            is_path_at_fault: false,
            sent: Sent::default(),
            routes: routes.map_err(|error| Miss { kind: MissKind::Refusing, error })?,
            key: None,
            reach: None,
            offer: None,
            formed: None,
            withdrawn: None,
            absent: Vec::new(),
            awaited: String::new(),
            report: None,
        })
    }

    /// Puts the routes last that have no room for a job's `payload`. IPv6 may lack what IPv4 has.
    pub fn prefer_routes_for(&mut self, payload: usize) {
        let mtu = self.description.mtu as usize;
        self.routes.sort_by_key(|it| native::payload_towards(it.to, it.mtu.min(mtu)) < payload);
    }

    pub fn claim(
        &mut self,
        claim: &Claim,
        met: Option<&Met>,
        now: Duration,
        system: &mut dyn System,
    ) {
        let Route { from, mac, .. } = self.route();
        let claim = Claim { ip: Some(from.into()), mac, met: met.cloned(), ..claim.clone() };
        self.stream = Some(system.claim(self.address, claim));
        (self.sent, self.is_admitted) = (Sent::default(), false);
        (self.sent.met, self.awaited_until) = (met.is_some(), Some(now + CLAIM_TIMEOUT));
        if self.withdrawn.take().is_some() {
            self.forget_place(system.paths());
        }
        self.absent.clear();
    }

    pub fn note_closed(&mut self, now: Duration) {
        (self.stream, self.awaited_until, self.inquiry_until) =
            (None, Some(now + RETURN_TIME), None);
        self.absent.clear();
    }

    pub fn note_admitted(&mut self, Admitted { key, sender }: Admitted, paths: &mut dyn Paths) {
        (self.awaited_until, self.is_admitted) = (None, true);
        if self.key != Some(key) {
            self.forget_place(paths);
            let (port, mtu) = (*switchml::PORTS.start(), self.description.mtu as usize);
            let target =
                Target { routes: self.routes.clone(), port, mtu, key, sender: sender as u8 };
            (self.key, self.reach) = (Some(key), self.is_daemon().then(|| Reach::new(target)));
        }
    }

    pub fn note_withdrawn(&mut self, withdrawn: Withdrawn, paths: &mut dyn Paths) {
        // Whatever place the rank had here, the daemon has none for it now.
        if !self.is_admitted {
            self.forget_place(paths);
        }
        (self.awaited_until, self.withdrawn) = (None, Some(withdrawn));
    }

    pub fn note_met(&mut self) {
        self.sent.met = true;
    }

    pub fn note_formed(&mut self, formed: Formed, config: &Config) -> Result<(), Error> {
        let offer = self.offer.as_ref().and_then(|offer| offer.as_ref().ok());
        if formed.host_of_rank.len() != config.ranks()
            || !offer.is_none_or(|offer| is_possible(&formed, offer, self.embeds))
        {
            return Err(another_job());
        }
        let sender = formed.host_of_rank[config.claim.rank as usize];
        self.reach.iter_mut().for_each(|reach| reach.target.sender = sender);
        self.formed = Some(formed);
        Ok(())
    }

    pub fn forget_place(&mut self, paths: &mut dyn Paths) {
        self.reach.take().into_iter().for_each(|reach| reach.close(paths));
        (self.key, self.offer, self.formed, self.sent.offer) = (None, None, None, None);
    }

    /// `needed` and `deadline` are as for [`Reach::poll`].
    pub fn poll(
        &mut self,
        needed: usize,
        deadline: Duration,
        now: Duration,
        system: &mut dyn System,
    ) {
        self.awaited_until.take_if(|until| now >= *until);
        if self.inquiry_until.take_if(|until| now >= *until || self.report.is_some()).is_some() {
            self.is_path_at_fault = self.report.is_some();
        }
        let Some(reach) = &mut self.reach else { return };
        let has_tried = reach.has_tried();
        reach.poll(needed, deadline, now, system.paths());
        if !has_tried && reach.is_blocked() {
            self.inquire(system);
            self.inquiry_until = Some(now + REPORT_TIMEOUT);
        }
    }

    pub fn next_tick(&self) -> Option<Duration> {
        [self.awaited_until, self.inquiry_until, self.reach.as_ref().and_then(Reach::next_tick)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn inquire(&mut self, system: &mut dyn System) {
        self.report = None;
        self.send(Step::Inquiry(Inquiry {}), system);
    }

    pub fn send(&self, step: Step, system: &mut dyn System) {
        self.stream.into_iter().for_each(|stream| system.send(stream, step.clone()));
    }

    /// Finds what this rank can do here, with IP packets of up to `most` bytes.
    pub fn prepare_offer(
        &mut self,
        most: usize,
        paths: &mut dyn Paths,
    ) -> Option<&Result<Offer, Error>> {
        let (route, key) = (self.route(), self.key.unwrap_or_default());
        let mtu = self.mtu()?.min(most);
        Some(self.offer.get_or_insert_with(|| paths.offer(&self.description, key, route, mtu)))
    }

    pub fn tell(&mut self, statement: &Statement, system: &mut dyn System) {
        let (Some(stream), offer) = (self.stream, self.offer.iter().flatten().next()) else {
            return;
        };
        statement.tell(offer, &mut self.sent, |step| system.send(stream, step));
    }

    pub fn is_daemon(&self) -> bool {
        !self.description.is_meeting_point
    }

    pub fn is_draining(&self) -> bool {
        self.withdrawn.as_ref().is_some_and(|it| it.is_draining)
    }

    pub fn route(&self) -> Route {
        self.reach.as_ref().map_or(self.routes[0], |reach| reach.target.routes[0])
    }

    /// The longest IP packet that this rank could offer, once that is known. It offers without an
    /// echo where there is no share, or where a job that has other shares can only meet.
    pub fn mtu(&self) -> Option<usize> {
        let is_answered = self.key.is_some() || self.withdrawn.is_some();
        let most = if self.is_daemon() { self.description.mtu as usize } else { usize::MAX };
        let is_blind = self.reach.is_none() || (self.embeds && self.is_path_at_fault);
        let unprobed = (is_answered && is_blind).then(|| self.route().mtu.min(most));
        self.reach.as_ref().and_then(Reach::mtu).or(unprobed).filter(|_| self.stream.is_some())
    }

    /// Whether it will soon be known if the place is of any use.
    pub fn is_unsettled(&self) -> bool {
        let is_probing = self.reach.as_ref().is_some_and(|reach| !reach.has_tried());
        is_probing || self.inquiry_until.is_some() || self.awaited_until.is_some()
    }

    /// Whether its stream has only just been lost, or is being replaced.
    pub fn may_return(&self) -> bool {
        self.formed.is_some() && self.awaited_until.is_some()
    }

    /// The job's key here, while nothing speaks against using the daemon's share.
    pub fn promising_key(&self) -> Option<u64> {
        let is_there = self.stream.is_some() || self.awaited_until.is_some();
        let is_reached =
            self.reach.as_ref().is_some_and(|it| !it.has_tried() || it.mtu().is_some());
        let is_offered = !matches!(self.offer, Some(Err(_)));
        self.key.filter(|_| is_there && is_reached && is_offered && self.withdrawn.is_none())
    }

    /// The daemon's share and its payload, if all ranks have offered and this one can use it.
    pub fn share(&self, agreement: &Agreement) -> Option<(Destination, u32)> {
        let (key, terms) = (self.promising_key()?, self.formed.as_ref()?.terms?);
        let (room, server) = (agreement.room_of(terms)?, Server::Daemon(self.description));
        let share = Destination {
            id: key,
            address: self.address,
            route: self.route(),
            key,
            terms,
            room,
            server,
        };
        Some((share, terms.payload))
    }

    /// Why this rank cannot use the daemon's share, if that is known.
    pub fn trouble(&self) -> Option<Miss> {
        let has_arrived = self.report.as_ref().map(|report| report.probes > 0);
        let blocked = self.reach.as_ref().and_then(|reach| reach.trouble(has_arrived));
        let blocked = blocked.filter(|_| self.inquiry_until.is_none());
        let is_outage =
            self.reach.as_ref().is_some_and(Reach::is_blocked) && !self.is_path_at_fault;
        let (kind, error) = match (&self.withdrawn, &self.offer) {
            (Some(withdrawn), _) => (MissKind::Busy, Error::Refused(printable(&withdrawn.reason))),
            (_, Some(Err(error))) => (MissKind::Refusing, error.clone()),
            _ if is_outage => (MissKind::Silent, blocked?),
            _ => (MissKind::Unfit, blocked?),
        };
        Some(Miss { kind, error })
    }
}

pub(super) fn another_job() -> Error {
    Error::Refused("it formed another job than this rank offered: start all ranks again".into())
}

fn routes(
    config: &Config,
    dialled: SocketAddr,
    description: &DescribeResponse,
    is_spare: bool,
    paths: &mut dyn Paths,
) -> Result<Vec<Route>, Error> {
    let dialled = dialled.ip().to_canonical();
    if description.is_meeting_point {
        // Rank 0 reaches all of its own addresses, and must not offer one that the others do not.
        let addresses =
            if is_spare || config.names.is_empty() { &config.rendezvous } else { &config.names };
        let has_choice = config.claim.rank == 0 && addresses.len() > 1 && !config.has_own_address;
        let to = if has_choice { Ipv4Addr::LOCALHOST.into() } else { dialled };
        return Ok(vec![paths.route(to, None)?]);
    }
    let ipv4 = Some(IpAddr::V4(description.ipv4.into())).filter(|ip| !ip.is_unspecified());
    let best = description.address.map(IpAddr::from);
    // The ICRC covers the addresses, so RoCE cannot cross NAT.
    let may_be_translated = description.is_called_on_address && !config.claim.roce;
    let mut addresses = Vec::new();
    for ip in [may_be_translated.then_some(dialled), best, ipv4].into_iter().flatten() {
        addresses.extend(Some(ip).filter(|ip| !addresses.contains(ip)));
    }
    let found: Vec<_> = addresses.iter().map(|&ip| paths.route(ip, Some(description))).collect();
    let routes: Vec<_> = found.iter().flatten().copied().collect();
    match found.into_iter().next() {
        _ if !routes.is_empty() => Ok(routes),
        Some(Err(error)) if dialled.is_ipv6() && addresses.iter().all(IpAddr::is_ipv4) => {
            Err(Error::Invalid(format!(
                "{error}. The daemon at {dialled} serves only IPv4: for IPv6, start it with \
                 --backend udp, and without an --ip of IPv4"
            )))
        }
        Some(Err(error)) => Err(error),
        _ => Err(Error::Refused("it has no address for packets".into())),
    }
}

fn is_possible(formed: &Formed, offer: &Offer, embeds: bool) -> bool {
    let (terms, most) = (formed.terms.unwrap_or_default(), offer.terms.unwrap_or_default());
    are_within(terms, most)
        && formed.hosts.len() <= MAX_WORKERS
        && formed.hosts.iter().all(|host| host.ports.len() >= terms.threads as usize)
        && (!embeds || formed.host_of_rank.iter().all(|&it| usize::from(it) < formed.hosts.len()))
}

/// Whether a rank that can do `most` can work with `terms`.
pub(super) fn are_within(terms: Terms, most: Terms) -> bool {
    (native::MIN_PAYLOAD as u32..=most.payload).contains(&terms.payload)
        && (terms.payload as usize).is_multiple_of(native::PAYLOAD_STEP)
        && (1..=MAX_SLOTS as u32).contains(&terms.window)
        && terms.slots <= MAX_SLOTS as u32
        && (1..=most.packets_per_message).contains(&terms.packets_per_message)
        && (1..=most.threads).contains(&terms.threads)
        && terms.lone_window.is_none_or(|window| window > 0 && most.lone_window.is_some())
}
