//! Reads datagrams, and shows them to the pipeline as frames by writing headers in front of them.

use std::{
    net::Ipv4Addr,
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use nix::sys::epoll::{EpollEvent, EpollFlags, EpollTimeout};
use swml_wire::{Burst, HeaderTemplate, MacAddr, Route, Transport, UdpPorts, switchml::PORTS};

use super::{HEADERS_LEN, LaneSockets, PORT_COUNT, Shared};
use crate::{
    Receiver,
    gso::{GroReader, MAX_MESSAGE_LEN, Message},
};

/// The most messages that one system call reads.
const BATCH: usize = 8;
/// A [`HeaderTemplate`] needs a payload of this length, so shorter ones are padded to it.
const MIN_PAYLOAD: usize = 4;

/// What is left to deliver of a message, and the headers for its frames.
struct Pending {
    message: Message,
    template: HeaderTemplate,
    ports: UdpPorts,
}

pub struct UdpReceiver {
    sockets: Arc<LaneSockets>,
    shared: Arc<Shared>,
    max_frame: usize,
    reader: GroReader,
    /// What has been read but not delivered, the oldest last.
    pending: Vec<Pending>,
    /// Sockets that epoll named and that have not had their turn.
    ready: Vec<usize>,
    /// How many messages to ask for. Long ones are read singly, and summed while they are in the
    /// cache.
    batch: usize,
}

impl UdpReceiver {
    pub(super) fn new(sockets: Arc<LaneSockets>, shared: Arc<Shared>, max_frame: usize) -> Self {
        let reader = GroReader::new(BATCH, MAX_MESSAGE_LEN);
        let (pending, ready) = (Vec::with_capacity(BATCH), Vec::with_capacity(PORT_COUNT));
        Self { sockets, shared, max_frame, reader, pending, ready, batch: BATCH }
    }

    /// Reads from the next socket that has anything, and returns whether there was one.
    fn refill(&mut self) -> bool {
        if self.ready.is_empty() {
            let mut events = [EpollEvent::empty(); PORT_COUNT];
            let count = self.sockets.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            for event in &events[..count] {
                let position = event.data() as usize;
                if event.events().contains(EpollFlags::EPOLLERR) {
                    self.shared.tx.lost.add(self.sockets.take_errors(position));
                }
                self.ready.push(position);
            }
        }
        self.ready.pop().map(|position| self.read(position)).is_some()
    }

    fn read(&mut self, position: usize) {
        let count = self.reader.read(&self.sockets.by_port[position], self.batch).unwrap_or(0);
        for message in (0..count).rev().map(|index| self.reader.message(index)) {
            self.batch = if message.bytes.len() > MAX_MESSAGE_LEN / 4 { 1 } else { BATCH };
            let template = self.template_from(*message.source.ip(), message.dscp);
            let destination = PORTS.start() + position as u16;
            let ports = UdpPorts { source: message.source.port(), destination };
            self.pending.push(Pending { message, template, ports });
        }
    }

    /// A socket does not tell a sender's MAC, so it gets a locally administered one from its IP.
    fn template_from(&self, source_ip: Ipv4Addr, dscp: u8) -> HeaderTemplate {
        let route = Route {
            source_mac: MacAddr::from_u64(0x02 << 40 | u64::from(source_ip.to_bits())),
            destination_mac: MacAddr::from_u64(self.shared.mac.load(Relaxed)),
            vlan: None,
            source_ip,
            destination_ip: self.shared.ip.load(Relaxed).into(),
            dscp,
        };
        HeaderTemplate::new(&route, Transport::Udp)
    }
}

impl Receiver for UdpReceiver {
    fn receive_bursts(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize {
        let mut count = 0;
        let mut reads = 0;
        while count < limit {
            let Some(Pending { message, template, ports }) = self.pending.last_mut() else {
                reads += 1;
                if reads <= PORT_COUNT && self.refill() {
                    continue;
                }
                break;
            };
            let (start, rest) = (message.bytes.start, message.bytes.len());
            // A message that does not fit this burst waits for the next, or its replies would leave
            // in two batches.
            if count > 0 && rest > (limit - count).saturating_mul(message.segment_len) {
                break;
            }
            let len = message.segment_len.min(rest);
            let datagrams = if len < MIN_PAYLOAD { 1 } else { (rest / len).min(limit - count) };
            if HEADERS_LEN + len > self.max_frame {
                self.shared.too_long.add(datagrams);
            } else {
                // The headers overwrite the end of the previous segment, which has been delivered.
                let (bytes, payload_len) =
                    (&mut self.reader.buffer[start - HEADERS_LEN..], len.max(MIN_PAYLOAD));
                let frame = &mut bytes[..HEADERS_LEN + payload_len];
                let mut first_bytes = [0; MIN_PAYLOAD];
                first_bytes.copy_from_slice(&frame[HEADERS_LEN..][..MIN_PAYLOAD]);
                template.write(*ports, frame)[..MIN_PAYLOAD].copy_from_slice(&first_bytes);
                let bytes = &mut bytes[..HEADERS_LEN + datagrams * payload_len];
                deliver(Burst::Merged { bytes, headers_len: HEADERS_LEN, payload_len });
                count += datagrams;
            }
            message.bytes.start += datagrams * len;
            if message.bytes.is_empty() {
                self.pending.pop();
            }
        }
        count
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.sockets.epoll.0.as_fd()]
    }
}
