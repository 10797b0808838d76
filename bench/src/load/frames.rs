//! The generator on a raw port.

use anyhow::Result;
use swml_io::Lane;
use swml_wire::{
    Datagram, HeaderTemplate, PayloadSize, Route, Transport, UdpPorts, icrc,
    roce::{self, Bth, Immediate, Reth, SwitchQpn, Write},
    switchml,
};

use super::{DataPath, Format, Job, Packet, job::FIRST_QPN};

/// A rank sends from this port plus the rank. The switch's RoCE replies come from the same port.
const FIRST_PORT: u16 = 0x8000;
const BURST: usize = 256;

/// Writes requests as frames, and reads replies. A RoCE message is one packet, so each slot has its
/// own queue pair.
#[derive(Clone, Copy)]
pub struct Framing {
    template: HeaderTemplate,
    transport: Transport,
    format: Format,
}

impl Framing {
    pub fn new(route: &Route, transport: Transport, size: PayloadSize) -> Self {
        Self::with_format(route, transport, Format::Tofino(size))
    }

    fn with_format(route: &Route, transport: Transport, format: Format) -> Self {
        Self { template: HeaderTemplate::new(route, transport), transport, format }
    }

    /// Returns the UDP port of each rank.
    pub fn ports(workers: u8) -> Vec<u16> {
        (FIRST_PORT..).take(workers.into()).collect()
    }

    pub fn frame_len(&self) -> usize {
        match self.transport {
            Transport::Udp => self.template.frame_len(self.format.datagram_len()),
            Transport::Roce => self.template.link_len() + roce::OVERHEAD + self.format.payload(),
        }
    }

    /// Only RoCE has a `psn`.
    pub fn write(
        &mut self,
        packet: Packet,
        psn: u32,
        frame: &mut [u8],
        fill: impl FnOnce(&mut [u8]),
    ) {
        let Packet { rank, slot, round } = packet;
        let ports = |destination| UdpPorts { source: FIRST_PORT + u16::from(rank), destination };
        if self.transport == Transport::Udp {
            let payload = self.template.write(ports(*switchml::PORTS.start()), frame);
            return self.format.write(packet, payload, fill);
        }
        let reth = Reth {
            address: 0,
            rkey: Reth::pool_key(slot, round as u8 & 1),
            length: self.format.payload() as u32,
        };
        let immediate = Immediate { message_id: round as u16, exponents: [0; 2] };
        let write = Write { reth: Some(reth), is_last: true, immediate: Some(immediate) };
        let qpn = SwitchQpn { rank, queue: slot }.number();
        fill(write.write(qpn, psn, self.template.write(ports(roce::PORT), frame)));
        icrc::seal(&mut frame[self.template.link_len()..]);
    }

    /// Reads a reply, or an echoed UDP request.
    pub fn parse<'a>(&self, frame: &'a [u8]) -> Option<(Packet, &'a [u8])> {
        let Datagram { ports, payload, packet, .. } = Datagram::in_frame(frame).ok()?;
        let rank_of = |port: u16| u8::try_from(port.checked_sub(FIRST_PORT)?).ok();
        let rank = rank_of(ports.destination).or(rank_of(ports.source))?;
        if self.transport == Transport::Udp {
            return self.format.parse(rank, payload);
        }
        let (bth, body) = Bth::parse(payload).ok().filter(|_| icrc::is_valid(packet))?;
        let (write, values) = Write::parse(bth.opcode, body).ok()?;
        let slot = bth.qpn.checked_sub(FIRST_QPN)? as u16;
        Some((Packet { rank, slot, round: write.immediate?.message_id.into() }, values))
    }
}

pub struct Frames {
    pub lane: Lane,
    framing: Framing,
    /// The next PSN, by rank and slot. As from a NIC, a retransmission takes a new one.
    psns: Vec<Vec<u32>>,
}

impl Frames {
    pub fn new(lane: Lane, route: &Route, job: &Job) -> Self {
        let psns = vec![vec![0; job.slots.into()]; job.workers.into()];
        Self { lane, framing: Framing::with_format(route, job.transport, job.format), psns }
    }
}

impl DataPath for Frames {
    /// A packet that finds the port full is lost, and sent again later.
    fn send(&mut self, packet: Packet, fill: impl FnOnce(&mut [u8])) {
        let transmitter = &mut self.lane.transmitter;
        for _ in 0..2 {
            if let Some(frame) = transmitter.reserve(self.framing.frame_len()) {
                let next = &mut self.psns[usize::from(packet.rank)][usize::from(packet.slot)];
                let psn = std::mem::replace(next, roce::next_psn(*next));
                return self.framing.write(packet, psn, frame, fill);
            }
            transmitter.flush();
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.lane.transmitter.flush();
        Ok(())
    }

    fn receive(&mut self, mut deliver: impl FnMut(Packet, &[u8])) -> usize {
        self.lane.receiver.receive(BURST, &mut |frame| {
            if let Some((packet, values)) = self.framing.parse(frame) {
                deliver(packet, values);
            }
        })
    }
}
