//! RoCEv2 on a packet socket.

use std::{
    io,
    net::Ipv4Addr,
    os::fd::BorrowedFd,
    thread,
    time::{Duration, Instant},
};

use swml_io::{
    Backend, Filter, Lane, OpenError, Port, PortOptions, Transmitter, route::KernelRoute,
};
use swml_proto::{DescribeResponse, RdmaSessionRequest};
use swml_wire::{
    MacAddr, Route,
    roce::{DEFAULT_PARTITION, MASK_24},
};

use super::{DataPath, arp};
use crate::{
    Error, Options,
    controller::Controller,
    error::failed_to,
    host::{self, Attachment},
    offer::Offer,
    protocol::{
        Plan, Reducer, Values,
        roce::{Connection, Queues, Registration},
    },
};

/// The least size of the receive ring, which also gets the replies to other ranks on the same
/// interface.
const RING_SIZE: usize = 4096;
const BURST: usize = 64;
/// A transmit ring that stays full for this long loses the frame, as a link that is down would.
const SEND_TIMEOUT: Duration = Duration::from_millis(10);
const ARP_INTERVAL: Duration = Duration::from_millis(50);
/// ARP requests for a neighbour that must exist. Together they last as long as the kernel's do.
const ARP_TRIES: usize = 60;
/// ARP requests for the switch, when the routing table says that it is behind a router.
const BRIEF_ARP_TRIES: usize = 4;

pub struct RocePath {
    attachment: Attachment,
    rank: usize,
    lane: Lane,
    /// The lane works only while its port stays open.
    _port: Port,
    /// The queue pairs, which exist once the rank has registered.
    queues: Option<Queues>,
}

impl RocePath {
    pub fn open(
        options: &Options,
        switch: Option<&DescribeResponse>,
        attachment: Attachment,
    ) -> Result<(Self, Offer), Error> {
        // If the switch does not serve RoCE, that is reported before a missing capability is.
        Offer::new(options, switch, usize::MAX)?;
        let mut port = swml_io::open(&PortOptions {
            backend: Backend::AfPacket,
            interface: attachment.interface.name.clone(),
            filter: Filter::OwnAddress { ip: attachment.ip, mac: attachment.interface.mac },
            cores: vec![0],
            ring_size: options.window.unwrap_or(0).next_power_of_two().max(RING_SIZE),
            eal_args: Vec::new(),
        })
        .map_err(|error| match error {
            OpenError::Permission { .. } => Error::Invalid(
                "RoCE needs a packet socket: run as root, grant CAP_NET_RAW, or use UDP".into(),
            ),
            error => failed_to("open a port for RoCE")(io::Error::other(error)),
        })?;
        let offer = Offer::new(options, switch, port.info.mtu)?;
        let lane = port.lanes.remove(0);
        Ok((Self { attachment, rank: options.rank, lane, _port: port, queues: None }, offer))
    }

    /// The MAC to send to: the switch's, or that of the router on the way.
    fn next_hop(&mut self, switch: Ipv4Addr, mac: MacAddr) -> Result<MacAddr, Error> {
        let (index, source) = (self.attachment.interface.index, self.attachment.source());
        if KernelRoute::find(switch, source, None)
            .is_ok_and(|route| route.interface == index && route.router.is_none())
        {
            return Ok(mac);
        }
        let route = KernelRoute::find(switch, source, Some(index));
        let name = self.attachment.interface.name.clone();
        let Some(router) = route.map_err(host::no_route(switch))?.router else {
            return self.resolve(switch, ARP_TRIES).map(|_| mac).ok_or_else(|| {
                Error::Invalid(format!(
                    "the switch at {switch} does not answer ARP on {name}, which has no route to it \
                     through an IPv4 router: name the interface that leads to the switch, or add \
                     such a route"
                ))
            });
        };
        // The host need not know the subnet of a rank that has an address of its own.
        if self.resolve(switch, BRIEF_ARP_TRIES) == Some(mac) {
            return Ok(mac);
        }
        self.resolve(router, ARP_TRIES).ok_or_else(|| {
            Error::Invalid(format!(
                "the router at {router} does not answer ARP on {name}: correct the route to the \
                 switch at {switch}, or name the interface that leads there"
            ))
        })
    }

    fn resolve(&mut self, wanted: Ipv4Addr, tries: usize) -> Option<MacAddr> {
        let Lane { receiver, transmitter } = &mut self.lane;
        let request = arp::request(&self.attachment, wanted);
        (0..tries).find_map(|_| {
            transmit(&mut **transmitter, &request);
            transmitter.flush();
            thread::sleep(ARP_INTERVAL);
            let mut mac = None;
            receiver
                .receive(RING_SIZE, &mut |frame| mac = mac.or(arp::mac_in_reply(frame, wanted)));
            mac
        })
    }
}

impl DataPath for RocePath {
    fn register(&mut self, controller: &Controller, session: u64, plan: Plan) -> Result<(), Error> {
        let own = Registration::new(self.rank, fastrand::u32(..), fastrand::u32(..=MASK_24));
        let switch = controller.rdma_session(RdmaSessionRequest {
            session_id: session as u32,
            mac: self.attachment.interface.mac.to_u64(),
            ipv4: self.attachment.ip.into(),
            rkey: own.rkey,
            packet_size: plan.payload.code().into(),
            message_size: plan.block_bytes() as u32,
            qpns: (own.first_qpn..).take(plan.channels).collect(),
            psns: vec![own.first_psn; plan.channels],
            reorder_safe: true,
            own_partition: true,
            ..Default::default()
        })?;
        if switch.qpns.len() != plan.channels || switch.psns.len() != plan.channels {
            let (given, asked) = (switch.qpns.len(), plan.channels);
            return Err(Error::Refused(format!("it gave {given} queue pairs for {asked}")));
        }
        let route = Route {
            source_mac: self.attachment.interface.mac,
            destination_mac: self.next_hop(switch.ipv4.into(), MacAddr::from_u64(switch.mac))?,
            vlan: None,
            source_ip: self.attachment.ip,
            destination_ip: switch.ipv4.into(),
            dscp: 0,
        };
        let partition =
            if switch.partition == 0 { DEFAULT_PARTITION } else { switch.partition as u16 };
        let peers = switch.qpns.iter().zip(switch.psns).map(|(&qpn, psn)| Connection {
            qpn,
            psn,
            partition,
        });
        self.queues = Some(Queues::new(plan, route, own, peers));
        Ok(())
    }

    fn send(&mut self, reducer: &mut Reducer, values: &Values, now: Duration) -> Result<(), Error> {
        let Some(queues) = &mut self.queues else { return Ok(()) };
        let transmitter = &mut *self.lane.transmitter;
        let mut is_open = true;
        while let Some(request) = reducer.next_request(values, now) {
            queues.write(reducer, &request, values, &mut |frame| {
                is_open = is_open && transmit(transmitter, frame);
            });
        }
        retry_briefly(|| !transmitter.flush());
        Ok(())
    }

    fn receive(
        &mut self,
        reducer: &mut Reducer,
        values: &mut Values,
        now: Duration,
    ) -> Result<bool, Error> {
        let Some(queues) = &mut self.queues else { return Ok(false) };
        let Lane { receiver, transmitter } = &mut self.lane;
        let mut outcome = Ok(());
        let count = receiver.receive(BURST, &mut |frame| {
            if let Some(reply) = arp::answer(&self.attachment, frame) {
                transmit(&mut **transmitter, &reply);
            } else if outcome.is_ok() {
                outcome = queues.read(reducer, frame, values, now);
            }
        });
        outcome.map(|()| count > 0)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.lane.receiver.descriptors()
    }
}

/// Queues a frame, and returns whether there was room.
fn transmit(transmitter: &mut dyn Transmitter, frame: &[u8]) -> bool {
    retry_briefly(|| {
        let queued = transmitter.reserve(frame.len()).map(|room| room.copy_from_slice(frame));
        if queued.is_none() {
            transmitter.flush();
        }
        queued.is_some()
    })
}

/// Tries until `attempt` succeeds or [`SEND_TIMEOUT`] has passed.
fn retry_briefly(mut attempt: impl FnMut() -> bool) -> bool {
    let mut started = None;
    while !attempt() {
        if started.get_or_insert_with(Instant::now).elapsed() > SEND_TIMEOUT {
            return false;
        }
        thread::yield_now();
    }
    true
}
