//! A TCP connection that has been accepted.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    task::{Context, Poll},
};

use swml_limits::Refusal;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::OwnedSemaphorePermit,
};
use tonic::transport::server::Connected;

use crate::{
    Client,
    handshake::{Dismissal, Handshake},
};

/// The other end of a connection.
#[derive(Clone)]
pub struct Peer {
    pub address: SocketAddr,
    /// The address of this host on which the connection arrived.
    pub local: Option<SocketAddr>,
    pub client: Client,
    /// A peer that is not admitted is still answered, so that it learns why.
    pub(crate) admission: Result<(), Refusal>,
    pub(crate) handshake: Handshake,
}

pub(crate) struct Connection {
    stream: TcpStream,
    peer: Peer,
    /// It is `None` once it has completed.
    dismissal: Option<Dismissal>,
    _place: OwnedSemaphorePermit,
}

impl Connection {
    pub fn new(
        stream: TcpStream,
        peer: Peer,
        dismissal: Dismissal,
        place: OwnedSemaphorePermit,
    ) -> Self {
        Self { stream, peer, dismissal: Some(dismissal), _place: place }
    }

    /// Fails after a dismissal. Writing checks too, since a client may also refuse to read.
    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut TcpStream>> {
        self.dismissal.take_if(|dismissal| dismissal.as_mut().poll(context).is_ready());
        match self.dismissal {
            Some(_) => Ok(Pin::new(&mut self.stream)),
            None => Err(io::ErrorKind::TimedOut.into()),
        }
    }

    fn note<T>(&self, outcome: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        outcome.map(|it| it.inspect_err(|error| self.peer.client.note_error(error)))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.peer.handshake.end();
        self.peer.client.hang_up();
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
        let outcome = self.stream(context)?.poll_read(context, buffer);
        self.note(outcome)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let outcome = self.stream(context)?.poll_write(context, bytes);
        self.note(outcome)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
