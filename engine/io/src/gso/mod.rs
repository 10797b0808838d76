//! UDP with many datagrams in each system call, for the `udp` back end, the worker and the
//! benchmark.
//!
//! A *message* is one entry of a `sendmmsg` or `recvmmsg` call. With GSO, a message holds several
//! datagrams of one flow back to back, its *segments*, and the kernel or the NIC cuts it up. GRO
//! does the reverse on the way in. Where either is missing, each message is one datagram, and a
//! system call still moves many of them.
//!
//! An [`Outbox`] sends on a connected socket, and a [`GroReader`] receives. The `udp` back end has
//! many flows on each socket, so it uses the parts of an outbox directly. Nothing here allocates
//! once it has been created.

mod receive;
mod send;

use std::{mem::offset_of, os::fd::AsFd};

use libc::{iovec, mmsghdr, sockaddr_in};
use nix::sys::socket::{setsockopt, sockopt};
use swml_wire::Datagram;

pub use self::{receive::GroReader, send::Outbox};
pub(crate) use self::{
    receive::Message,
    send::{GsoBatch, GsoSender},
};
use crate::sys::Plain;
pub use crate::sys::{set_receive_buffer, set_send_buffer};

/// The most segments that every kernel with GSO accepts in one message.
pub const MAX_SEGMENTS: usize = 64;
/// The payload of the longest IP packet, which limits a message too.
pub const MAX_MESSAGE_LEN: usize = u16::MAX as usize - Datagram::HEADERS_LEN;

/// Lets the kernel merge what `socket` receives, and returns whether it can.
pub fn enable_gro(socket: impl AsFd) -> bool {
    setsockopt(&socket, sockopt::UdpGroSegment, &true).is_ok()
}

/// Sets don't-fragment on what `socket` sends, so that a datagram arrives whole or not at all.
pub fn forbid_fragments(socket: impl AsFd) -> std::io::Result<()> {
    crate::sys::set_option(socket, libc::SOL_IP, libc::IP_MTU_DISCOVER, &libc::IP_PMTUDISC_PROBE)
}

/// The headers of one system call's messages, each of which is one piece of memory.
struct Headers {
    parts: Vec<iovec>,
    messages: Vec<mmsghdr>,
}

// SAFETY: the headers hold raw pointers, but are written afresh before each system call.
unsafe impl Send for Headers {}

impl Headers {
    fn with_capacity(messages: usize) -> Self {
        Self { parts: Vec::with_capacity(messages), messages: Vec::with_capacity(messages) }
    }

    fn clear(&mut self) {
        self.parts.clear();
        self.messages.clear();
    }

    /// Adds a message. On a connected socket, `peer` may be null.
    #[inline]
    fn push(&mut self, peer: *mut sockaddr_in, bytes: *mut [u8], controls: *mut [u8]) {
        self.parts.push(iovec { iov_base: bytes.cast(), iov_len: bytes.len() });
        let header = &mut self.messages.push_mut(mmsghdr::zeroed()).msg_hdr;
        (header.msg_name, header.msg_namelen) = (peer.cast(), size_of::<sockaddr_in>() as _);
        (header.msg_control, header.msg_controllen) = (controls.cast(), controls.len() as _);
    }

    /// Returns the array and the count that the system call takes.
    fn finish(&mut self) -> (*mut mmsghdr, u32) {
        for (message, part) in self.messages.iter_mut().zip(&mut self.parts) {
            (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (part, 1);
        }
        (self.messages.as_mut_ptr(), self.messages.len() as u32)
    }
}

/// A control message that carries one number, in either direction.
#[repr(C)]
struct ControlMessage<T> {
    header: libc::cmsghdr,
    value: T,
}

impl<T> ControlMessage<T> {
    fn new(level: i32, kind: i32, value: T) -> Self {
        let mut header = libc::cmsghdr::zeroed();
        (header.cmsg_level, header.cmsg_type) = (level, kind);
        header.cmsg_len = (offset_of!(Self, value) + size_of::<T>()) as _;
        Self { header, value }
    }
}
