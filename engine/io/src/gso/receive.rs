//! Reads several messages in one system call, and finds the datagrams in them.

use std::{
    net::SocketAddrV4,
    ops::Range,
    os::fd::{AsFd, AsRawFd},
    ptr,
};

use libc::sockaddr_in;
use nix::{errno::Errno, sys::socket::SockaddrIn};

use super::{ControlMessage, Headers};
use crate::sys::Plain;

/// Spare bytes before and after each message, in which its datagrams can be made into frames.
const MARGIN: usize = 64;

/// What the kernel says about a message, besides its length.
struct Metadata {
    source: sockaddr_in,
    /// Room for the segment size and the TOS byte.
    controls: [ControlMessage<i32>; 2],
}

// SAFETY: the structure holds only integers.
unsafe impl Plain for Metadata {}

/// Datagrams of one flow, back to back.
pub(crate) struct Message {
    pub source: SocketAddrV4,
    /// The DSCP, which is known only if the socket has `IP_RECVTOS`.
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
        let metadata = (0..messages).map(|_| Plain::zeroed()).collect();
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
        for (room, metadata) in rooms.zip(&mut self.metadata).take(limit) {
            *metadata = Plain::zeroed();
            let Metadata { source, controls } = metadata;
            let len = size_of_val(controls);
            let controls = ptr::slice_from_raw_parts_mut(controls.as_mut_ptr().cast(), len);
            self.headers.push(source, &mut room[MARGIN..][..self.message_len], controls);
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
        let control = |kind| controls.iter().find(|control| control.header.cmsg_type == kind);
        let start = index * self.stride + MARGIN;
        let len = self.headers.messages[index].msg_len as usize;
        Message {
            source: SockaddrIn::from(*source).into(),
            dscp: control(libc::IP_TOS).map_or(0, |tos| tos.value.to_ne_bytes()[0] >> 2),
            bytes: start..start + len,
            segment_len: control(libc::UDP_GRO).map_or(len.max(1), |size| size.value as usize),
        }
    }
}
