//! Reads several messages in one system call, and finds the datagrams in them.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Range,
    os::fd::{AsFd, AsRawFd},
    ptr,
};

use libc::{IP_PKTINFO, IP_TOS, IPV6_PKTINFO, IPV6_TCLASS, SOL_IP, SOL_IPV6, SOL_UDP, UDP_GRO};
use nix::errno::Errno;

use super::{Headers, RawAddress, controls::Controls};

/// Spare bytes before and after each message, in which its datagrams can be made into frames.
const MARGIN: usize = 64;

/// What the kernel says about a message, besides its length.
#[derive(Clone)]
struct Metadata {
    source: RawAddress,
    controls: Controls,
}

/// Datagrams of one flow, back to back.
pub(crate) struct Message {
    pub source: SocketAddr,
    /// The address that was called, and the DSCP. Each is known only if the socket asks for it.
    pub called: Option<IpAddr>,
    pub dscp: u8,
    /// Where the message lies in [`GroReader::buffer`].
    pub bytes: Range<usize>,
    /// The length of each datagram but the last, which may be shorter.
    pub segment_len: usize,
}

/// Buffers for the messages of one read, from a socket with or without GRO.
pub struct GroReader {
    pub(crate) buffer: Box<[u8]>,
    stride: usize,
    message_len: usize,
    metadata: Box<[Metadata]>,
    headers: Headers,
}

impl GroReader {
    /// Makes room for `messages` of `message_len` bytes each. The kernel cuts a longer one short.
    pub fn new(messages: usize, message_len: usize) -> Self {
        let stride = (message_len + 2 * MARGIN).next_multiple_of(64);
        let (buffer, headers) =
            (vec![0; messages * stride].into(), Headers::with_capacity(messages));
        let blank = Metadata { source: RawAddress::default(), controls: Controls::EMPTY };
        let metadata = vec![blank; messages].into();
        Self { buffer, stride, message_len, metadata, headers }
    }

    /// Reads once without waiting, and returns the datagrams. If there are none, it gives `EAGAIN`.
    pub fn receive(&mut self, socket: impl AsFd) -> Result<impl Iterator<Item = &[u8]>, Errno> {
        let count = self.read(socket, usize::MAX)?;
        let messages = (0..count).map(|index| self.message(index));
        Ok(messages.flat_map(|message| self.buffer[message.bytes].chunks(message.segment_len)))
    }

    /// Reads up to `limit` messages without waiting, and returns how many.
    pub(crate) fn read(&mut self, socket: impl AsFd, limit: usize) -> Result<usize, Errno> {
        self.headers.clear();
        let rooms = self.buffer.chunks_exact_mut(self.stride);
        for (room, Metadata { source, controls }) in rooms.zip(&mut self.metadata).take(limit) {
            self.headers.push(source, &mut room[MARGIN..][..self.message_len], &mut controls.0);
        }
        let (socket, (headers, count)) = (socket.as_fd().as_raw_fd(), self.headers.finish());
        // SAFETY: each header points into `buffer` and `metadata`, with the lengths that it states.
        let read = unsafe {
            libc::recvmmsg(socket, headers, count, libc::MSG_DONTWAIT as _, ptr::null_mut())
        };
        Errno::result(read).map(|read| read as usize)
    }

    /// Describes one of the messages that the latest read counted.
    #[inline]
    pub(crate) fn message(&self, index: usize) -> Message {
        let Metadata { source, controls } = &self.metadata[index];
        let (start, header) = (index * self.stride + MARGIN, &self.headers.messages[index]);
        let (source, len) = ((*source).into(), header.msg_len as usize);
        let mut message = Message {
            source,
            called: None,
            dscp: 0,
            bytes: start..start + len,
            segment_len: len.max(1),
        };
        for (kind, value) in controls.read(header.msg_hdr.msg_controllen as _) {
            let number = || value.first_chunk().map_or(0, |&bytes| u32::from_ne_bytes(bytes));
            match (kind, value) {
                ((SOL_UDP, UDP_GRO), _) => message.segment_len = number().max(1) as usize,
                ((SOL_IP, IP_TOS), [tos, ..]) => message.dscp = tos >> 2,
                ((SOL_IPV6, IPV6_TCLASS), _) => message.dscp = number() as u8 >> 2,
                // The packet's destination ends an `in_pktinfo`, and begins an `in6_pktinfo`.
                ((SOL_IP, IP_PKTINFO), _) => {
                    message.called = value.last_chunk::<4>().map(|&ip| ip.into());
                }
                ((SOL_IPV6, IPV6_PKTINFO), _) => {
                    let ip = value.first_chunk::<16>();
                    message.called = ip.map(|&ip| IpAddr::from(ip).to_canonical());
                }
                _ => {}
            }
        }
        message
    }
}
