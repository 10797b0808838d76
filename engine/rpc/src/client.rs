//! What the server knows of the worker at the other end of a connection.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, OnceLock},
    time::Duration,
};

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
    /// It is from the latest request that gave a rank, which a Barrier request does not.
    role: Mutex<Option<Role>>,
}

impl Client {
    pub fn new(ip: IpAddr) -> Self {
        Self(Arc::new(Known { ip, closed: OnceLock::new(), role: Mutex::default() }))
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

    pub fn gone_for(&self) -> Option<Duration> {
        self.0.closed.get().map(Instant::elapsed)
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
