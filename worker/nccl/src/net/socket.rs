//! TCP sockets that never block, and how to tell that their peer has vanished.

use std::{
    io::{self, ErrorKind, IoSlice},
    mem::MaybeUninit,
    net::SocketAddr,
    os::fd::AsRawFd,
    slice,
    time::Duration,
};

use nix::libc;
use socket2::{Domain, Socket, TcpKeepalive, Type};

use super::Direction;
use crate::devices::settings;

/// Probes make a live host answer, even if its process is stopped. The kernel gives up only after
/// an hour, so an outage does not end a comm that nobody is waiting for.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);
const MAX_PROBES: u32 = 127;

/// Connections that a listener accepts inherit these options.
pub fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    swml_worker::close_in_children(&socket);
    socket.set_tcp_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(PROBE_INTERVAL).with_interval(PROBE_INTERVAL);
    socket.set_tcp_keepalive(&probes.with_retries(MAX_PROBES))?;
    let size = |name| settings::number(name).filter(|&bytes| bytes > 0);
    size("NCCL_SOCKET_SNDBUF").map_or(Ok(()), |bytes| socket.set_send_buffer_size(bytes))?;
    size("NCCL_SOCKET_RCVBUF").map_or(Ok(()), |bytes| socket.set_recv_buffer_size(bytes))?;
    Ok(socket)
}

/// For how long the peer's kernel has left our data or probes unanswered.
///
/// `TCP_USER_TIMEOUT` is no substitute, as it also ends a peer that is merely late to read.
pub fn silence(socket: &Socket) -> Duration {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    let mut info = MaybeUninit::<libc::tcp_info>::zeroed();
    // SAFETY: The kernel writes at most `len` bytes, and any bytes are a valid `tcp_info`.
    let info = unsafe {
        let place = info.as_mut_ptr().cast();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut len);
        info.assume_init()
    };
    let is_unanswered = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    let millis = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    Duration::from_millis(if is_unanswered { millis.into() } else { 0 })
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
