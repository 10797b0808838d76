//! The job's embedded shares. Each leader starts its own, and probes all of them.

use std::{net::SocketAddr, time::Duration};

use swml_proto::Host;
use swml_wire::native;

use super::{
    Agreement, Config, Destination, Paths, Route, Server, System,
    controllers::Controllers,
    joining::locate,
    reach::{Reach, Target},
};
use crate::Error;

#[derive(Default)]
pub(super) struct Embedding {
    /// Each host's share. A follower sends to none, and so probes none.
    shares: Vec<(Destination, Option<Reach>)>,
    /// Whether hosts send parts, whose marks need room in the payload.
    pub is_in_parts: bool,
    /// The job's secret and its count of ranks, if this rank serves a share.
    served: Option<(u64, usize)>,
}

impl Embedding {
    /// `home` is the route by which this rank has offered to be reached.
    pub fn start(
        config: &Config,
        agreement: &Agreement,
        (hosts, secret): (&[Host], u64),
        home: Route,
        controllers: &Controllers,
        system: &mut dyn System,
    ) -> Result<Self, Error> {
        let (terms, room) = (agreement.terms, agreement.embedded_room());
        let job = agreement.embedded_job(secret, config.ranks());
        let (key, is_leader) = (job.key.unwrap_or_default(), agreement.place == 0);
        if is_leader {
            system.serve(&job, agreement.threads)?;
        }
        let share = |(id, host): (u64, &Host)| {
            let to = locate(host.location, controllers);
            // If there is no route, probing finds that out.
            let needs_own = home.from.is_loopback() || home.from.is_ipv4() != to.is_ipv4();
            let own = needs_own.then(|| system.paths().route(to, None).ok());
            let route = own.flatten().unwrap_or(Route { to, ..home });
            let ports: Vec<_> = host.ports.iter().map(|&port| port as u16).collect();
            let (address, mtu) =
                (SocketAddr::from((to, ports[0])), agreement.payload + native::overhead(to));
            let target =
                Target { routes: vec![route], port: ports[0], mtu, key, sender: agreement.sender };
            let server = Server::Embedded { ports, is_own: host.leader == config.claim.rank };
            (
                Destination { id, address, route, key, terms, room, server },
                is_leader.then(|| Reach::new(target)),
            )
        };
        Ok(Self {
            shares: (0..).zip(hosts).map(share).collect(),
            is_in_parts: job.ranks_in_parts.is_some(),
            served: is_leader.then_some((secret, config.ranks())),
        })
    }

    /// Starts a share for each of the threads of `next` that has none yet.
    pub fn serve(&self, next: &Agreement, system: &mut dyn System) -> Result<(), Error> {
        let Some((secret, ranks)) = self.served else { return Ok(()) };
        // A share outlasts its epoch, and its thread's slots end latest when that is the last thread.
        (1..=next.threads)
            .filter_map(|count| next.with_threads(count))
            .try_for_each(|it| system.serve(&it.embedded_job(secret, ranks), it.threads))
    }

    pub fn reaches(&mut self) -> impl Iterator<Item = (u64, &mut Reach)> {
        self.shares.iter_mut().filter_map(|(share, reach)| Some((share.id, reach.as_mut()?)))
    }

    /// `needed` and `deadline` are as for [`Reach::poll`].
    pub fn poll(
        &mut self,
        needed: usize,
        deadline: Duration,
        now: Duration,
        paths: &mut dyn Paths,
    ) {
        self.reaches().for_each(|(_, reach)| reach.poll(needed, deadline, now, paths));
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.probed().filter_map(Reach::next_tick).min()
    }

    pub fn is_unsettled(&self) -> bool {
        !self.probed().all(Reach::has_tried)
    }

    /// What blocks the first share that is missed.
    pub fn trouble(&self) -> Option<Error> {
        self.probed().find_map(|reach| reach.trouble(None))
    }

    fn probed(&self) -> impl Iterator<Item = &Reach> {
        self.shares.iter().filter_map(|(_, reach)| reach.as_ref())
    }

    pub fn all(&self) -> impl Iterator<Item = &Destination> {
        self.shares.iter().map(|(share, _)| share)
    }

    /// What to do about shares that some host cannot reach, if their versions of IP differ.
    pub fn advice(&self) -> Option<&'static str> {
        let has = |is_ipv4| self.all().any(|share| share.address.is_ipv4() == is_ipv4);
        (has(true) && has(false)).then_some(
            "the hosts meet over IPv4 and IPv6, so give all ranks an address of the same version",
        )
    }

    /// The shares that this rank can use, each with the largest payload that it takes.
    pub fn usable(&self) -> impl Iterator<Item = (Destination, u32)> {
        self.shares.iter().filter_map(|(share, reach)| {
            let payload = match reach {
                Some(reach) => native::payload_towards(share.route.to, reach.mtu()?),
                None => native::MAX_PAYLOAD,
            };
            Some((share.clone(), payload.max(native::MIN_PAYLOAD) as u32))
        })
    }
}
