//! Joins a named job: claim a rank with each daemon, probe the paths, offer, and connect.

use std::{
    net::{SocketAddr, SocketAddrV4},
    sync::Arc,
};

use swml_proto::{Offer, Terms};
use swml_wire::{Transport, native, switchml};

use super::{
    Agreement, Joined, Services,
    embed::{Candidate, Role},
    path::Target,
    roce,
    session::{Daemon, Route, Session, keep_any},
    steering,
};
use crate::{
    Error, Options,
    datapath::{Probes, Sockets, UdpProbes},
    discovery::Found,
    embedded::{EmbeddedShare, Followers},
    engine::{Engine, NativeEngine, Path, Peers},
    interrupts::Interrupts,
    membership::{Duties, Memberships, Watcher},
    offer,
    protocol::native::{Exchange, Plan, Shares},
};

pub fn join(
    options: &Options,
    mut found: Vec<Found>,
    interrupts: &Arc<Interrupts>,
) -> Result<Joined, Error> {
    if options.transport == Transport::Roce {
        found.truncate(1);
        // If the switch does not serve RoCE, that is reported before a missing capability is.
        offer::Offer::new(options, found[0].switch.as_ref(), usize::MAX)?;
    }
    let controller = &found[0].controller;
    let mut memberships = Memberships::new(controller.runtime.clone());
    let mut session = Session {
        options,
        memberships: &mut memberships,
        interrupts,
        deadline: controller.deadline,
        departures: Vec::new(),
    };
    let outcome = session.claim(&found).and_then(|mut daemons| match options.transport {
        Transport::Udp => join_over_udp(&mut session, daemons),
        Transport::Roce => {
            let (engine, agreement) = roce::join(&mut session, daemons.remove(0))?;
            Ok(Member { engine, agreement, duties: Duties::default(), share: None })
        }
    });
    match outcome {
        Ok(Member { engine, agreement, duties, share }) => {
            // The watcher begins by telling the daemons their parts.
            interrupts.publish_split(engine.fractions());
            let watcher = Some(Watcher::start(memberships, duties, interrupts)?);
            Ok(Joined {
                engine,
                agreement,
                services: Services { _watcher: watcher, _share: share, meeting_point: None },
            })
        }
        Err(error) => {
            let error = error.diagnosed(None, || memberships.diagnosis());
            memberships.leave(&error.to_string());
            Err(error)
        }
    }
}

struct Member {
    engine: Box<dyn Engine>,
    agreement: Agreement,
    duties: Duties,
    share: Option<Arc<EmbeddedShare>>,
}

/// A share that this host can send to, before its sockets are connected.
pub struct Destination {
    /// A daemon's controller, or an embedded share's socket.
    pub name: SocketAddr,
    pub route: Route,
    pub port: u16,
    pub sockets: Sockets,
    pub key: u64,
    pub slots: usize,
    /// Whether this rank serves it.
    pub is_own: bool,
}

fn join_over_udp(session: &mut Session<'_>, daemons: Vec<Daemon>) -> Result<Member, Error> {
    let options = session.options;
    let (daemons, payload) = find_paths(session, daemons)?;
    let candidate = options.embed.then(|| Candidate::new(&daemons[0])).transpose()?;
    let switches = daemons.iter().filter(|daemon| !daemon.switch.is_meeting_point);
    let common = Offer {
        daemons: switches.map(|daemon| daemon.switch.instance).collect(),
        launch: fastrand::u64(..),
        secret: fastrand::u64(..),
        embedding: candidate.as_ref().map(|candidate| candidate.embedding),
        ..Offer::default()
    };
    let (mut offers, mut sockets) = (Vec::new(), Vec::new());
    for daemon in &daemons {
        let switch = Some(&daemon.switch).filter(|switch| !switch.is_meeting_point);
        let mut window = offer::window(options, switch, payload);
        sockets.push(Some(Sockets::bind(
            options,
            switch,
            daemon.routes[0].1.ip,
            payload,
            &mut window,
            &steered_ports(session, daemon),
        )?));
        let terms =
            Terms { payload: payload as u32, window: window as u32, packets_per_message: 1 };
        offers.push((daemon, Offer { terms: Some(terms), ..common.clone() }));
    }
    let settled = session.settle(&offers)?;

    let (first, formed) = (&daemons[settled[0].0], &settled[0].1);
    let mut destinations = Vec::new();
    for (index, formed) in
        settled.iter().filter(|(index, _)| !daemons[*index].switch.is_meeting_point)
    {
        destinations.push(Destination {
            name: daemons[*index].address,
            route: daemons[*index].routes[0].clone(),
            port: *switchml::PORTS.start(),
            sockets: sockets[*index].take().expect("each daemon has formed once"),
            key: daemons[*index].key,
            slots: formed.terms.unwrap_or_default().window as usize,
            is_own: false,
        });
    }
    let (role, embedded, payload) = match candidate {
        Some(candidate) => candidate.finish(session, first, formed)?,
        None => (
            Role::Leader(Followers::default(), None),
            Vec::new(),
            formed.terms.unwrap_or_default().payload as usize,
        ),
    };
    // One host has nothing to gain from the network.
    if formed.hosts.len() == 1 && !embedded.is_empty() {
        destinations.clear();
    }
    let (from_daemons, timeout) = (destinations.len(), options.call_timeout());
    destinations.extend(embedded);

    let portions = settled.iter().enumerate().filter(|_| options.rank == 0);
    let portions = portions
        .map(|(share, (index, _))| (daemons[*index].call, (share < from_daemons).then_some(share)));
    let mut duties = Duties { portions: portions.collect(), linger: None };
    let names = destinations.iter().enumerate().map(|(share, it)| (it.name, share >= from_daemons));
    let agreement = Agreement { payload, window: destinations[0].slots, shares: names.collect() };
    let (followers, share) = match role {
        Role::Leader(followers, share) => (followers, share.map(Arc::new)),
        Role::Follower(engine) => {
            let engine = Box::new(engine.with_shares(destinations.len()));
            return Ok(Member { engine, agreement, duties, share: None });
        }
    };
    duties.linger = share.as_ref().map(|_| timeout);

    let leaders: Vec<_> = formed.hosts.iter().map(|host| host.leader).collect();
    let (rank, workers) =
        (formed.host as u8, if options.embed { leaders.len() } else { options.workers });
    let (mut exchanges, mut paths) = (Vec::new(), Vec::new());
    for Destination { route: (ip, attachment), port, mut sockets, key, slots, is_own, .. } in
        destinations
    {
        sockets.connect(
            &attachment,
            SocketAddrV4::new(ip, port),
            native::HEADER_LEN + payload,
            slots,
        )?;
        exchanges.push(Exchange::new(
            Plan { key, rank, workers, payload, slots, run: sockets.run() },
            timeout,
        ));
        paths.push(share.clone().filter(|_| is_own).map_or(Path::Sockets(sockets), Path::Own));
    }
    let engine = NativeEngine::new(
        Shares::new(exchanges, from_daemons),
        paths,
        followers,
        Peers { shares: agreement.shares.clone(), leaders, own_share: share.clone() },
        timeout,
    )?;
    Ok(Member { engine: Box::new(engine), agreement, duties, share })
}

/// The `udp` back end needs no search, since it picks a core by the port itself.
fn steered_ports(session: &Session<'_>, daemon: &Daemon) -> Vec<Option<u16>> {
    let (ip, attachment) = &daemon.routes[0];
    let cores = if daemon.switch.raw_frames { daemon.switch.cores as usize } else { 1 };
    steering::search(cores, daemon.key, session.sender(), |attempt| {
        let switch = SocketAddrV4::new(*ip, *switchml::PORTS.start());
        let mut probes = UdpProbes::open(attachment, switch).ok()?;
        Some((probes.ends().0.port(), attempt.core_of(&mut probes)?))
    })
}

/// Returns the daemons whose echoes come back, each with only the route that works, and the
/// payload that reaches all of them.
fn find_paths(
    session: &mut Session<'_>,
    mut daemons: Vec<Daemon>,
) -> Result<(Vec<Daemon>, usize), Error> {
    let options = session.options;
    if daemons[0].switch.is_meeting_point {
        let mtu = daemons[0].routes[0].1.interface.mtu.min(swml_wire::MAX_MTU);
        return Ok((daemons, offer::native_payload(options, mtu, mtu)?));
    }
    let target = |daemon: &Daemon| {
        let open = |(ip, attachment): &Route| {
            UdpProbes::open(attachment, SocketAddrV4::new(*ip, *switchml::PORTS.start()))
        };
        let most = native::payload_within(daemon.switch.mtu as usize);
        let paths = daemon.routes.iter().map(open).collect::<Result<_, _>>()?;
        Ok(Target::new(
            paths,
            daemon.key,
            session.sender(),
            options.payload.map_or(most, |payload| payload.min(most)) + native::OVERHEAD,
        ))
    };
    let mut targets = daemons.iter().map(target).collect::<Result<Vec<_>, Error>>()?;
    session.probe(&mut targets)?;

    let (mut outcomes, mut payload) = (Vec::new(), usize::MAX);
    for (mut daemon, target) in daemons.drain(..).zip(&targets) {
        outcomes.push(match target.found() {
            Some((route, mtu)) => {
                payload =
                    payload.min(offer::native_payload(options, daemon.switch.mtu as usize, mtu)?);
                daemon.routes = vec![daemon.routes.swap_remove(route)];
                Ok(daemon)
            }
            None => Err(session.give_up_on(&daemon, target)?),
        });
    }
    Ok((keep_any(outcomes)?, payload))
}
