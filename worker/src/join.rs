//! Set-up: the stock worker's calls in the stock worker's order, with an agreement in the middle.

use std::net::Ipv4Addr;

use swml_proto::DescribeResponse;
use swml_wire::Transport;

use crate::{
    Error, Options,
    controller::Controller,
    host::Attachment,
    link::{Link, RoceLink, UdpLink},
    offer::Offer,
    protocol::Plan,
};

pub fn join(
    options: &Options,
    controller: &Controller,
    switch: Option<&DescribeResponse>,
) -> Result<(Box<dyn Link>, Plan), Error> {
    let peer = switch.map_or(controller.address.ip(), |switch| Ipv4Addr::from(switch.ipv4).into());
    let attachment = Attachment::find(options, peer)?;
    let (mut link, offer): (Box<dyn Link>, _) = match options.transport {
        Transport::Udp => {
            let (link, offer) = UdpLink::open(options, switch, attachment, peer)?;
            (Box::new(link), offer)
        }
        Transport::Roce => {
            let (link, offer) = RoceLink::open(options, switch, attachment)?;
            (Box::new(link), offer)
        }
    };

    // Rank 0 registers before it waits for anyone, so that the switch can name who is missing.
    let session = controller.broadcast(0, fastrand::u32(..).into())?;
    if options.rank == 0 {
        link.register(controller, session, offer.plan(options.workers))?;
    }
    controller.barrier()?;

    let offers: Vec<_> = (0..options.workers)
        .map(|rank| offer_of(rank, controller, offer))
        .collect::<Result<_, _>>()?;
    let plan = offers.iter().copied().fold(offer, Offer::shared_with).plan(options.workers);
    if plan != offers[0].plan(options.workers) {
        if options.rank == 0 {
            link.register(controller, session, plan)?;
        }
        controller.barrier()?;
    }

    if options.rank != 0 {
        link.register(controller, session, plan)?;
    }
    controller.barrier()?;
    Ok((link, plan))
}

fn offer_of(rank: usize, controller: &Controller, own: Offer) -> Result<Offer, Error> {
    let mut number = controller.broadcast(rank, own.to_number())?;
    // This rank began with a rank 0 that has since died, and is still owed its successor's session id.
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
