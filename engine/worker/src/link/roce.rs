//! RoCEv2 on a packet socket, to a switch on the same Ethernet segment.

use std::{
    io,
    os::fd::BorrowedFd,
    time::{Duration, Instant},
};

use etherparse::{ArpOperation, ArpPacket, ArpPacketSlice, PacketBuilder};
use swml_io::{Backend, Filter, Lane, OpenError, Port, PortOptions, Transmitter};
use swml_proto::{DescribeResponse, RdmaSessionRequest};
use swml_wire::{
    Ethernet, MacAddr, Route,
    roce::{DEFAULT_PARTITION, MASK_24},
};

use super::Link;
use crate::{
    Error, Options,
    controller::Controller,
    error::failed_to,
    host::Attachment,
    offer::Offer,
    protocol::{
        Plan, Reducer, Values,
        roce::{Connection, Queues, Registration},
    },
};

/// The ring also gets the replies to other ranks on the same interface.
const RING_SIZE: usize = 4096;
const BURST: usize = 64;
/// A transmit ring that stays full for this long loses the frame, as a link that is down would.
const SEND_TIMEOUT: Duration = Duration::from_millis(10);

pub struct RoceLink {
    attachment: Attachment,
    rank: usize,
    lane: Lane,
    /// Keeps the port open.
    _port: Port,
    /// Set by registration.
    queues: Option<Queues>,
}

impl RoceLink {
    pub fn open(
        options: &Options,
        switch: Option<&DescribeResponse>,
        attachment: Attachment,
    ) -> Result<(Self, Offer), Error> {
        // A switch without RoCE is worth more to hear of than a missing capability.
        Offer::new(options, switch, usize::MAX)?;
        let mut port = swml_io::open(&PortOptions {
            backend: Backend::AfPacket,
            interface: attachment.interface.clone(),
            filter: Filter::OwnAddress { ip: attachment.ip, mac: attachment.mac },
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
}

impl Link for RoceLink {
    fn register(&mut self, controller: &Controller, session: u64, plan: Plan) -> Result<(), Error> {
        let own = Registration::new(self.rank, fastrand::u32(..), fastrand::u32(..=MASK_24));
        let switch = controller.rdma_session(RdmaSessionRequest {
            session_id: session as u32,
            mac: self.attachment.mac.to_u64(),
            ipv4: self.attachment.ip.into(),
            rkey: own.rkey,
            packet_size: plan.payload.code().into(),
            message_size: plan.block_bytes() as u32,
            qpns: (own.first_qpn..).take(plan.lanes).collect(),
            psns: vec![own.first_psn; plan.lanes],
            reorder_safe: true,
            own_partition: true,
            ..Default::default()
        })?;
        if switch.qpns.len() != plan.lanes || switch.psns.len() != plan.lanes {
            let (given, asked) = (switch.qpns.len(), plan.lanes);
            return Err(Error::Refused(format!("it gave {given} queue pairs for {asked}")));
        }
        let route = Route {
            source_mac: self.attachment.mac,
            destination_mac: MacAddr::from_u64(switch.mac),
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
        persist(|| !transmitter.flush());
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
            if let Some(reply) = answer_arp(&self.attachment, frame) {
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
    persist(|| {
        let queued = transmitter.reserve(frame.len()).map(|room| room.copy_from_slice(frame));
        if queued.is_none() {
            transmitter.flush();
        }
        queued.is_some()
    })
}

/// Tries until `attempt` succeeds or [`SEND_TIMEOUT`] has passed.
fn persist(mut attempt: impl FnMut() -> bool) -> bool {
    let mut started = None;
    while !attempt() {
        if started.get_or_insert_with(Instant::now).elapsed() > SEND_TIMEOUT {
            return false;
        }
        std::thread::yield_now();
    }
    true
}

/// The reply to `frame`, if it asks for an address that this rank alone has.
fn answer_arp(own: &Attachment, frame: &[u8]) -> Option<Vec<u8>> {
    let ethernet = Ethernet::parse(frame).ok()?;
    if own.is_kernel_address || ethernet.ether_type != Ethernet::ARP {
        return None;
    }
    let asked = ArpPacketSlice::from_slice(ethernet.payload).ok()?;
    if asked.operation() != ArpOperation::REQUEST || asked.target_protocol_addr() != own.ip.octets()
    {
        return None;
    }
    let reply = ArpPacket::new(
        asked.hw_addr_type(),
        asked.proto_addr_type(),
        ArpOperation::REPLY,
        &own.mac.0,
        &own.ip.octets(),
        asked.sender_hw_addr(),
        asked.sender_protocol_addr(),
    );
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(own.mac.0, ethernet.source.0)
        .arp(reply.ok()?)
        .write(&mut frame)
        .ok()?;
    Some(frame)
}
