//! A TCP connection to the controller.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use swml_limits::Refusal;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
    time::{Sleep, sleep},
};
use tonic::transport::server::Connected;

use crate::caller::Caller;

/// How long a peer may stay without having sent the HTTP/2 preface, or at all if it is not admitted.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const PREFACE_LEN: usize = 24;

#[derive(Clone)]
pub(crate) struct Peer {
    pub address: SocketAddr,
    /// The address of this host on which the connection arrived.
    pub local: Option<SocketAddr>,
    /// A peer that is not admitted is still answered, so that it learns why.
    pub admission: Result<(), Refusal>,
    pub caller: Caller,
}

pub(crate) struct Connection {
    stream: TcpStream,
    peer: Peer,
    bytes_read: usize,
    handshake_timer: Pin<Box<Sleep>>,
    _place: OwnedSemaphorePermit,
}

impl Connection {
    pub fn new(stream: TcpStream, peer: Peer, place: OwnedSemaphorePermit) -> Self {
        Self {
            stream,
            peer,
            bytes_read: 0,
            handshake_timer: Box::pin(sleep(HANDSHAKE_TIMEOUT)),
            _place: place,
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.peer.caller.hang_up();
    }
}

impl Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let is_timed = self.bytes_read < PREFACE_LEN || self.peer.admission.is_err();
        if is_timed && self.handshake_timer.as_mut().poll(context).is_ready() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, buffer))?;
        self.bytes_read += buffer.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
