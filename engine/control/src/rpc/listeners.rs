//! The controller's TCP ports.

use std::{io, net::SocketAddr};

use socket2::{Socket, Type};
use swml_io::wildcard;

use crate::{Switch, rpc::controller::Controller};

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
            let controller = Controller { switch: switch.clone(), job };
            let stock_services = controller.stock_services();
            let serving = swml_rpc::serve(socket.into(), controller, stock_services);
            tokio::spawn(serving.map_err(|cause| ListenError { address, cause })?);
        }
        Ok(())
    }
}

fn bind(address: SocketAddr) -> io::Result<(SocketAddr, Socket)> {
    let (socket, address) = wildcard::socket_for(address, Type::STREAM)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok((address, socket))
}
