use std::{
    mem,
    net::Ipv4Addr,
    ops::Range,
    os::fd::AsRawFd,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use libc::{iovec, mmsghdr, sockaddr_in};
use nix::{
    errno::Errno,
    sys::socket::{getsockopt, sockopt},
};
use rustc_hash::{FxBuildHasher, FxHashMap};
use swml_wire::{Datagram, MAX_WORKERS, UdpPorts, switchml::PORTS};

use super::{ControlMessage, HEADERS_LEN, LaneSockets, Shared};
use crate::{Transmitter, TxProgress, sys::Plain};

const MAX_TRAINS: usize = 2 * MAX_WORKERS;
/// What every kernel with GSO accepts in one message.
const MAX_SEGMENTS: usize = 64;
const MAX_TRAIN_LEN: usize = u16::MAX as usize - Datagram::HEADERS_LEN;
/// Not a power of two, so that trains do not all start in the same cache set.
const TRAIN_STRIDE: usize = (64 << 10) + 17 * 64;

/// The destination, the ports and the DSCP.
type Flow = (Ipv4Addr, UdpPorts, u8);

/// A message takes the part of these that it needs.
#[repr(C)]
struct Controls {
    tos: ControlMessage<i32>,
    segment: ControlMessage<u16>,
}

/// Payloads of one flow and one length, back to back, which leave as one GSO message.
struct Train {
    flow: Flow,
    destination: sockaddr_in,
    controls: Controls,
    /// The position of the socket that has the source port.
    socket: usize,
    /// Its unsent bytes in the arena.
    bytes: Range<usize>,
    /// The longest that `bytes` may grow.
    capacity: usize,
    /// The train that got a payload right after this one last did.
    successor: usize,
    /// GSO is not to be had, so its payloads leave one by one.
    is_split: bool,
}

/// The kernel gathers scattered payloads slowly, so each train is kept in one piece. A frame's flow
/// is known only once it is written, but results go round the workers in turn. So a frame is
/// written at the end of the train that probably comes next, and moves if that guess was wrong.
pub struct UdpTransmitter {
    sockets: Arc<LaneSockets>,
    /// Room for a frame whose train cannot be guessed, and then the trains.
    arena: Box<[u8]>,
    /// The frame that is being written, if there is one.
    reserved: Option<Range<usize>>,
    /// The end of the previous payload, which that frame's headers cover for now.
    covered: [u8; HEADERS_LEN],
    /// The train that the last payload joined.
    latest: usize,
    /// The train that the reserved frame was placed in, if any has that number.
    guess: usize,
    trains: Vec<Train>,
    /// The train that each flow's next payload may join.
    open_trains: FxHashMap<Flow, usize>,
    next_train: usize,
    /// The socket was full, so the trains must leave before any more form.
    is_blocked: bool,
    parts: Vec<iovec>,
    headers: Vec<mmsghdr>,
    has_gso: bool,
    /// The next message has failed once, perhaps for an earlier one's error.
    is_retrying: bool,
    sent: u64,
    shared: Arc<Shared>,
}

// SAFETY: `parts` and `headers` hold raw pointers, but are written afresh before each use.
unsafe impl Send for UdpTransmitter {}

impl UdpTransmitter {
    pub(super) fn new(sockets: Arc<LaneSockets>, shared: Arc<Shared>) -> Self {
        Self {
            // A kernel without GSO would ignore the segment size, and send a train as one datagram.
            has_gso: getsockopt(&sockets.by_port[0], sockopt::UdpGsoSegment).is_ok(),
            sockets,
            arena: vec![0; (1 + MAX_TRAINS) * TRAIN_STRIDE].into(),
            reserved: None,
            covered: [0; HEADERS_LEN],
            latest: 0,
            guess: usize::MAX,
            trains: Vec::with_capacity(MAX_TRAINS),
            open_trains: FxHashMap::with_capacity_and_hasher(MAX_TRAINS, FxBuildHasher),
            next_train: 0,
            is_blocked: false,
            parts: Vec::with_capacity(MAX_TRAINS),
            headers: Vec::with_capacity(MAX_TRAINS),
            is_retrying: false,
            sent: 0,
            shared,
        }
    }

    /// Adds the payload of the frame that has been written to its flow's train.
    #[inline]
    fn board(&mut self) {
        let Some(frame) = self.reserved.take() else { return };
        let datagram = Datagram::in_frame(&self.arena[frame.clone()]).ok();
        let is_sendable = |d: &Datagram| PORTS.contains(&d.ports.source) && !d.payload.is_empty();
        let passenger = datagram.filter(is_sendable).map(|datagram| {
            let Datagram { destination, ports, payload, .. } = datagram;
            (
                (destination, ports, datagram.dscp()),
                payload.as_ptr().addr() - self.arena.as_ptr().addr(),
                payload.len(),
            )
        });
        self.arena[frame.start..][..HEADERS_LEN].copy_from_slice(&self.covered);
        let Some((flow, start, len)) = passenger else { return self.shared.tx.lost.add(1) };

        if let Some(train) = self.trains.get_mut(self.guess)
            && (train.flow, train.bytes.end, train.segment_len()) == (flow, start, len)
        {
            self.latest = self.guess;
            return train.bytes.end += len;
        }
        let open = self.open_trains.entry(flow).or_insert(usize::MAX);
        if !self.trains.get(*open).is_some_and(|train| train.accepts(len)) {
            // A later payload must not join it, and so overtake this one.
            self.trains.get_mut(*open).into_iter().for_each(|full| full.capacity = 0);
            *open = self.trains.len();
            let train = Train::new(flow, len, (1 + *open) * TRAIN_STRIDE);
            self.trains.push(Train { is_split: !self.has_gso, ..train });
        }
        self.trains[mem::replace(&mut self.latest, *open)].successor = *open;
        let bytes = &mut self.trains[*open].bytes;
        if start != bytes.end {
            self.arena.copy_within(start..start + len, bytes.end);
        }
        bytes.end += len;
    }

    /// Offers the kernel the next messages that share a socket, and returns how many it took.
    fn send(&mut self) -> Result<usize, Errno> {
        let socket = self.trains[self.next_train].socket;
        let batch =
            self.trains[self.next_train..].iter().take_while(|train| train.socket == socket);
        let messages = batch.flat_map(|train| train.messages().map(move |bytes| (train, bytes)));
        self.parts.clear();
        self.headers.clear();
        for (train, bytes) in messages.take(MAX_TRAINS) {
            let iov_base = self.arena[bytes.clone()].as_ptr().cast_mut().cast();
            self.parts.push(iovec { iov_base, iov_len: bytes.len() });
            self.headers.push(train.header(bytes.len()));
        }
        for (header, part) in self.headers.iter_mut().zip(&mut self.parts) {
            header.msg_hdr.msg_iov = part;
        }
        let (socket, count) = (self.sockets.by_port[socket].as_raw_fd(), self.headers.len());
        // SAFETY: the headers point into `trains`, `parts` and `arena`, which the kernel only reads.
        let sent = unsafe { libc::sendmmsg(socket, self.headers.as_mut_ptr(), count as _, 0) };
        Errno::result(sent).map(|sent| sent as usize)
    }

    /// Steps past the next message, and returns how many frames it had.
    fn advance(&mut self) -> usize {
        let train = &mut self.trains[self.next_train];
        let len = train.message_len();
        train.bytes.start += len;
        self.next_train += usize::from(train.bytes.is_empty());
        self.is_retrying = false;
        len / train.segment_len()
    }

    #[cold]
    fn recover_from(&mut self, error: Errno) {
        let train = &mut self.trains[self.next_train];
        let is_merged = train.message_len() > train.segment_len();
        // EIO says that the device cannot segment, and the others that the path has a smaller MTU.
        if is_merged && matches!(error, Errno::EIO | Errno::EINVAL | Errno::EMSGSIZE) {
            train.is_split = true;
            self.has_gso &= error != Errno::EIO;
        } else if error == Errno::ENOBUFS {
            let frames = self.advance();
            self.shared.tx.reported.add(frames);
            self.shared.tx.lost.add(frames);
        } else if mem::replace(&mut self.is_retrying, true) {
            let frames = self.advance();
            self.shared.tx.lost.add(frames);
        }
    }
}

impl Transmitter for UdpTransmitter {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        self.board();
        if self.is_blocked || self.trains.len() == MAX_TRAINS {
            return None;
        }
        self.guess = self.trains.get(self.latest).map_or(usize::MAX, |latest| latest.successor);
        let guess = self.trains.get(self.guess);
        let guess = guess.filter(|train| train.accepts(len.saturating_sub(HEADERS_LEN)));
        let start = guess.map_or(0, |train| train.bytes.end - HEADERS_LEN);
        self.covered.copy_from_slice(&self.arena[start..][..HEADERS_LEN]);
        self.reserved = Some(start..start + len);
        Some(&mut self.arena[start..start + len])
    }

    fn flush(&mut self) -> bool {
        self.board();
        // The load keeps the cores from writing to one cache line in each burst.
        if !self.shared.has_sent.load(Relaxed) {
            self.shared.has_sent.store(true, Relaxed);
        }
        while self.next_train < self.trains.len() {
            match self.send() {
                Ok(sent) => self.sent += (0..sent).map(|_| self.advance() as u64).sum::<u64>(),
                Err(Errno::EAGAIN) => {
                    self.is_blocked = true;
                    return true;
                }
                Err(error) => self.recover_from(error),
            }
        }
        self.trains.clear();
        self.open_trains.clear();
        (self.latest, self.next_train, self.is_blocked) = (0, 0, false);
        false
    }

    fn progress(&self) -> Option<TxProgress> {
        let unsent = self.trains[self.next_train..].iter();
        let held = unsent.map(|train| train.bytes.len() / train.segment_len()).sum();
        Some(TxProgress { sent: self.sent, held })
    }
}

impl Train {
    fn new((ip, ports, dscp): Flow, segment_len: usize, start: usize) -> Self {
        Self {
            flow: (ip, ports, dscp),
            destination: sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: ports.destination.to_be(),
                sin_addr: libc::in_addr { s_addr: ip.to_bits().to_be() },
                sin_zero: [0; 8],
            },
            controls: Controls {
                tos: ControlMessage::new(libc::SOL_IP, libc::IP_TOS, i32::from(dscp) << 2),
                segment: ControlMessage::new(libc::SOL_UDP, libc::UDP_SEGMENT, segment_len as u16),
            },
            socket: usize::from(ports.source - PORTS.start()),
            bytes: start..start,
            capacity: MAX_TRAIN_LEN.min(MAX_SEGMENTS * segment_len),
            successor: usize::MAX,
            is_split: false,
        }
    }

    fn segment_len(&self) -> usize {
        self.controls.segment.value.into()
    }

    fn accepts(&self, len: usize) -> bool {
        len == self.segment_len() && self.bytes.len() + len <= self.capacity
    }

    fn message_len(&self) -> usize {
        if self.is_split { self.segment_len() } else { self.bytes.len() }
    }

    fn messages(&self) -> impl Iterator<Item = Range<usize>> {
        let len = self.message_len();
        self.bytes.clone().step_by(len).map(move |start| start..start + len)
    }

    /// The header of a message of `len` bytes, but for the pointer to its one part.
    fn header(&self, len: usize) -> mmsghdr {
        let mut message = mmsghdr::zeroed();
        let header = &mut message.msg_hdr;
        header.msg_name = (&raw const self.destination).cast_mut().cast();
        header.msg_namelen = size_of::<sockaddr_in>() as _;
        header.msg_iovlen = 1;
        let between = mem::offset_of!(Controls, segment);
        let start = if self.controls.tos.value == 0 { between } else { 0 };
        let end = if len > self.segment_len() { size_of::<Controls>() } else { between };
        header.msg_control = (&raw const self.controls).wrapping_byte_add(start).cast_mut().cast();
        header.msg_controllen = (end - start) as _;
        message
    }
}
