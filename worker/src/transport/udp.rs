//! One thread's ways to the shares: sockets to the others, and plain calls to the rank's own.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use swml_wire::native::HEADER_LEN;
use swml_worker_core::{
    Append, Error, Sender, Transport, failed_to,
    membership::{Agreement, Destination, Room},
    native::Thread,
};

use super::{EmbeddedShare, Sockets, UdpProbes};
use crate::{options::Options, run::Pollable};

const WATCH: &str = "watch a socket";

enum Way {
    Sockets(Sockets),
    Own(Arc<EmbeddedShare>),
    /// Its sockets could not be opened. Its silence gets the share left out.
    Closed,
}

pub struct Udp {
    options: Options,
    thread: Thread,
    /// The way to each share with the id and the room that it is for, and one descriptor that says which have anything.
    ways: Vec<Way>,
    ids: Vec<(u64, Room)>,
    epoll: Epoll,
    events: Vec<EpollEvent>,
    own_share: Option<Arc<EmbeddedShare>>,
}

impl Udp {
    pub fn new(
        options: Options,
        agreement: &Agreement,
        thread: Thread,
        own_share: Option<Arc<EmbeddedShare>>,
    ) -> Result<Self, Error> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed_to(WATCH))?;
        let (ways, ids, events) = Default::default();
        let mut udp = Self { options, thread, ways, ids, epoll, events, own_share };
        udp.connect(agreement, |_, error| Err(error)).map(|()| udp)
    }

    /// Keeps the ways that are still needed. `on_error` decides about one that cannot be opened.
    fn connect(
        &mut self,
        agreement: &Agreement,
        on_error: impl Fn(&Destination, Error) -> Result<Way, Error>,
    ) -> Result<(), Error> {
        let is_needed = |(id, way): &((u64, Room), Way)| {
            matches!(way, Way::Sockets(_))
                && agreement.shares.iter().any(|it| (it.id, it.room) == *id)
        };
        let mut known: BTreeMap<_, _> =
            self.ids.drain(..).zip(self.ways.drain(..)).filter(is_needed).collect();
        let mut probes = UdpProbes::new(&self.options);
        for share in &agreement.shares {
            let way = match (known.remove(&(share.id, share.room)), &self.own_share) {
                (Some(way), _) => way,
                (None, Some(own)) if share.is_own() => Way::Own(own.clone()),
                (None, _) => match probes.connect_to(share, agreement, self.thread) {
                    Ok(sockets) => Way::Sockets(sockets),
                    Err(error) => on_error(share, error)?,
                },
            };
            self.ways.push(way);
            self.ids.push((share.id, share.room));
        }
        self.watch().map_err(failed_to(WATCH))
    }

    fn watch(&mut self) -> nix::Result<()> {
        let (epoll, mut watched) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, 0);
        for (share, way) in (0..).zip(&self.ways) {
            let mut watch = |descriptor, flags| {
                watched += 1;
                epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN | flags, share))
            };
            let level = EpollFlags::empty();
            match way {
                // Every packet would have the kernel tell the set as well.
                Way::Sockets(_) if self.ways.len() == 1 => {}
                Way::Sockets(sockets) => {
                    sockets.descriptors().try_for_each(|it| watch(it, level))?
                }
                Way::Own(own) => {
                    watch(own.packets(), level).and(watch(own.replies(), EpollFlags::EPOLLET))?
                }
                Way::Closed => {}
            }
        }
        (self.epoll, self.events) =
            (epoll, vec![EpollEvent::new(EpollFlags::EPOLLIN, 0); watched.max(1)]);
        Ok(())
    }
}

impl Transport for Udp {
    fn reconnect(&mut self, agreement: &Agreement) -> Result<(), Error> {
        self.connect(agreement, |share, error| {
            tracing::warn!("{share} cannot be used: {error}");
            Ok(Way::Closed)
        })
    }

    fn run(&self, share: usize) -> usize {
        match &self.ways[share] {
            Way::Sockets(sockets) => sockets.run(),
            Way::Own(_) | Way::Closed => usize::MAX,
        }
    }

    #[inline]
    fn receive(
        &mut self,
        mut take: impl FnMut(usize, &[u8]) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let ready = match self.ways[..] {
            // With one daemon it is quicker to read than to ask first.
            [Way::Sockets(_)] => 1,
            _ => self.epoll.wait(&mut self.events, EpollTimeout::ZERO).unwrap_or(0),
        };
        let mut has_received = false;
        for share in self.events[..ready].iter().map(|event| event.data() as usize) {
            has_received |= match &mut self.ways[share] {
                Way::Sockets(sockets) => sockets.receive(|datagram| take(share, datagram))?,
                Way::Own(own) => own.server().serve(),
                Way::Closed => false,
            };
        }
        for (share, way) in self.ways.iter().enumerate() {
            if let Way::Own(own) = way {
                let mut server = own.server();
                has_received |= server.has_replies_for_leader();
                server.take_replies(|datagram| take(share, datagram))?;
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
            Way::Closed => write(&mut |_, _| Ok(())).map(|()| false),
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
