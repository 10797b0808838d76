//! The threads that move pieces. All comms share them, and they end with the last one.
//!
//! They sleep on one epoll instance, which wakes one of them for a stream that has both work and a
//! ready socket.

use std::{
    collections::HashMap,
    os::fd::AsRawFd,
    sync::{Arc, Mutex, RwLock, Weak, atomic::Ordering::SeqCst},
    thread::JoinHandle,
};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
    eventfd::{EfdFlags, EventFd},
};

use super::{Direction, stream::Stream, width::spare_cpus};
use crate::abi::{Failure, Status};

/// This many fill any NIC that has no RDMA.
const MAX_THREADS: usize = 32;
/// The other events have a stream's descriptor.
const STOP: u64 = u64::MAX;

pub struct Helpers {
    shared: Arc<Shared>,
    stop: EventFd,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

struct Shared {
    epoll: Epoll,
    streams: RwLock<HashMap<u64, Arc<Stream>>>,
}

impl Helpers {
    /// Adds `count` threads to the process's, as far as there are CPUs for them.
    pub fn hire(count: usize) -> Result<Arc<Self>, Failure> {
        static CURRENT: Mutex<Weak<Helpers>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock().unwrap();
        let helpers = current.upgrade().map_or_else(Self::new, Ok).map_err(refused)?;
        *current = Arc::downgrade(&helpers);
        let limit = spare_cpus().min(MAX_THREADS).max(count);
        let mut threads = helpers.threads.lock().unwrap();
        for _ in 0..count.min(limit.saturating_sub(threads.len())) {
            let shared = helpers.shared.clone();
            threads.push(swml_worker::spawn("swml-net", move || shared.run())?);
        }
        drop(threads);
        Ok(helpers)
    }

    fn new() -> nix::Result<Arc<Self>> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let stop = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
        epoll.add(&stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
        let shared = Arc::new(Shared { epoll, streams: RwLock::default() });
        Ok(Arc::new(Self { shared, stop, threads: Mutex::default() }))
    }

    pub fn add(&self, stream: &Arc<Stream>) -> Result<(), Failure> {
        self.shared.streams.write().unwrap().insert(key(stream), stream.clone());
        let event = EpollEvent::new(EpollFlags::EPOLLONESHOT, key(stream));
        self.shared.epoll.add(&stream.socket, event).map_err(refused)
    }

    pub fn remove(&self, stream: &Stream) {
        self.shared.epoll.delete(&stream.socket).ok();
        self.shared.streams.write().unwrap().remove(&key(stream));
    }

    /// Has a helper take up the stream's work when its socket is ready.
    pub fn watch(&self, stream: &Stream) {
        self.shared.watch(stream);
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        self.stop.write(1).expect("the counter has room");
        for thread in self.threads.get_mut().unwrap().drain(..) {
            thread.join().ok();
        }
    }
}

impl Shared {
    fn run(&self) {
        let mut events = [EpollEvent::empty()];
        loop {
            // A debugger interrupts the wait, even though signals are blocked.
            let Ok(1) = self.epoll.wait(&mut events, EpollTimeout::NONE) else { continue };
            if events[0].data() == STOP {
                return;
            }
            let stream = self.streams.read().unwrap().get(&events[0].data()).cloned();
            if let Some(stream) = stream {
                stream.advance();
                stream.is_watched.store(false, SeqCst);
                self.watch(&stream);
            }
        }
    }

    fn watch(&self, stream: &Stream) {
        if stream.has_work() && !stream.is_watched.swap(true, SeqCst) {
            let readiness = match stream.direction {
                Direction::Send => EpollFlags::EPOLLOUT,
                Direction::Receive => EpollFlags::EPOLLIN,
            };
            let mut event = EpollEvent::new(readiness | EpollFlags::EPOLLONESHOT, key(stream));
            // It fails only for a stream that has just been removed.
            self.epoll.modify(&stream.socket, &mut event).ok();
        }
    }
}

fn key(stream: &Stream) -> u64 {
    stream.socket.as_raw_fd() as u64
}

fn refused(error: nix::Error) -> Failure {
    Status::SystemError.because(format!("cannot watch sockets with epoll: {error}"))
}
