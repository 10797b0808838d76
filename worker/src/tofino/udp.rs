//! The Tofino's format over UDP sockets.

use std::{
    net::{IpAddr, Ipv4Addr},
    os::fd::BorrowedFd,
    time::Duration,
};

use swml_proto::{DescribeResponse, UdpSessionRequest};
use swml_wire::switchml;
use swml_worker_core::{
    Error,
    tofino::{Exchange, Plan, Values, udp},
};

use super::{Controller, DataPath, offer::Offer};
use crate::{
    options::Options,
    sys::routes::{self, Attachment},
    transport::Sockets,
};

pub struct UdpPath {
    attachment: Attachment<Ipv4Addr>,
    sockets: Sockets,
}

impl UdpPath {
    pub fn open(
        options: &Options,
        switch: Option<&DescribeResponse>,
        attachment: Attachment<Ipv4Addr>,
        peer: IpAddr,
    ) -> Result<(Self, Offer), Error> {
        let peer = if peer.is_ipv4() { peer } else { attachment.ip.into() };
        let mtu = swml_io::gso::route_mtu(routes::route_to(peer, attachment.source())?, peer);
        let mtu = mtu.unwrap_or(attachment.interface.mtu);
        let mut offer = Offer::new(options, switch, mtu)?;
        let payload = offer.payload.bytes();
        let mut slots = 0..offer.window;
        let sockets =
            Sockets::bind(options, switch, attachment.ip.into(), payload, &mut slots, vec![])?;
        offer.window = slots.len();
        // A wrong route is best found before registering replaces the job. A Tofino names its
        // address only then.
        if switch.is_some() {
            attachment.egress(peer)?;
        }
        Ok((Self { attachment, sockets }, offer))
    }
}

impl DataPath for UdpPath {
    fn register(&mut self, controller: &Controller, session: u64, plan: Plan) -> Result<(), Error> {
        let switch = controller.udp_session(UdpSessionRequest {
            session_id: session,
            mac: self.attachment.interface.mac.to_u64(),
            ipv4: self.attachment.ip.into(),
            packet_size: plan.payload.code().into(),
            source_ports: self.sockets.ports()?.into_iter().map(u32::from).collect(),
            reorder_safe: true,
            ..Default::default()
        })?;
        let switch = (Ipv4Addr::from(switch.ipv4), *switchml::PORTS.start()).into();
        let len = udp::datagram_len(plan.payload);
        self.sockets.connect(&self.attachment, switch, len, plan.channels)
    }

    fn poll(
        &mut self,
        exchange: &mut Exchange,
        values: &mut Values,
        now: Duration,
    ) -> Result<bool, Error> {
        let has_received = self.sockets.receive(|reply| udp::read(exchange, reply, values, now))?;
        exchange.tick(now)?;
        let len = udp::datagram_len(exchange.plan().payload);
        while let Some(request) = exchange.next_request(values, now) {
            udp::write(exchange, &request, values, self.sockets.append(request.channel, len)?);
        }
        self.sockets.flush().map(|()| has_received)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.sockets.descriptors().collect()
    }
}
