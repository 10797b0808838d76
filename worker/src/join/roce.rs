//! Joins a named job whose packets are RoCE's.

use swml_proto::Formed;
use swml_wire::{Transport, roce::SOURCE_PORTS};

use super::{
    Agreement,
    path::Target,
    session::{Daemon, Session},
    steering, tofino,
};
use crate::{
    Error,
    datapath::RocePath,
    engine::{Engine, TofinoEngine},
    offer::Offer,
};

pub fn join(
    session: &mut Session<'_>,
    mut daemon: Daemon,
) -> Result<(Box<dyn Engine>, Agreement), Error> {
    let (options, switch) = (session.options, daemon.switch);
    let (_, attachment) = daemon.routes.remove(0);
    let (mut path, most) = RocePath::open(options, Some(&switch), attachment)?;
    let probes = path.probes(&switch)?;
    let (route, most) = (probes.route, most.payload.bytes() + Transport::Roce.overhead());
    let mut target = [Target::new(vec![probes], daemon.key, session.sender(), most)];
    session.probe(&mut target)?;
    let Some((_, mtu)) = target[0].found() else {
        return Err(session.give_up_on(&daemon, &target[0])?);
    };

    let mut probes = path.probes_on(route);
    let steered =
        steering::search(switch.cores as usize, daemon.key, session.sender(), |attempt| {
            probes.port = fastrand::u16(SOURCE_PORTS);
            Some((probes.port, attempt.core_of(&mut probes)?))
        });

    let own = path.registration();
    let offer = swml_proto::Offer {
        terms: Some(Offer::new(options, Some(&switch), mtu)?.into()),
        rkey: own.rkey,
        first_qpn: own.first_qpn,
        first_psn: own.first_psn,
        ..Default::default()
    };
    let (_, Formed { terms, partition, .. }) = session.settle(&[(&daemon, offer)])?.remove(0);
    let agreed = terms.and_then(Offer::from_terms);
    let agreed =
        agreed.ok_or_else(|| Error::Refused("it settled on packets that RoCE lacks".into()))?;
    let plan = agreed.plan(options.workers);
    path.connect_to_named_job(plan, route, own, partition as u16, &steered);
    let reducer = tofino::reducer(options, Some(&switch), plan);
    let engine = TofinoEngine::new(Box::new(path), reducer, "RoCE has no other: use UDP");
    Ok((Box::new(engine), tofino::agreement(plan, daemon.address)))
}
