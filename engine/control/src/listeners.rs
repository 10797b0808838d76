//! The controller's TCP ports, and the limits on what connects to them.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use socket2::{Domain, Socket, Type};
use swml_proto::{
    diagnosis_server::DiagnosisServer, jobs_server::JobsServer, keepalive,
    session_server::SessionServer, switch_server::SwitchServer, sync_server::SyncServer,
};
use tokio::{
    net::TcpListener,
    sync::{Semaphore, mpsc},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;

use crate::{
    Switch,
    caller::Caller,
    connection::{Connection, Peer},
    grpc::Controller,
};

/// These limits hold for each port. Peers that are not admitted have their own, so they crowd nobody out.
const MAX_CONNECTIONS: usize = 8192;
const MAX_UNADMITTED: usize = 16;
const MAX_CALLS_PER_CONNECTION: u32 = 256;
/// A registration of one queue pair for each slot takes at most 160 KiB.
const MAX_MESSAGE: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}; {}", match cause.kind() {
    io::ErrorKind::AddrInUse => "stop the program that `ss -tlpn` shows there, or give --listen another port",
    io::ErrorKind::PermissionDenied => "give --listen a port from 1024 up",
    _ => "give --listen an address of this host",
})]
pub struct ListenError {
    address: SocketAddr,
    cause: io::Error,
}

/// A socket for each job, bound but not yet open to workers.
pub struct Listeners(Vec<(SocketAddr, Socket)>);

impl Listeners {
    pub fn bind(addresses: &[SocketAddr]) -> Result<Self, ListenError> {
        let bind_one = |&address| bind(address).map_err(|cause| ListenError { address, cause });
        addresses.iter().map(bind_one).collect::<Result<_, _>>().map(Self)
    }

    /// Gives the address of each job in turn.
    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().map(|&(address, _)| address)
    }

    /// Opens the ports, and serves them on the current Tokio runtime.
    pub fn serve(self, switch: &Switch) -> Result<(), ListenError> {
        for (job, (address, socket)) in (0..).zip(self.0) {
            let listening = socket.listen(MAX_CONNECTIONS as i32);
            let listener = listening.and_then(|()| TcpListener::from_std(socket.into()));
            let listener = listener.map_err(|cause| ListenError { address, cause })?;
            let (accepted, connections) = mpsc::channel(1);
            tokio::spawn(accept(listener, switch.clone(), accepted));

            let controller = Controller { switch: switch.clone(), job };
            let server = Server::builder()
                .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
                .add_service(
                    JobsServer::new(controller.clone()).max_decoding_message_size(MAX_MESSAGE),
                )
                .add_service(
                    SessionServer::new(controller.clone()).max_decoding_message_size(MAX_MESSAGE),
                )
                .add_service(
                    SyncServer::new(controller.clone()).max_decoding_message_size(MAX_MESSAGE),
                )
                .add_service(
                    DiagnosisServer::new(controller.clone()).max_decoding_message_size(MAX_MESSAGE),
                )
                .add_service(SwitchServer::new(controller).max_decoding_message_size(MAX_MESSAGE));
            tokio::spawn(server.serve_with_incoming(ReceiverStream::new(connections)));
        }
        Ok(())
    }
}

fn bind(address: SocketAddr) -> io::Result<(SocketAddr, Socket)> {
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        // The default address must also work on a host without IPv6.
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            return bind((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    Ok((address, socket))
}

async fn accept(
    listener: TcpListener,
    switch: Switch,
    accepted: mpsc::Sender<Result<Connection, Infallible>>,
) {
    let [admitted, unadmitted] =
        [MAX_CONNECTIONS, MAX_UNADMITTED].map(|n| Arc::new(Semaphore::new(n)));
    loop {
        let (stream, address) = match listener.accept().await {
            Ok(connection) => connection,
            Err(cause) => {
                tracing::warn!("the controller cannot accept a connection: {cause}");
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        let ip = address.ip();
        let admission = switch.state().jobs.access.admit(ip);
        let places = if admission.is_ok() { &admitted } else { &unadmitted };
        let Ok(place) = places.clone().try_acquire_owned() else {
            let limit = format!("the port has {MAX_CONNECTIONS} connections, which is its limit");
            switch.state().jobs.refusals.log(ip, &admission.err().map_or(limit, |why| why.text));
            continue;
        };
        // These fail only on a connection that has already ended.
        stream.set_nodelay(true).and_then(|()| keepalive::enable(&stream)).ok();
        let address = SocketAddr::new(ip.to_canonical(), address.port());
        let local = stream.local_addr().ok();
        let peer = Peer { address, local, admission, caller: Caller::new(address.ip()) };
        if accepted.send(Ok(Connection::new(stream, peer, place))).await.is_err() {
            return;
        }
    }
}
