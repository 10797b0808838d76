//! How ranks meet without a named job: they agree on a plan and register with the switch.
//!
//! The requests are the stock worker's, in its order, so that a Tofino's controller serves them.
//! Rank 0 registers first, since that replaces the job's previous launch, and the others follow it.
//! In between, each rank broadcasts its [`Offer`]. If another rank can do less than rank 0 assumed,
//! rank 0 registers again.

use std::{net::Ipv4Addr, sync::Arc};

use swml_proto::DescribeResponse;
use swml_wire::Transport;
use swml_worker_core::{
    Error,
    membership::{Agreement, Destination, Room, Route, Server},
};

use super::{Controller, DataPath, offer::Offer, roce::RocePath, role::TofinoSender, udp::UdpPath};
use crate::{
    options::Options,
    run::{Doorbell, Opened},
    sys::routes,
};

/// `switch` is the description that a daemon gives, and a Tofino does not.
pub fn set_up(
    options: &Options,
    controller: &Controller,
    switch: Option<&DescribeResponse>,
) -> Result<Opened, Error> {
    let why = match options.tofino_format {
        true => "this worker was told to use that format",
        false => "this switch has no other: use a swml daemon",
    };
    let named = options.chosen_job().map(|name| format!("named jobs, such as {name:?}"));
    let needs_shares = options.embed && !options.is_embed_optional;
    if let Some(lack) = named.or(needs_shares.then(|| "embedded shares".into())) {
        return Err(Error::Invalid(format!(
            "the Tofino's set-up has no {lack}; {why}, or do without"
        )));
    }
    // Embedded shares would have allowed more ranks.
    Options { embed: false, ..options.clone() }.check()?;

    let (path, route, offer) = register(options, controller, switch)?;
    let plan = offer.plan(options.workers);
    let (address, server) =
        (controller.address, Server::Daemon(switch.copied().unwrap_or_default()));
    let agreement = Arc::new(Agreement {
        payload: plan.payload.bytes(),
        threads: 1,
        most_threads: 1,
        shares: vec![Destination {
            id: 0,
            address,
            route,
            key: 0,
            terms: offer.into(),
            room: Room { slots: plan.window(), buffer: plan.window() },
            server,
        }],
        call_timeout: options.call_timeout(),
        tofino: Some(why),
        terms: offer.into(),
        ..Agreement::default()
    });
    let role = Box::new(TofinoSender::new(path, plan, options, switch));
    Ok(Opened { agreement, roles: vec![(role, Doorbell::new(None)?)] })
}

fn register(
    options: &Options,
    controller: &Controller,
    switch: Option<&DescribeResponse>,
) -> Result<(Box<dyn DataPath>, Route, Offer), Error> {
    let peer = switch.map_or(controller.address.ip(), |switch| Ipv4Addr::from(switch.ipv4).into());
    if let Some(DescribeResponse { ipv4: 0, address: Some(only), .. }) = switch {
        routes::require_ipv4((*only).into())?;
    }
    let attachment = options.ipv4_attachment(peer)?;
    // A Tofino names its address only to a rank that registers.
    let route = attachment.route(Ipv4Addr::from(switch.map_or(0, |switch| switch.ipv4)).into());
    let (mut path, offer): (Box<dyn DataPath>, _) = match options.transport {
        Transport::Udp => {
            let (path, offer) = UdpPath::open(options, switch, attachment, peer)?;
            (Box::new(path), offer)
        }
        Transport::Roce => {
            let (path, offer) = RocePath::open(options, switch, attachment)?;
            (Box::new(path), offer)
        }
    };

    // Rank 0 registers before it waits for anyone, so that the switch can name who is missing.
    let session = controller.broadcast(0, swml_io::random() >> 32)?;
    if options.rank == 0 {
        path.register(controller, session, offer.plan(options.workers))?;
    }
    controller.barrier()?;

    let offers: Vec<_> = (0..options.workers)
        .map(|rank| offer_of(rank, controller, offer))
        .collect::<Result<_, _>>()?;
    let shared = offers.iter().copied().fold(offer, Offer::shared_with);
    let plan = shared.plan(options.workers);
    if plan != offers[0].plan(options.workers) {
        if options.rank == 0 {
            path.register(controller, session, plan)?;
        }
        controller.barrier()?;
    }

    if options.rank != 0 {
        path.register(controller, session, plan)?;
    }
    controller.barrier()?;
    Ok((path, route, shared))
}

/// Takes part in the broadcast of the offer of `rank`, and returns that offer.
fn offer_of(rank: usize, controller: &Controller, own: Offer) -> Result<Offer, Error> {
    let mut number = controller.broadcast(rank, own.to_number())?;
    // If this rank got its session id from a rank 0 that has since died, the new rank 0's id
    // arrives here in place of an offer, and is skipped.
    while rank == 0 && u32::try_from(number).is_ok() {
        number = controller.broadcast(rank, own.to_number())?;
    }
    Offer::from_number(number).ok_or_else(|| {
        Error::Invalid(format!(
            "rank {rank} is out of step with this one: make sure that only one job uses the \
             controller's port, and start all ranks again"
        ))
    })
}
