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
    Datagram, HeaderTemplate, MacAddr, Route, Transport, UdpPorts,
    roce::{self, Bth, DEFAULT_PARTITION, MASK_24, SwitchQpn},
};
use swml_worker_core::{
    Error, failed_to,
    tofino::{
        Exchange, Plan, Values,
        roce::{Connection, Queues, Registration},
    },
};

use super::{Controller, DataPath, arp, offer::Offer};
use crate::{
    options::Options,
    sys::routes::{self, Attachment},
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
    attachment: Attachment<Ipv4Addr>,
    rank: usize,
    lane: Lane,
    /// The lane works only while its port stays open.
    port: Port,
    /// The queue pairs, which exist once the rank has registered.
    queues: Option<Queues>,
    /// Other jobs on this host have the same QPNs, and only this key tells their replies apart.
    reply_partition: u16,
}

impl RocePath {
    pub fn open(
        options: &Options,
        switch: Option<&DescribeResponse>,
        attachment: Attachment<Ipv4Addr>,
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
        let (rank, reply_partition) = (options.rank, DEFAULT_PARTITION);
        Ok((Self { attachment, rank, lane, port, queues: None, reply_partition }, offer))
    }

    /// Makes up what this rank tells the switch about its queue pairs.
    pub fn registration(&self) -> Registration {
        Registration::new(self.rank, swml_io::random() as u32, swml_io::random() as u32 & MASK_24)
    }

    pub fn mtu(&self) -> usize {
        self.port.info.mtu
    }

    pub fn send_probe(&mut self, route: &Route, port: u16, probe: &[u8]) {
        let mut template = HeaderTemplate::new(route, Transport::Roce);
        let mut frame = vec![0; template.frame_len(roce::send::OVERHEAD + probe.len())];
        let ports = UdpPorts { source: port, destination: roce::PORT };
        let qpn = SwitchQpn { rank: self.rank as u8, queue: 0 }.number();
        roce::send::write(&mut template, ports, qpn, &mut frame, |body| {
            body.copy_from_slice(probe)
        });
        transmit(&mut *self.lane.transmitter, &frame);
        self.lane.transmitter.flush();
    }

    pub fn receive_echoes(&mut self, take: &mut dyn FnMut(&[u8])) {
        let Lane { receiver, transmitter } = &mut self.lane;
        receiver.receive(RING_SIZE, &mut |frame| {
            if let Some(reply) = arp::answer(&self.attachment, frame) {
                transmit(&mut **transmitter, &reply);
                transmitter.flush();
            } else if let Some((_, body)) = packet_in(frame) {
                take(body);
            }
        });
    }

    /// Gets ready for a job whose switch tells its queue pairs by their numbers alone.
    pub fn connect_to_named_job(
        &mut self,
        plan: Plan,
        route: Route,
        own: Registration,
        partition: u16,
        steered: &[Option<u16>],
    ) {
        let peers = (0..plan.channels as u16).map(|queue| Connection {
            qpn: SwitchQpn { rank: self.rank as u8, queue }.number(),
            psn: 0,
            partition,
        });
        self.queues = Some(Queues::new(plan, route, own, peers).with_ports(steered));
        self.reply_partition = partition;
    }

    pub fn route(&mut self, switch: Ipv4Addr, mac: MacAddr) -> Result<Route, Error> {
        Ok(Route {
            source_mac: self.attachment.interface.mac,
            destination_mac: self.next_hop(switch, mac)?,
            vlan: None,
            source_ip: self.attachment.ip,
            destination_ip: switch,
            dscp: 0,
        })
    }

    /// The MAC to send to: the switch's, or that of the router on the way.
    fn next_hop(&mut self, switch: Ipv4Addr, mac: MacAddr) -> Result<MacAddr, Error> {
        let (index, source) = (self.attachment.interface.index, self.attachment.source());
        if KernelRoute::find(switch.into(), source, None)
            .is_ok_and(|route| route.interface == index && route.router.is_none())
        {
            return Ok(mac);
        }
        let route = KernelRoute::find(switch.into(), source, Some(index));
        let name = self.attachment.interface.name.clone();
        let Some(router) = route.map_err(routes::no_route(switch.into()))?.router else {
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
        let own = self.registration();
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
        let route = self.route(switch.ipv4.into(), MacAddr::from_u64(switch.mac))?;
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

    fn poll(
        &mut self,
        exchange: &mut Exchange,
        values: &mut Values,
        now: Duration,
    ) -> Result<bool, Error> {
        let Some(queues) = &mut self.queues else { return Ok(false) };
        let Lane { receiver, transmitter } = &mut self.lane;
        let mut outcome = Ok(());
        let count = receiver.receive(BURST, &mut |frame| {
            if let Some(reply) = arp::answer(&self.attachment, frame) {
                transmit(&mut **transmitter, &reply);
            } else if outcome.is_ok()
                && packet_in(frame).is_some_and(|(bth, _)| bth.partition == self.reply_partition)
            {
                outcome = queues.read(exchange, frame, values, now);
            }
        });
        outcome.and_then(|()| exchange.tick(now))?;
        let mut is_open = true;
        while let Some(request) = exchange.next_request(values, now) {
            queues.write(exchange, &request, values, &mut |frame| {
                is_open = is_open && transmit(&mut **transmitter, frame);
            });
        }
        retry_briefly(|| !transmitter.flush());
        Ok(count > 0)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.lane.receiver.descriptors()
    }
}

fn packet_in(frame: &[u8]) -> Option<(Bth, &[u8])> {
    Bth::parse(Datagram::in_frame(frame).ok()?.payload).ok()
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
