//! Blocks as RDMA WRITE messages in Ethernet frames. A channel is a queue pair.

use std::time::Duration;

use swml_wire::{
    Datagram, HeaderTemplate, Route, Transport, UdpPorts, icrc,
    roce::{self, Bth, Immediate, Reth, Write, opcode},
};

use super::{Exchange, Plan, Request, Tag, Values};
use crate::Error;

/// What a rank tells the switch about its queue pairs.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    /// The number of the first queue pair. The others are numbered consecutively.
    pub first_qpn: u32,
    /// The PSN that each queue pair expects first.
    pub first_psn: u32,
    pub rkey: u32,
}

impl Registration {
    /// Ranks get separate QPNs, so that they can share an address.
    pub fn new(rank: usize, rkey: u32, first_psn: u32) -> Self {
        Self { first_qpn: (rank as u32) << 16 | 0x8000, first_psn, rkey }
    }
}

/// The switch's end of a queue pair, and the next PSN to send to it.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub qpn: u32,
    pub psn: u32,
    /// The partition key that requests carry.
    pub partition: u16,
}

/// All queue pairs of a rank.
pub struct Queues {
    plan: Plan,
    route: Route,
    template: HeaderTemplate,
    own: Registration,
    queues: Vec<Queue>,
    frame: Vec<u8>,
}

struct Queue {
    peer: Connection,
    source_port: u16,
    expected_psn: u32,
    /// The sums of the message that is arriving. It is empty between messages, and after a gap.
    message: Vec<u8>,
    /// The round of the newest message that began to arrive.
    round: Option<Tag>,
    /// Whether the last slot of that round is known to be complete, and so all of its slots.
    is_complete: bool,
}

impl Queues {
    pub fn new(
        plan: Plan,
        route: Route,
        own: Registration,
        peers: impl Iterator<Item = Connection>,
    ) -> Self {
        // Queue pairs send from ports of their own, so that RSS spreads them.
        let queue = |(peer, source_port)| Queue {
            peer,
            source_port,
            expected_psn: own.first_psn,
            message: Vec::with_capacity(plan.block_bytes()),
            round: None,
            is_complete: false,
        };
        let template = HeaderTemplate::new(&route, Transport::Roce);
        Self {
            plan,
            route,
            template,
            own,
            queues: peers.zip(roce::SOURCE_PORTS).map(queue).collect(),
            frame: Vec::new(),
        }
    }

    /// `by_core` has a port that leads to each core of the switch. They own the queues in turn.
    pub fn with_ports(mut self, by_core: &[Option<u16>]) -> Self {
        for (queue, port) in self.queues.iter_mut().zip(by_core.iter().cycle()) {
            queue.source_port = port.unwrap_or(queue.source_port);
        }
        self
    }

    /// Calls `send` with each frame of a request.
    pub fn write(
        &mut self,
        exchange: &Exchange,
        request: &Request,
        values: &Values,
        send: &mut dyn FnMut(&[u8]),
    ) {
        let Request { channel, tag, exponents, .. } = *request;
        let packets = self.plan.packets_per_message;
        let reth = self.reth(tag, Reth::pool_key((channel * packets) as u16, tag.set));
        let immediate = Immediate { message_id: tag.tsi as u16, exponents };
        let Queue { peer, source_port, .. } = &mut self.queues[channel];
        let ports = UdpPorts { source: *source_port, destination: roce::PORT };
        for packet in 0..request.packets {
            let is_last = packet + 1 == packets;
            let write = Write {
                reth: (packet == 0).then_some(reth),
                is_last,
                immediate: is_last.then_some(immediate),
            };
            let len = self.template.frame_len(write.payload_len(self.plan.payload.bytes()));
            self.frame.resize(len, 0);
            let payload = self.template.write(ports, &mut self.frame);
            exchange.write(request, packet, values, write.write(peer.qpn, peer.psn, payload));
            Bth::set_partition(payload, peer.partition);
            icrc::seal(&mut self.frame[self.template.link_len()..]);
            peer.psn = roce::next_psn(peer.psn);
            send(&self.frame);
        }
    }

    /// Takes in any frame that the port received.
    pub fn read(
        &mut self,
        exchange: &mut Exchange,
        frame: &[u8],
        values: &mut Values,
        now: Duration,
    ) -> Result<(), Error> {
        let Some((channel, datagram)) = self.addressee(frame) else { return Ok(()) };
        let Some(write) = self.append(exchange, channel, &datagram) else {
            if let Some(Immediate { message_id, .. }) = immediate_of(&datagram) {
                exchange.schedule().on_stray_result(channel, message_id, now);
            }
            exchange.ignore_reply();
            return Ok(());
        };
        if write.reth.is_some() {
            exchange.schedule().on_first_packet(channel, now);
        }
        let Some(immediate) = write.immediate else { return Ok(()) };

        // Only PSNs say where a MIDDLE belongs. When this rank sends a message again, the copies
        // that answer it can interleave with results that another rank's packets complete: FIRST,
        // third, second, LAST, without a gap. That cannot happen once every slot is complete.
        let queue = &mut self.queues[channel];
        let may_be_shuffled = self.plan.packets_per_message > 2
            && exchange.schedule().whole_attempts(channel) > 1
            && !queue.is_complete;
        let outcome = if may_be_shuffled {
            exchange.schedule().resend(channel);
            Ok(())
        } else {
            exchange.accept(channel, immediate.exponents, &queue.message, values, now)
        };
        queue.is_complete = true;
        queue.message.clear();
        outcome
    }

    /// The switch copies the address into its reply, so the address is used to name the round.
    fn reth(&self, tag: Tag, rkey: u32) -> Reth {
        let address = u64::from(tag.call) << 32 | u64::from(tag.tsi);
        Reth { address, rkey, length: self.plan.block_bytes() as u32 }
    }

    /// Returns the channel of a reply to this rank. CNPs are ignored, since the window follows
    /// losses.
    fn addressee<'a>(&self, frame: &'a [u8]) -> Option<(usize, Datagram<'a>)> {
        let datagram = Datagram::in_frame(frame).ok()?;
        let (bth, _) = Bth::parse(datagram.payload).ok()?;
        let channel = bth.qpn.wrapping_sub(self.own.first_qpn) as usize;
        let is_ours = datagram.source == self.route.destination_ip
            && datagram.destination == self.route.source_ip
            && datagram.ports.destination == roce::PORT
            && bth.opcode != opcode::CNP
            && channel < self.queues.len();
        is_ours.then_some((channel, datagram))
    }

    /// Adds a packet to its channel's message, if it continues or begins the awaited one. If the
    /// headers that are returned have an immediate, the message is whole.
    fn append(
        &mut self,
        exchange: &Exchange,
        channel: usize,
        datagram: &Datagram,
    ) -> Option<Write> {
        let (bth, body) = Bth::parse(datagram.payload).ok()?;
        let (write, sums) = Write::parse(bth.opcode, body).ok()?;
        let awaited = exchange.awaited(channel).map(|tag| (tag, self.reth(tag, self.own.rkey)));
        let queue = &mut self.queues[channel];
        let gap = roce::psn_distance(bth.psn, queue.expected_psn);
        if gap < 0 || sums.len() != self.plan.payload.bytes() || !icrc::is_valid(datagram.packet) {
            return None;
        }
        queue.expected_psn = roce::next_psn(bth.psn);
        if gap > 0 || write.reth.is_some() {
            queue.message.clear();
        }

        let (tag, reth) = awaited?;
        if write.reth == Some(reth) && queue.round != Some(tag) {
            (queue.round, queue.is_complete) = (Some(tag), false);
        }
        let is_in_place = write.reth.map_or(!queue.message.is_empty(), |first| first == reth);
        let fills_message = queue.message.len() + sums.len() == self.plan.block_bytes();
        let ends_rightly = match write.immediate {
            Some(immediate) => fills_message && immediate.message_id == tag.tsi as u16,
            None => !fills_message && !write.is_last,
        };
        if !(is_in_place && ends_rightly) {
            // PSNs rise, so a LAST after the round's FIRST is the round's, even after a gap.
            queue.is_complete |= write.is_last && queue.round == Some(tag);
            queue.message.clear();
            return None;
        }
        queue.message.extend_from_slice(sums);
        Some(write)
    }
}

fn immediate_of(datagram: &Datagram) -> Option<Immediate> {
    let (bth, body) = Bth::parse(datagram.payload).ok()?;
    Write::parse(bth.opcode, body).ok()?.0.immediate
}
