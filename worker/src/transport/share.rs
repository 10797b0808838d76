//! A share inside a worker's process, and who serves it when.
//!
//! During a call the leader does, between its own packets, and so its values reach the slots with no
//! socket and no other thread in between. At other times a thread stands in, since other hosts may
//! be ahead, or may have lost a result.

use std::{
    io,
    net::UdpSocket,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::eventfd::{EfdFlags, EventFd},
};
use swml_switch::JobSpec;

use swml_worker_core::{Error, failed_to};

use super::server::Server;
use crate::sys;

/// The thread stands in once the leader has been away for this many milliseconds.
const PATIENCE: u8 = 1;

/// Dropping it stops its thread.
pub struct EmbeddedShare {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    server: Mutex<Server>,
    /// Whether the leader has served since the thread last looked.
    has_leader_served: AtomicBool,
    packets: OwnedFd,
    /// The thread signals this when it has left replies for the leader. Nobody reads it.
    replies: EventFd,
    stop: EventFd,
}

impl EmbeddedShare {
    pub fn start(socket: UdpSocket, job: &JobSpec) -> Result<Self, Error> {
        let event = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC);
        let open = || -> io::Result<_> {
            let packets = socket.as_fd().try_clone_to_owned()?;
            let (server, has_leader_served) = (Mutex::new(Server::new(socket, job)?), false.into());
            Ok(Arc::new(Shared {
                server,
                has_leader_served,
                packets,
                replies: event()?,
                stop: event()?,
            }))
        };
        let shared = open().map_err(failed_to("serve a share"))?;
        let of_thread = shared.clone();
        Ok(Self { shared, thread: Some(sys::spawn("swml-share", move || of_thread.stand_in())?) })
    }

    /// Takes the server for one of the leader's turns.
    pub fn server(&self) -> MutexGuard<'_, Server> {
        self.shared.has_leader_served.store(true, Relaxed);
        self.shared.lock()
    }

    /// See [`Server::recall`]. After a panic nobody uses the server again.
    pub fn recall(&self) {
        self.shared.server.lock().iter_mut().for_each(|server| server.recall());
    }

    /// This is readable while packets wait.
    pub fn packets(&self) -> BorrowedFd<'_> {
        self.shared.packets.as_fd()
    }

    /// This has an edge whenever replies have been left for the leader.
    pub fn replies(&self) -> BorrowedFd<'_> {
        self.shared.replies.as_fd()
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Server> {
        self.server.lock().expect("a panic has ended the calls")
    }

    fn stand_in(&self) {
        let mut watched =
            [self.stop.as_fd(), self.packets.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        while watched[0].any() != Some(true) {
            if self.has_leader_served.swap(false, Relaxed) {
                poll(&mut watched[..1], PATIENCE).ok();
                continue;
            }
            let mut server = self.lock();
            let is_busy = server.serve();
            if server.has_replies_for_leader() {
                self.replies.write(1).ok();
            }
            drop(server);
            poll(&mut watched, if is_busy { PollTimeout::ZERO } else { PollTimeout::NONE }).ok();
        }
    }
}

impl Drop for EmbeddedShare {
    fn drop(&mut self) {
        self.shared.stop.write(1).ok();
        self.thread.take().map(JoinHandle::join);
    }
}
