//! One thread's ways to the shares: sockets to the others, and plain calls to the rank's own.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use swml_wire::native::HEADER_LEN;
use swml_worker_core::{Append, Error, Sender, Transport};

use super::{EmbeddedShare, Sockets};
use crate::run::Pollable;

pub enum Way {
    Sockets(Sockets),
    Own(Arc<EmbeddedShare>),
}

pub struct Udp {
    /// The way to each share, and one descriptor that says which of them have anything.
    ways: Vec<Way>,
    epoll: Epoll,
    events: Vec<EpollEvent>,
    own_share: Option<Arc<EmbeddedShare>>,
}

impl Udp {
    pub fn new(ways: Vec<Way>, own_share: Option<Arc<EmbeddedShare>>) -> nix::Result<Self> {
        let (epoll, mut watched) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, 0);
        for (share, way) in (0..).zip(&ways) {
            let mut watch = |descriptor, flags| {
                watched += 1;
                epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN | flags, share))
            };
            let level = EpollFlags::empty();
            match way {
                // Every packet would have the kernel tell the set as well.
                Way::Sockets(_) if ways.len() == 1 => {}
                Way::Sockets(sockets) => {
                    sockets.descriptors().try_for_each(|it| watch(it, level))?
                }
                Way::Own(own) => {
                    watch(own.packets(), level).and(watch(own.replies(), EpollFlags::EPOLLET))?
                }
            }
        }
        let events = vec![EpollEvent::new(EpollFlags::EPOLLIN, 0); watched.max(1)];
        Ok(Self { ways, epoll, events, own_share })
    }
}

impl Transport for Udp {
    fn run(&self, share: usize) -> usize {
        match &self.ways[share] {
            Way::Sockets(sockets) => sockets.run(),
            Way::Own(_) => usize::MAX,
        }
    }

    #[inline]
    fn receive(
        &mut self,
        mut take: impl FnMut(usize, bool, &[u8]) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let ready = match self.ways[..] {
            // With one daemon it is quicker to read than to ask first.
            [Way::Sockets(_)] => 1,
            _ => self.epoll.wait(&mut self.events, EpollTimeout::ZERO).unwrap_or(0),
        };
        let mut has_received = false;
        for share in self.events[..ready].iter().map(|event| event.data() as usize) {
            has_received |= match &mut self.ways[share] {
                Way::Sockets(sockets) => {
                    sockets.receive(|datagram| take(share, false, datagram))?
                }
                Way::Own(own) => own.server().serve(),
            };
        }
        for (share, way) in self.ways.iter().enumerate() {
            if let Way::Own(own) = way {
                let mut server = own.server();
                has_received |= server.has_replies_for_leader();
                server.take_replies(|datagram| take(share, true, datagram))?;
            }
        }
        Ok(has_received)
    }

    #[inline]
    fn send(
        &mut self,
        share: usize,
        write: impl FnOnce(Append<'_>) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        match &mut self.ways[share] {
            Way::Sockets(sockets) => {
                write(&mut |header, body| {
                    let datagram = sockets.append(header.slot.into(), HEADER_LEN + body.len());
                    datagram.map(|datagram| header.write(body, datagram))
                })?;
                sockets.flush().map(|()| false)
            }
            Way::Own(own) => {
                let mut server = own.server();
                write(&mut |header, body| {
                    server.serve_leader(header, body);
                    Ok(())
                })?;
                server.flush();
                Ok(server.has_replies_for_leader())
            }
        }
    }

    fn missing_hosts(&self) -> Vec<usize> {
        self.own_share.iter().flat_map(|own| own.server().missing_hosts()).collect()
    }
}

impl Pollable for Sender<Udp> {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        match &self.transport.ways[..] {
            [Way::Sockets(only)] => only.descriptors().collect(),
            _ => vec![self.transport.epoll.0.as_fd()],
        }
    }
}
