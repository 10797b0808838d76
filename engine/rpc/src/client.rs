//! What the server knows of the worker at the other end of a connection.

use std::{
    io::{
        self,
        ErrorKind::{BrokenPipe, ConnectionReset},
    },
    net::IpAddr,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use swml_membership::Loss;
use tokio::time::Instant;

/// The rank that a worker has asked to be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Role {
    /// The job's controller port, and its name if it has one.
    pub port: u16,
    pub name: Option<String>,
    pub rank: u32,
}

/// Stands for a client's connection.
#[derive(Clone, Debug)]
pub struct Client(Arc<Known>);

#[derive(Debug)]
struct Known {
    ip: IpAddr,
    closed: OnceLock<Instant>,
    is_silent: AtomicBool,
    /// It is from the latest request that gave a rank, which a Barrier request does not.
    role: Mutex<Option<Role>>,
}

impl Client {
    pub fn new(ip: IpAddr) -> Self {
        let (closed, is_silent, role) = Default::default();
        Self(Arc::new(Known { ip, closed, is_silent, role }))
    }

    pub fn ip(&self) -> IpAddr {
        self.0.ip
    }

    pub fn role(&self) -> MutexGuard<'_, Option<Role>> {
        self.0.role.lock().expect("no holder panics")
    }

    pub fn hang_up(&self) {
        self.0.closed.get_or_init(Instant::now);
    }

    /// Unless its host has closed the connection, an error says nothing of its process.
    pub(crate) fn note_error(&self, error: &io::Error) {
        let is_closed = matches!(error.kind(), ConnectionReset | BrokenPipe);
        self.0.is_silent.fetch_or(!is_closed, Relaxed);
    }

    /// How a stream on the connection has ended.
    pub(crate) fn loss(&self) -> Loss {
        if self.0.is_silent.load(Relaxed) { Loss::Silent } else { Loss::Closed }
    }

    pub fn gone_for(&self) -> Option<Duration> {
        self.0.closed.get().map(Instant::elapsed)
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
