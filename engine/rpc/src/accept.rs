//! Accepts connections, and limits how many there are.

use std::{convert::Infallible, io, net::SocketAddr, os::fd::AsFd, sync::Arc, time::Duration};

use socket2::SockRef;
use swml_limits::refusal;
use swml_proto::keepalive;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Semaphore, mpsc},
    time::sleep,
};

use crate::{Client, Peer, Venue, connection::Connection, handshake::Handshakes};

/// These limits hold for each port. Peers that are not admitted have their own, so they crowd nobody out.
const MAX_CONNECTIONS: usize = 8192;
const MAX_UNADMITTED: usize = 16;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// All ranks of a job may connect at once, so the kernel's queue is as long as it allows.
pub(crate) fn listen(socket: std::net::TcpListener) -> io::Result<TcpListener> {
    SockRef::from(&socket).listen(MAX_CONNECTIONS as i32)?;
    socket.set_nonblocking(true)?;
    TcpListener::from_std(socket)
}

/// Returns only once nobody takes the connections.
pub(crate) async fn run(
    listener: TcpListener,
    venue: impl Venue,
    accepted: mpsc::Sender<Result<Connection, Infallible>>,
) {
    let [admitted, unadmitted] =
        [MAX_CONNECTIONS, MAX_UNADMITTED].map(|n| Arc::new(Semaphore::new(n)));
    let handshakes = Arc::new(Handshakes::default());
    loop {
        let (stream, address) = next_connection(&listener, &handshakes).await;
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let admission = venue.admit(stream.as_fd(), address.ip());
        let places = if admission.is_ok() { &admitted } else { &unadmitted };
        let Ok(place) = places.clone().try_acquire_owned() else {
            let full =
                refusal!(Full, "the port has {MAX_CONNECTIONS} connections, which is its limit");
            venue.refused(address.ip(), None, &admission.err().unwrap_or(full));
            continue;
        };
        // These fail only on a connection that has already ended.
        stream.set_nodelay(true).and_then(|()| keepalive::enable(&stream, keepalive::TIMEOUT)).ok();
        let (local, client) = (stream.local_addr().ok(), Client::new(address.ip()));
        let (handshake, dismissal) = handshakes.begin().await;
        let peer = Peer { address, local, client, admission, handshake };
        if accepted.send(Ok(Connection::new(stream, peer, dismissal, place))).await.is_err() {
            return;
        }
    }
}

/// Outlasts a shortage of descriptors or memory, since either may come back.
async fn next_connection(
    listener: &TcpListener,
    handshakes: &Handshakes,
) -> (TcpStream, SocketAddr) {
    let mut has_warned = false;
    loop {
        match listener.accept().await {
            Ok(connection) => return connection,
            // That client has gone already, and the next need not wait.
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(cause) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("cannot accept a connection from a worker: {cause}");
                }
                handshakes.dismiss_silent();
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}
