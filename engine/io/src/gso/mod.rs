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

mod address;
mod controls;
mod receive;
mod send;

use std::{io, net::IpAddr, os::fd::AsFd};

use libc::{iovec, mmsghdr};
use nix::sys::socket::{setsockopt, sockopt};
use swml_wire::Datagram;

use self::address::RawAddress;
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

/// Sets don't-fragment on what `socket` sends to `peer`, so that a datagram arrives whole or not at
/// all.
pub fn forbid_fragments(socket: impl AsFd, peer: IpAddr) -> io::Result<()> {
    let (level, name, value) = match peer {
        IpAddr::V4(_) => (libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE),
        IpAddr::V6(_) => (libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE),
    };
    crate::sys::set_option(socket, level, name, &value)
}

/// The MTU that the kernel knows for the route of a socket that is connected to `peer`. A sandbox
/// such as gVisor does not tell.
pub fn route_mtu(socket: impl AsFd, peer: IpAddr) -> Option<usize> {
    let (level, name) = match peer {
        IpAddr::V4(_) => (libc::SOL_IP, libc::IP_MTU),
        IpAddr::V6(_) => (libc::SOL_IPV6, libc::IPV6_MTU),
    };
    crate::sys::option::<u32>(socket, level, name).ok().filter(|&mtu| mtu > 0).map(|mtu| mtu as _)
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
    fn push(&mut self, peer: *mut RawAddress, bytes: *mut [u8], controls: *mut [u8]) {
        self.parts.push(iovec { iov_base: bytes.cast(), iov_len: bytes.len() });
        let header = &mut self.messages.push_mut(mmsghdr::zeroed()).msg_hdr;
        // gVisor reads a name that has a length, even if it is null.
        let peer_len = if peer.is_null() { 0 } else { size_of::<RawAddress>() };
        (header.msg_name, header.msg_namelen) = (peer.cast(), peer_len as _);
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
