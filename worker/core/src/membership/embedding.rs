//! Once a job that embeds shares has formed, its leaders start theirs and probe the others', and
//! all ranks learn which of them every host reaches.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use swml_proto::{Formed, Host, Reach, join_step::Step};
use swml_wire::native;
use tracing::warn;

use super::{
    Agreement, Config, Destination, Event, Paths, Route, Server, System,
    controllers::Controller,
    probing::{Probing, Target},
};
use crate::Error;

pub(super) struct Embedding {
    agreement: Agreement,
    /// Each host's share.
    shares: Vec<Destination>,
    is_in_parts: bool,
    /// It is there until the rank has said what it reaches. A follower has no targets.
    probing: Option<Probing>,
    /// What blocks the first share that is missed.
    trouble: Option<String>,
}

impl Embedding {
    /// `first` is the controller through which the ranks agree.
    pub fn start(
        config: &Config,
        agreement: Agreement,
        formed: &Formed,
        first: &Controller,
        now: Duration,
        system: &mut dyn System,
    ) -> Result<Self, Error> {
        let (slots, job) = agreement.embedded_job(formed, config.claim.num_workers as usize);
        let key = job.key.unwrap_or_default();
        let destination = |host: &Host| {
            let ports: Vec<_> = host.ports.iter().map(|&port| port as u16).collect();
            let route = route_to(host.ipv4.into(), first.routes[0], system.paths());
            let address = SocketAddr::from((route.to, ports[0]));
            let server = Server::Embedded { ports, is_own: host.leader == config.claim.rank };
            Destination { address, route, key, slots, server }
        };
        let shares: Vec<_> = formed.hosts.iter().map(destination).collect();
        let (mut targets, mut trouble) = (Vec::new(), None);
        if agreement.place == 0 {
            system.serve(&job, agreement.threads)?;
            for Destination { address, route, .. } in &shares {
                let mtu = agreement.payload + native::OVERHEAD;
                let path = system.paths().open(*route, address.port(), mtu);
                let path = path.map_err(|error| _ = trouble.get_or_insert(error.to_string()));
                targets.push(Target::new(path.into_iter().collect(), key, agreement.sender));
            }
        }
        let probing = Some(Probing::new(targets, now, config.deadline));
        Ok(Self { agreement, shares, is_in_parts: job.ranks_in_parts.is_some(), probing, trouble })
    }

    pub fn handle(&mut self, event: Event) {
        if let (Some(probing), Event::Echo(path, datagram)) = (&mut self.probing, event) {
            probing.handle(path, &datagram);
        }
    }

    pub fn poll(
        &mut self,
        first: &Controller,
        now: Duration,
        system: &mut dyn System,
    ) -> Result<Option<Agreement>, Error> {
        if let Some(probing) = self.probing.take_if(|probing| probing.poll(now, system.paths())) {
            let (hosts, payload) = (vec![true; self.shares.len()], self.agreement.payload as u32);
            let mut reach = Reach { hosts, payload };
            for (target, is_reached) in probing.targets.iter().zip(&mut reach.hosts) {
                if let Some((_, mtu)) = target.found() {
                    reach.payload = reach.payload.min(native::payload_within(mtu) as u32);
                } else {
                    *is_reached = false;
                    self.trouble.get_or_insert_with(|| target.explain(None, system.paths()));
                }
            }
            system.send(first.stream, Step::Reach(reach));
        }
        match (&first.heard.agreed, first.heard.departures.first()) {
            (Some(agreed), _) => self.finish(agreed).map(Some),
            // A rank that this controller sees leave before the agreement has not taken part in it.
            (None, Some((departure, _))) => Err(departure.clone()),
            (None, None) => Ok(None),
        }
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.probing.as_ref().map(Probing::next_tick)
    }

    fn finish(&mut self, agreed: &Reach) -> Result<Agreement, Error> {
        let mut agreement = std::mem::take(&mut self.agreement);
        // One host has nothing to gain from the network.
        if agreed.hosts == [true] {
            agreement.shares.clear();
        }
        let shares = self.shares.drain(..).zip(&agreement.leaders);
        for ((share, rank), is_reached) in shares.zip(&agreed.hosts) {
            let at = share.address;
            match is_reached {
                true => agreement.shares.push(share),
                false => warn!("the share of rank {rank} is left out: not every host reaches {at}"),
            }
        }
        if agreement.shares.is_empty() {
            let general =
                "no host's share is reached by all others: let UDP pass between the hosts";
            return Err(Error::PathBlocked(self.trouble.take().unwrap_or(general.into())));
        }
        let payload = (agreed.payload as usize).clamp(native::MIN_PAYLOAD, agreement.payload);
        agreement.payload =
            if self.is_in_parts { native::payload_beside_marks(payload) } else { payload };
        Ok(agreement)
    }
}

/// A rank on the controller's own host offers loopback, as it cannot know how the others reach it.
fn route_to(share: Ipv4Addr, controller: Route, paths: &mut dyn Paths) -> Route {
    let to = match share {
        _ if !share.is_loopback() => share,
        _ if controller.to.is_loopback() => Ipv4Addr::LOCALHOST,
        _ => controller.to,
    };
    // If there is no route, probing finds that out.
    let own = controller.from.is_loopback().then(|| paths.route(to, None).ok());
    own.flatten().unwrap_or(Route { to, ..controller })
}
