//! Reads datagrams, and shows them to the pipeline as frames by writing headers in front of them.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use swml_wire::{Burst, HeaderTemplate, MacAddr, Route, Transport, UdpPorts};

use super::{
    Bound, LaneSockets, Shared,
    turns::{MAX_READY, Turns},
};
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
    turns: Turns,
    /// How many messages to ask for. Long ones are read singly, and summed while they are in the
    /// cache.
    batch: usize,
}

impl UdpReceiver {
    pub(super) fn new(sockets: Arc<LaneSockets>, shared: Arc<Shared>, max_frame: usize) -> Self {
        let reader = GroReader::new(BATCH, MAX_MESSAGE_LEN);
        let (pending, turns) = (Vec::with_capacity(BATCH), Turns::new());
        Self { sockets, shared, max_frame, reader, pending, turns, batch: BATCH }
    }

    /// Reads from the next socket, and returns whether there is any use in going on.
    fn refill(&mut self) -> bool {
        let Some(position) = self.turns.next(&self.sockets, &self.shared.tx.lost) else {
            return false;
        };
        let Bound { socket, address } = &self.sockets.all[position];
        let count = self.reader.read(socket, self.batch).unwrap_or(0);
        for message in (0..count).rev().map(|index| self.reader.message(index)) {
            self.batch = if message.bytes.len() > MAX_MESSAGE_LEN / 4 { 1 } else { BATCH };
            let template = self.template_for(&message, *address);
            let ports = UdpPorts { source: message.source.port(), destination: address.port() };
            self.pending.push(Pending { message, template, ports });
        }
        count > 0 || self.turns.has_ready()
    }

    /// A socket does not tell a sender's MAC, so it gets a locally administered one from its IP.
    fn template_for(&self, message: &Message, socket: SocketAddr) -> HeaderTemplate {
        let (source_ip, called) = (message.source.ip(), message.called.unwrap_or(socket.ip()));
        let (last_bits, destination_ip) = match source_ip {
            // A socket for both versions may not have said what was called.
            IpAddr::V4(ip) if called.is_ipv6() => (ip.to_bits(), Ipv4Addr::UNSPECIFIED.into()),
            IpAddr::V4(ip) => (ip.to_bits(), called),
            IpAddr::V6(ip) => (ip.to_bits() as u32, called),
        };
        let route = Route {
            source_mac: MacAddr::from_u64(0x02 << 40 | u64::from(last_bits)),
            destination_mac: MacAddr::from_u64(self.shared.mac.load(Relaxed)),
            vlan: None,
            source_ip,
            destination_ip,
            dscp: message.dscp,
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
                if reads <= MAX_READY && self.refill() {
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
            let headers_len = template.frame_len(0);
            if headers_len + len > self.max_frame {
                self.shared.too_long.add(datagrams);
            } else {
                // The headers overwrite the end of the previous segment, which has been delivered.
                let (bytes, payload_len) =
                    (&mut self.reader.buffer[start - headers_len..], len.max(MIN_PAYLOAD));
                let frame = &mut bytes[..headers_len + payload_len];
                let mut first_bytes = [0; MIN_PAYLOAD];
                first_bytes.copy_from_slice(&frame[headers_len..][..MIN_PAYLOAD]);
                template.write(*ports, frame)[..MIN_PAYLOAD].copy_from_slice(&first_bytes);
                let bytes = &mut bytes[..headers_len + datagrams * payload_len];
                deliver(Burst::Merged { bytes, headers_len, payload_len });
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
