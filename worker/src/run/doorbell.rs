//! What wakes a loop's thread, whether that is parked or sleeps on its sockets.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, OnceLock},
    task::Wake,
    thread::Thread,
    time::Duration,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, ppoll},
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout},
        eventfd::{EfdFlags, EventFd},
    },
};
use swml_worker_core::{Error, failed_to};

pub struct Doorbell {
    /// It watches eventfds for edges. Nobody reads those, so one write can wake many processes.
    edges: Epoll,
    event: EventFd,
    thread: OnceLock<Thread>,
}

impl Doorbell {
    /// A write to the eventfd `of_host` ends a sleep too.
    pub fn new(of_host: Option<BorrowedFd<'_>>) -> Result<Arc<Self>, Error> {
        let make = || -> nix::Result<_> {
            let edges = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
            for descriptor in of_host.into_iter().chain([event.as_fd()]) {
                edges.add(
                    descriptor,
                    EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0),
                )?;
            }
            Ok(Arc::new(Self { edges, event, thread: OnceLock::new() }))
        };
        make().map_err(failed_to("make an eventfd"))
    }

    pub(super) fn set_thread(&self, thread: Thread) {
        self.thread.get_or_init(|| thread);
    }

    /// Sleeps until it rings, one of `descriptors` is readable, or `timeout` has passed.
    pub(super) fn sleep(
        &self,
        descriptors: Vec<BorrowedFd<'_>>,
        timeout: Duration,
    ) -> Result<(), Error> {
        let descriptors = [self.edges.0.as_fd()].into_iter().chain(descriptors);
        let mut watched: Vec<_> =
            descriptors.map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
        match ppoll(&mut watched, Some(timeout.into()), None) {
            Ok(_) if watched[0].any() == Some(true) => {
                self.edges.wait(&mut [EpollEvent::empty(); 2], EpollTimeout::ZERO).ok();
            }
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(failed_to("wait for packets")(errno)),
        }
        Ok(())
    }
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.event.write(1).expect("an eventfd counts further than anybody rings");
        self.thread.get().into_iter().for_each(Thread::unpark);
    }
}
