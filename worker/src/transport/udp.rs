//! One thread's ways to the shares: sockets to the others, and plain calls to the rank's own.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use swml_wire::native::HEADER_LEN;
use swml_worker_core::{
    Append, Error, Sender, Transport, failed_to,
    membership::{Agreement, Destination},
    native::Thread,
};

use super::{EmbeddedShare, Sockets, UdpProbes};
use crate::{options::Options, run::Pollable};

const WATCH: &str = "watch a socket";
const RETRY_AFTER: Duration = Duration::from_millis(500);

enum Way {
    Sockets(Sockets),
    Own(Arc<EmbeddedShare>),
    /// Its sockets could not be opened at this time.
    Closed(Instant),
}

pub struct Udp {
    options: Options,
    thread: Thread,
    agreement: Agreement,
    /// The way to each of its shares, and one descriptor that says which have anything.
    ways: Vec<Way>,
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
        let (agreement, ways, events) = (agreement.clone(), Vec::new(), Vec::new());
        let mut udp = Self { options, thread, agreement, ways, epoll, events, own_share };
        let mut probes = UdpProbes::new(&udp.options);
        let ways = udp.agreement.shares.iter().map(|share| udp.open(share, &mut probes));
        udp.ways = ways.collect::<Result<_, _>>()?;
        udp.watch().map(|()| udp)
    }

    fn open(&self, share: &Destination, probes: &mut UdpProbes<'_>) -> Result<Way, Error> {
        match &self.own_share {
            Some(own) if share.is_own() => Ok(Way::Own(own.clone())),
            _ => probes.connect_to(share, &self.agreement, self.thread).map(Way::Sockets),
        }
    }

    #[cold]
    fn try_again(&mut self, share: usize) -> Result<(), Error> {
        self.unwatch();
        let way = self.open(&self.agreement.shares[share], &mut UdpProbes::new(&self.options));
        self.ways[share] = way.unwrap_or_else(|_| Way::Closed(Instant::now()));
        self.watch()
    }

    fn watched(&self) -> Vec<(BorrowedFd<'_>, EpollEvent)> {
        let mut all = Vec::new();
        for (share, way) in (0..).zip(&self.ways) {
            let [level, edge] = [EpollFlags::empty(), EpollFlags::EPOLLET]
                .map(|flags| EpollEvent::new(EpollFlags::EPOLLIN | flags, share));
            match way {
                // Every packet would have the kernel tell the set as well.
                Way::Sockets(_) if self.ways.len() == 1 => {}
                Way::Sockets(sockets) => all.extend(sockets.descriptors().map(|it| (it, level))),
                Way::Own(own) => all.extend([(own.packets(), level), (own.replies(), edge)]),
                Way::Closed(_) => {}
            }
        }
        all
    }

    fn watch(&mut self) -> Result<(), Error> {
        let watched = self.watched();
        for &(descriptor, event) in &watched {
            self.epoll.add(descriptor, event).map_err(failed_to(WATCH))?;
        }
        self.events = vec![EpollEvent::new(EpollFlags::EPOLLIN, 0); watched.len().max(1)];
        Ok(())
    }

    /// The set stays, since the process may have no descriptor left for another.
    fn unwatch(&self) {
        self.watched().into_iter().for_each(|(descriptor, _)| _ = self.epoll.delete(descriptor));
    }
}

impl Transport for Udp {
    fn reconnect(&mut self, agreement: &Agreement) -> Result<(), Error> {
        self.unwatch();
        let before = std::mem::replace(&mut self.agreement, agreement.clone());
        let mut known = BTreeMap::new();
        for (share, way) in before.shares.iter().zip(self.ways.drain(..)) {
            if let (Way::Sockets(sockets), true) = (way, agreement.share(share.id).is_some()) {
                known.insert(share.id, (share.room, sockets));
            }
        }
        let mut probes = UdpProbes::new(&self.options);
        for share in &agreement.shares {
            let way = match known.remove(&share.id) {
                Some((room, sockets)) if room == share.room => Way::Sockets(sockets),
                // More slots are not worth a share that works.
                Some((_, mut old)) => self.open(share, &mut probes).unwrap_or_else(|_| {
                    old.cover(share.room.slots_of(self.thread), agreement.payload);
                    Way::Sockets(old)
                }),
                None => self.open(share, &mut probes).unwrap_or_else(|error| {
                    tracing::debug!("{share} cannot be used for now: {error}");
                    Way::Closed(Instant::now())
                }),
            };
            self.ways.push(way);
        }
        self.watch()
    }

    fn is_closed(&self, share: usize) -> bool {
        matches!(self.ways[share], Way::Closed(_))
    }

    fn run(&self, share: usize) -> usize {
        match &self.ways[share] {
            Way::Sockets(sockets) => sockets.run(),
            Way::Own(_) | Way::Closed(_) => usize::MAX,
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
        let (mut has_received, mut has_served) = (false, false);
        for share in self.events[..ready].iter().map(|event| event.data() as usize) {
            has_received |= match &mut self.ways[share] {
                Way::Sockets(sockets) => sockets.receive(|datagram| take(share, datagram))?,
                Way::Own(own) => {
                    has_served = true;
                    own.server().serve()
                }
                Way::Closed(_) => false,
            };
        }
        for (share, way) in self.ways.iter().enumerate() {
            if let Way::Own(own) = way {
                let mut server = own.server();
                if !has_served && server.has_backlog() {
                    has_received |= server.serve();
                }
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
                    let body = body.bytes();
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
            Way::Closed(since) if since.elapsed() >= RETRY_AFTER => {
                self.try_again(share).map(|()| false)
            }
            Way::Closed(_) => write(&mut |_, _| Ok(())).map(|()| false),
        }
    }

    fn recall(&mut self) {
        self.own_share.iter().for_each(|own| own.recall());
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
