use std::{mem::offset_of, net::Ipv4Addr, ops::Range, os::fd::AsRawFd, sync::Arc};

use libc::{iovec, mmsghdr, sockaddr_in};
use nix::{
    errno::Errno,
    sys::socket::{getsockopt, sockopt},
};
use rustc_hash::{FxBuildHasher, FxHashMap};
use swml_wire::{Datagram, UdpPorts, switchml::PORTS};

use super::{LaneSockets, SegmentSize};
use crate::{
    Transmitter,
    sys::{Counter, Plain},
};

const MAX_FRAMES: usize = 2048;
const ARENA_LEN: usize = 2 << 20;
/// What every kernel with GSO accepts in one message.
const MAX_SEGMENTS: usize = 64;
const MAX_MESSAGE_LEN: usize = u16::MAX as usize - Datagram::HEADERS_LEN;
const MESSAGES_PER_CALL: usize = 64;

type Flow = (Ipv4Addr, UdpPorts);

/// Payloads of one flow and one length, which leave as one GSO message.
struct Train {
    destination: sockaddr_in,
    segment: SegmentSize<u16>,
    /// The position of the socket that has the source port.
    socket: usize,
    /// Its unsent payloads in `parts`. While trains form, only the length counts.
    parts: Range<usize>,
    /// GSO has refused it, so its payloads leave one by one.
    is_split: bool,
}

/// Frames collect in an arena. A flush sorts their payloads into trains, without copying them.
pub struct UdpTransmitter {
    sockets: Arc<LaneSockets>,
    arena: Box<[u8]>,
    frames: Vec<Range<usize>>,
    /// The train that each flow's next payload may join.
    open_trains: FxHashMap<Flow, usize>,
    /// Each payload in order of queueing, with its train.
    payloads: Vec<(usize, iovec)>,
    /// The payloads, train by train.
    parts: Vec<iovec>,
    trains: Vec<Train>,
    next_train: usize,
    headers: Vec<mmsghdr>,
    max_segments: usize,
    refused: Counter,
}

// SAFETY: the raw pointers lead only into heap memory that the transmitter owns.
unsafe impl Send for UdpTransmitter {}

impl UdpTransmitter {
    pub(super) fn new(sockets: Arc<LaneSockets>, refused: Counter) -> Self {
        // A kernel without GSO would ignore the segment size, and send a train as one datagram.
        let has_gso = getsockopt(&sockets.by_port[0], sockopt::UdpGsoSegment).is_ok();
        Self {
            sockets,
            arena: vec![0; ARENA_LEN].into(),
            frames: Vec::with_capacity(MAX_FRAMES),
            open_trains: FxHashMap::with_capacity_and_hasher(MAX_FRAMES, FxBuildHasher),
            payloads: Vec::with_capacity(MAX_FRAMES),
            parts: Vec::with_capacity(MAX_FRAMES),
            trains: Vec::with_capacity(MAX_FRAMES),
            next_train: 0,
            headers: Vec::with_capacity(MESSAGES_PER_CALL),
            max_segments: if has_gso { MAX_SEGMENTS } else { 1 },
            refused,
        }
    }

    fn form_trains(&mut self) {
        for frame in self.frames.drain(..) {
            let datagram = Datagram::in_frame(&self.arena[frame]).ok();
            let Some(datagram) = datagram.filter(|d| PORTS.contains(&d.ports.source)) else {
                self.refused.add(1);
                continue;
            };
            let (flow, len) = ((datagram.destination, datagram.ports), datagram.payload.len());
            let has_room = |train: &Train| {
                let count = train.parts.end + 1;
                usize::from(train.segment.size) == len
                    && count <= self.max_segments
                    && (1..=MAX_MESSAGE_LEN).contains(&(count * len))
            };
            let open = self.open_trains.entry(flow).or_insert(usize::MAX);
            if !self.trains.get(*open).is_some_and(has_room) {
                *open = self.trains.len();
                self.trains.push(Train::new(flow, len));
            }
            self.trains[*open].parts.end += 1;
            let part =
                iovec { iov_base: datagram.payload.as_ptr().cast_mut().cast(), iov_len: len };
            self.payloads.push((*open, part));
        }
        self.open_trains.clear();

        // A counting sort, which keeps each train in order.
        let mut start = 0;
        for train in &mut self.trains {
            start += std::mem::replace(&mut train.parts, start..start).end;
        }
        self.parts.clear();
        self.parts.extend(self.payloads.iter().map(|&(_, part)| part));
        for (train, part) in self.payloads.drain(..) {
            let parts = &mut self.trains[train].parts;
            self.parts[parts.end] = part;
            parts.end += 1;
        }
    }

    /// Offers the kernel the next trains that share a socket, and returns how many messages it took.
    fn send(&mut self) -> Result<usize, Errno> {
        let trains = &self.trains[self.next_train..];
        let (socket, limit) =
            (trains[0].socket, if trains[0].is_split { 1 } else { MESSAGES_PER_CALL });
        let batch = trains.iter().take(limit).take_while(|train| train.socket == socket);
        self.headers.clear();
        self.headers.extend(batch.map(|train| train.message(&self.parts)));
        let socket = self.sockets.by_port[socket].as_raw_fd();
        // SAFETY: the headers point into `trains`, `parts` and `arena`, which the kernel only reads.
        let sent = unsafe {
            libc::sendmmsg(socket, self.headers.as_mut_ptr(), self.headers.len() as _, 0)
        };
        Errno::result(sent).map(|sent| sent as usize)
    }

    /// Steps past the next message, and returns how many frames it had.
    fn advance(&mut self) -> usize {
        let train = &mut self.trains[self.next_train];
        let frames = train.message_parts().len();
        train.parts.start += frames;
        self.next_train += usize::from(train.parts.is_empty());
        frames
    }
}

impl Transmitter for UdpTransmitter {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        let start = self.frames.last().map_or(0, |frame| frame.end.next_multiple_of(64));
        if !self.trains.is_empty() || self.frames.len() == MAX_FRAMES {
            return None;
        }
        let frame = self.arena.get_mut(start..start + len)?;
        self.frames.push(start..start + len);
        Some(frame)
    }

    fn flush(&mut self) -> bool {
        if !self.frames.is_empty() {
            self.form_trains();
        }
        while self.next_train < self.trains.len() {
            let is_merged = self.trains[self.next_train].message_parts().len() > 1;
            match self.send() {
                Ok(sent) => (0..sent).for_each(|_| _ = self.advance()),
                Err(Errno::EAGAIN) => return true,
                // The device cannot segment.
                Err(Errno::EIO) if is_merged => {
                    self.max_segments = 1;
                    self.trains[self.next_train].is_split = true;
                }
                // The path to this worker has a smaller MTU.
                Err(Errno::EINVAL | Errno::EMSGSIZE) if is_merged => {
                    self.trains[self.next_train].is_split = true;
                }
                Err(_) => {
                    let frames = self.advance();
                    self.refused.add(frames);
                }
            }
        }
        self.trains.clear();
        self.next_train = 0;
        false
    }
}

impl Train {
    fn new((ip, ports): Flow, payload_len: usize) -> Self {
        let mut segment = SegmentSize { size: payload_len as u16, ..Plain::zeroed() };
        segment.header.cmsg_level = libc::SOL_UDP;
        segment.header.cmsg_type = libc::UDP_SEGMENT;
        segment.header.cmsg_len = (offset_of!(SegmentSize<u16>, size) + size_of::<u16>()) as _;
        let destination = sockaddr_in {
            sin_family: libc::AF_INET as _,
            sin_port: ports.destination.to_be(),
            sin_addr: libc::in_addr { s_addr: ip.to_bits().to_be() },
            sin_zero: [0; 8],
        };
        let socket = usize::from(ports.source - PORTS.start());
        Self { destination, segment, socket, parts: 0..0, is_split: false }
    }

    fn message_parts(&self) -> Range<usize> {
        if self.is_split { self.parts.start..self.parts.start + 1 } else { self.parts.clone() }
    }

    fn message(&self, parts: &[iovec]) -> mmsghdr {
        let parts = &parts[self.message_parts()];
        let mut message = mmsghdr::zeroed();
        let header = &mut message.msg_hdr;
        header.msg_name = (&raw const self.destination).cast_mut().cast();
        header.msg_namelen = size_of::<sockaddr_in>() as _;
        header.msg_iov = parts.as_ptr().cast_mut();
        header.msg_iovlen = parts.len() as _;
        if parts.len() > 1 {
            header.msg_control = (&raw const self.segment).cast_mut().cast();
            header.msg_controllen = size_of_val(&self.segment) as _;
        }
        message
    }
}
