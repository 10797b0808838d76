//! Sends batches of datagrams, merged where the path allows it and one by one where it does not.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Range,
    os::fd::{AsFd, AsRawFd},
    ptr,
};

use libc::{IP_PKTINFO, IP_TOS, IPV6_PKTINFO, IPV6_TCLASS, SOL_IP, SOL_IPV6, SOL_UDP, UDP_SEGMENT};
use nix::{
    errno::Errno,
    sys::socket::{getsockopt, sockopt},
};
use swml_wire::Flow;

use super::{Headers, MAX_MESSAGE_LEN, MAX_SEGMENTS, RawAddress, controls::Controls};

/// The most messages in one system call.
const MAX_MESSAGES: usize = 256;

/// Datagrams of one flow and one length, which lie back to back in their owner's buffer.
pub struct GsoBatch {
    /// The part of the buffer that has yet to be sent. The owner extends it to append a datagram.
    pub bytes: Range<usize>,
    /// The longest that `bytes` may grow.
    pub capacity: usize,
    segment_len: usize,
    destination: Option<RawAddress>,
    /// The segment size comes last. These are their lengths without it, and with it.
    controls: Controls,
    controls_lens: [usize; 2],
    /// Whether each datagram leaves as a message of its own, without GSO.
    is_split: bool,
}

impl GsoBatch {
    pub fn segment_len(&self) -> usize {
        self.segment_len
    }

    /// Whether a datagram of `len` bytes may be appended.
    pub fn accepts(&self, len: usize) -> bool {
        len == self.segment_len() && self.bytes.len() + len <= self.capacity
    }

    /// Steps past the next message, and returns how many datagrams it had.
    pub fn advance(&mut self) -> usize {
        let len = self.message_len();
        self.bytes.start += len;
        len / self.segment_len()
    }

    fn message_len(&self) -> usize {
        if self.is_split { self.segment_len() } else { self.bytes.len() }
    }

    fn is_merged(&self) -> bool {
        self.message_len() > self.segment_len()
    }

    fn needed_controls(&self) -> *mut [u8] {
        let len = self.controls_lens[usize::from(self.is_merged())];
        ptr::from_ref(&self.controls.0[..len]).cast_mut()
    }
}

/// Writes the control messages that `flow` needs, and returns their length.
#[inline]
fn describe(flow: &Flow, controls: &mut Controls) -> usize {
    let (class, mut len) = ((i32::from(flow.dscp) << 2).to_ne_bytes(), 0);
    if flow.dscp != 0 {
        let is_ipv4 = flow.destination.is_ipv4();
        len = controls.put(
            0,
            if is_ipv4 { (SOL_IP, IP_TOS) } else { (SOL_IPV6, IPV6_TCLASS) },
            &class,
        );
    }
    // These are an `in_pktinfo` and an `in6_pktinfo` that leave the interface to the routing table.
    let mut info = [0; size_of::<libc::in6_pktinfo>()];
    match flow.source {
        source if source.is_unspecified() => len,
        IpAddr::V4(source) => {
            info[4..8].copy_from_slice(&source.octets());
            controls.put(len, (SOL_IP, IP_PKTINFO), &info[..size_of::<libc::in_pktinfo>()])
        }
        IpAddr::V6(source) => {
            info[..16].copy_from_slice(&source.octets());
            controls.put(len, (SOL_IPV6, IPV6_PKTINFO), &info)
        }
    }
}

/// Passes batches to the kernel, and remembers whether GSO works.
pub struct GsoSender {
    headers: Headers,
    has_gso: bool,
}

impl GsoSender {
    /// `socket` is any UDP socket, and is used only to ask whether the kernel has GSO.
    pub fn new(socket: impl AsFd) -> Self {
        // A kernel without GSO would ignore the segment size, and send a batch as one datagram.
        let has_gso = getsockopt(&socket, sockopt::UdpGsoSegment).is_ok();
        Self { headers: Headers::with_capacity(MAX_MESSAGES), has_gso }
    }

    /// Returns an empty batch at `start` in its buffer. A connected socket needs no flow, and a
    /// flow's unspecified source stands for the socket's own address.
    pub fn batch(&self, flow: Option<&Flow>, len: usize, start: usize) -> GsoBatch {
        let mut controls = Controls::EMPTY;
        let unmerged = flow.map_or(0, |flow| describe(flow, &mut controls));
        let merged = controls.put(unmerged, (SOL_UDP, UDP_SEGMENT), &(len as u16).to_ne_bytes());
        GsoBatch {
            bytes: start..start,
            capacity: len * MAX_SEGMENTS.min(MAX_MESSAGE_LEN / len),
            segment_len: len,
            destination: flow
                .map(|it| SocketAddr::new(it.destination, it.ports.destination).into()),
            controls,
            controls_lens: [unmerged, merged],
            is_split: !self.has_gso,
        }
    }

    /// Offers the kernel the messages of `batches`, none of which is empty, and returns how many it
    /// took. The caller must [advance](GsoBatch::advance) past those. An error is the first
    /// message's.
    pub fn send<'a>(
        &mut self,
        socket: impl AsFd,
        buffer: &[u8],
        batches: impl IntoIterator<Item = &'a GsoBatch>,
    ) -> Result<usize, Errno> {
        let messages = batches.into_iter().flat_map(|batch| {
            buffer[batch.bytes.clone()].chunks(batch.message_len()).map(move |bytes| (batch, bytes))
        });
        self.headers.clear();
        for (batch, bytes) in messages.take(MAX_MESSAGES) {
            let peer = batch.destination.as_ref().map_or(ptr::null(), ptr::from_ref).cast_mut();
            self.headers.push(peer, ptr::from_ref(bytes).cast_mut(), batch.needed_controls());
        }
        let (headers, count) = self.headers.finish();
        // SAFETY: the headers point into `buffer` and the batches, which the kernel only reads.
        let sent = unsafe { libc::sendmmsg(socket.as_fd().as_raw_fd(), headers, count, 0) };
        Errno::result(sent).map(|sent| sent as usize)
    }

    /// Splits `batch` if `error` says that it cannot leave merged, and returns whether it did.
    pub fn fall_back(&mut self, batch: &mut GsoBatch, error: Errno) -> bool {
        // EIO says that the device cannot segment, and the others that the path has a smaller MTU.
        let must_split =
            batch.is_merged() && matches!(error, Errno::EIO | Errno::EINVAL | Errno::EMSGSIZE);
        batch.is_split |= must_split;
        self.has_gso &= !(must_split && error == Errno::EIO);
        must_split
    }
}

/// Collects datagrams for a connected socket, and sends them together.
pub struct Outbox {
    sender: GsoSender,
    /// A datagram of another length than the one before begins a batch.
    batches: Vec<GsoBatch>,
    buffer: Box<[u8]>,
    used: usize,
    datagrams: usize,
}

impl Outbox {
    /// The outbox uses GSO if `may_merge` is set, until the kernel first refuses it.
    pub fn new(socket: impl AsFd, may_merge: bool) -> Self {
        let mut sender = GsoSender::new(socket);
        sender.has_gso &= may_merge;
        let (batches, buffer) = (Vec::with_capacity(MAX_SEGMENTS), vec![0; MAX_MESSAGE_LEN].into());
        Self { sender, batches, buffer, used: 0, datagrams: 0 }
    }

    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.datagrams < MAX_SEGMENTS && self.used + len <= self.buffer.len()
    }

    /// Queues a datagram, which the caller must fill. The outbox must have room for it.
    #[inline]
    pub fn append(&mut self, len: usize) -> &mut [u8] {
        let start = self.used;
        let batch = match self.batches.last_mut() {
            Some(batch) if batch.accepts(len) => batch,
            _ => self.batches.push_mut(self.sender.batch(None, len, start)),
        };
        batch.bytes.end += len;
        (self.used, self.datagrams) = (start + len, self.datagrams + 1);
        &mut self.buffer[start..self.used]
    }

    /// Sends what is queued. After an error the rest is dropped, so the outbox always ends up empty.
    pub fn flush(&mut self, socket: impl AsFd) -> Result<(), Errno> {
        let Self { sender, batches, buffer, .. } = self;
        let (mut next, mut outcome) = (0, Ok(()));
        while next < batches.len() && outcome.is_ok() {
            match sender.send(&socket, buffer, &batches[next..]) {
                Ok(messages) => (0..messages).for_each(|_| {
                    batches[next].advance();
                    next += usize::from(batches[next].bytes.is_empty());
                }),
                // A refusal is news of an earlier datagram. These have not been tried yet.
                Err(Errno::EINTR | Errno::ECONNREFUSED) => {}
                Err(error) if sender.fall_back(&mut batches[next], error) => {}
                Err(error) => outcome = Err(error),
            }
        }
        batches.clear();
        (self.used, self.datagrams) = (0, 0);
        outcome
    }
}
