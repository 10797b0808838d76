//! Starts and stops the admin socket, the metrics and the monitor.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    os::unix::net::UnixListener,
    path::PathBuf,
    sync::Arc,
};

use swml_config::{Settings, default_admin_socket};
use swml_control::Switch;
use swml_events::{SinkError, Sinks};

use crate::{
    accept::Acceptor,
    http,
    monitor::Monitor,
    reporter::Reporter,
    server,
    socket::{self, SocketFile},
};

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot open the admin socket {path:?}: {cause}; give --admin-socket another path")]
    Socket { path: PathBuf, cause: io::Error },
    #[error("cannot serve metrics on {address}: {cause}; give --metrics another address or port")]
    Metrics { address: SocketAddr, cause: io::Error },
    #[error(transparent)]
    Events(#[from] SinkError),
    #[error("cannot start a thread")]
    Thread(#[from] io::Error),
}

/// Sockets and files that are open, but have no threads yet. Privileges are dropped in between.
pub struct Endpoints {
    socket: Option<(UnixListener, SocketFile)>,
    metrics: Option<TcpListener>,
    sinks: Sinks,
}

/// Dropping it publishes the last events and removes the socket.
pub struct Admin {
    _socket: Option<(SocketFile, Acceptor)>,
    _metrics: Option<Acceptor>,
    _monitor: Monitor,
}

impl Endpoints {
    pub fn open(settings: &Settings) -> Result<Self, StartError> {
        let socket = match settings.admin_socket.clone() {
            Some(path) => {
                Some(socket::bind(&path).map_err(|cause| StartError::Socket { path, cause })?)
            }
            None => bind_default_socket(),
        };
        let listen = |address| {
            swml_io::wildcard::listen(address)
                .map_err(|cause| StartError::Metrics { address, cause })
        };
        let metrics = settings.metrics.map(listen).transpose()?;
        let sinks = Sinks::open(settings.events.as_deref(), &settings.plugins)?;
        Ok(Self { socket, metrics, sinks })
    }

    pub fn serve(self, switch: &Switch) -> Result<Admin, StartError> {
        let reporter = Arc::new(Reporter::new(switch.clone()));
        let monitor = Monitor::start(reporter.clone(), self.sinks.start()?)?;
        let metrics = self.metrics.map(|listener| http::start(listener, reporter.clone()));
        let socket = match self.socket {
            Some((listener, file)) => Some((file, server::start(listener, reporter)?)),
            None => None,
        };
        Ok(Admin { _socket: socket, _metrics: metrics.transpose()?, _monitor: monitor })
    }
}

/// Nobody asked for this path, so a second daemon, or one without a /run, goes on without it.
fn bind_default_socket() -> Option<(UnixListener, SocketFile)> {
    let path = default_admin_socket();
    let bound = socket::make_private_directory(&path).and_then(|()| socket::bind(&path));
    let warn = |cause| {
        let error = StartError::Socket { path, cause };
        tracing::warn!("going on without admin commands: {error}");
    };
    bound.map_err(warn).ok()
}
