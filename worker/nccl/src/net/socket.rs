//! TCP sockets that never block.

use std::{
    io::{self, ErrorKind, IoSlice},
    mem::MaybeUninit,
    net::SocketAddr,
    slice,
};

use nix::libc;
use socket2::{Domain, Socket, Type};

use super::{Direction, silence};
use crate::devices::settings;

/// Connections that a listener accepts inherit these options.
pub fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    swml_worker::close_in_children(&socket);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&silence::probes())?;
    let size = |name| settings::number(name).filter(|&bytes| bytes > 0);
    size("NCCL_SOCKET_SNDBUF").map_or(Ok(()), |bytes| socket.set_send_buffer_size(bytes))?;
    size("NCCL_SOCKET_RCVBUF").map_or(Ok(()), |bytes| socket.set_recv_buffer_size(bytes))?;
    Ok(socket)
}

/// The bytes of a request that have yet to move.
#[derive(Clone, Copy)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

// SAFETY: NCCL lends the memory to the plugin, whichever thread uses it.
unsafe impl Send for Span {}

impl Span {
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0 };

    /// # Safety
    ///
    /// The memory must be valid, and left alone by others, whenever a part of the span is moved.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        if len == 0 { Self::EMPTY } else { Self { start, len } }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes at most `len` bytes off the front.
    pub fn take(&mut self, len: usize) -> Self {
        let front = Self { start: self.start, len: len.min(self.len) };
        *self = Self { start: self.start.wrapping_add(front.len), len: self.len - front.len };
        front
    }

    /// Moves what the socket allows at once.
    pub fn advance(&mut self, socket: &Socket, direction: Direction) -> io::Result<()> {
        match direction {
            Direction::Send => self.send_after(&[], socket).map(drop),
            Direction::Receive => {
                // SAFETY: `new` was promised the memory.
                let bytes = unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len) };
                receive(socket, bytes).map(|len| _ = self.take(len))
            }
        }
    }

    /// Sends `header` first, in the same packet, and returns how much of that went.
    pub fn send_after(&mut self, header: &[u8], socket: &Socket) -> io::Result<usize> {
        // SAFETY: `new` was promised the memory.
        let parts = [header, unsafe { slice::from_raw_parts(self.start, self.len) }];
        let sent = socket.send_vectored_with_flags(&parts.map(IoSlice::new), libc::MSG_NOSIGNAL);
        let len = zero_if_blocked(sent)?;
        self.take(len.saturating_sub(header.len()));
        Ok(len.min(header.len()))
    }
}

/// Reads what has arrived, which may be nothing. The end of the stream is an error.
pub fn read(socket: &Socket, bytes: &mut [u8]) -> io::Result<usize> {
    // SAFETY: The kernel writes only initialised bytes.
    receive(socket, unsafe { slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) })
}

fn receive(socket: &Socket, bytes: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
    if bytes.is_empty() {
        return Ok(0);
    }
    match socket.recv(bytes) {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        result => zero_if_blocked(result),
    }
}

fn zero_if_blocked(result: io::Result<usize>) -> io::Result<usize> {
    result.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}
