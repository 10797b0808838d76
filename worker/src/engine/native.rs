//! Calls in the native protocol, whose packets follow each other without a gap.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use swml_wire::native::{self, HEADER_LEN, Header, Operation};

use super::{Account, Engine, Peers};
use crate::{
    Error, Statistics,
    datapath::Sockets,
    embedded::{EmbeddedShare, Followers},
    error::failed_to,
    protocol::native::{Body, Failure, Shares},
    tensor::Tensors,
};

type SendDatagram<'a> = &'a mut dyn FnMut(&Header, &[u8]) -> Result<(), Error>;

/// The way to a share.
pub enum Path {
    Sockets(Sockets),
    Own(Arc<EmbeddedShare>),
}

pub struct NativeEngine {
    shares: Shares,
    payload: usize,
    /// Room for values that do not travel as they are in the tensor.
    room: Vec<u8>,
    /// The path to each share, and one descriptor that says which of them have anything.
    paths: Vec<Path>,
    epoll: Epoll,
    events: Vec<EpollEvent>,
    followers: Followers,
    peers: Peers,
    /// The calls that some follower has yet to make.
    awaited: VecDeque<Operation>,
    timeout: Duration,
    /// Since when this rank has done nothing but wait for its followers.
    waiting_since: Option<Duration>,
    /// When the followers were last told of progress.
    last_report: Duration,
}

impl NativeEngine {
    pub fn new(
        shares: Shares,
        paths: Vec<Path>,
        followers: Followers,
        peers: Peers,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let epoll =
            Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed_to("make an epoll set"))?;
        let mut watched = 0;
        for (share, path) in (0..).zip(&paths) {
            let mut watch = |descriptor, flags| {
                watched += 1;
                epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN | flags, share))
            };
            let level = EpollFlags::empty();
            match path {
                // Every packet would have the kernel tell the set as well.
                Path::Sockets(_) if paths.len() == 1 => Ok(()),
                Path::Sockets(sockets) => sockets.descriptors().try_for_each(|it| watch(it, level)),
                Path::Own(own) => {
                    watch(own.packets(), level).and(watch(own.replies(), EpollFlags::EPOLLET))
                }
            }
            .map_err(failed_to("watch a socket"))?;
        }
        let events = vec![EpollEvent::new(EpollFlags::EPOLLIN, 0); watched.max(1)];
        let payload = shares.payload();
        let (awaited, waiting_since, last_report) = Default::default();
        Ok(Self {
            shares,
            payload,
            room: vec![0; payload],
            paths,
            epoll,
            events,
            followers,
            peers,
            awaited,
            timeout,
            waiting_since,
            last_report,
        })
    }

    /// Returns whether any datagram came, and whether any result did.
    fn receive(&mut self, calls: &mut Tensors<'_>, now: Duration) -> Result<(bool, bool), Error> {
        let Self { shares, paths, epoll, events, followers, peers, timeout, .. } = self;
        let ready = match paths[..] {
            // With one daemon it is quicker to read than to ask first.
            [Path::Sockets(_)] => 1,
            _ => epoll.wait(events, EpollTimeout::ZERO).unwrap_or(0),
        };
        let (mut has_received, mut has_result) = (false, false);
        let mut take = |share, is_own: bool, datagram: &[u8]| {
            let is_intact = |datagram: &[u8]| is_own || native::is_intact(datagram);
            let result = shares.handle_if(is_intact, share, datagram, now);
            if let Some((part, values)) =
                result.map_err(|failure| explain(failure, &peers.leaders, *timeout))?
            {
                followers.write(&mut *calls[part.call], part, values);
                has_result = true;
            }
            Ok(())
        };
        for share in events[..ready].iter().map(|event| event.data() as usize) {
            has_received |= match &mut paths[share] {
                Path::Sockets(sockets) => {
                    sockets.receive(|datagram| take(share, false, datagram))?
                }
                Path::Own(own) => own.server().serve(),
            };
        }
        for (share, path) in paths.iter().enumerate() {
            if let Path::Own(own) = path {
                let mut server = own.server();
                has_received |= server.has_replies_for_leader();
                server.take_replies(|datagram| take(share, true, datagram))?;
            }
        }
        Ok((has_received, has_result))
    }

    /// Begins the calls that the whole host has made.
    fn gather(&mut self, now: Duration) -> Result<(), Error> {
        while let Some(&operation) = self.awaited.front()
            && self.followers.have_made(self.shares.calls(), operation)?
        {
            self.awaited.pop_front();
            self.shares.begin(operation);
        }
        let is_waiting = self.shares.calls() == 0 && !self.awaited.is_empty();
        self.waiting_since = is_waiting.then(|| self.waiting_since.unwrap_or(now));
        match self.waiting_since {
            Some(since) if now >= since + self.timeout => {
                Err(Error::Stalled { waited: self.timeout })
            }
            _ => Ok(()),
        }
    }

    /// Returns whether this rank's own share has replied already.
    fn send(&mut self, calls: &mut Tensors<'_>, now: Duration) -> Result<bool, Error> {
        let Self { shares, followers, room, .. } = self;
        let mut has_replies = false;
        for (share, path) in self.paths.iter_mut().enumerate() {
            let mut send_all = |send: SendDatagram<'_>| {
                while let Some(transmit) = shares.poll_transmit(share, now) {
                    let body = match shares.body(&transmit) {
                        Body::Ready(body) => body,
                        Body::Input(part) => followers.read(&mut *calls[part.call], part, room),
                    };
                    send(&transmit.header, body)?;
                }
                Ok::<_, Error>(())
            };
            match path {
                Path::Sockets(sockets) => {
                    send_all(&mut |header, body| {
                        let datagram = sockets.append(header.slot.into(), HEADER_LEN + body.len());
                        datagram.map(|datagram| header.write(body, datagram))
                    })?;
                    sockets.flush()?;
                }
                Path::Own(own) => {
                    let mut server = own.server();
                    send_all(&mut |header, body| {
                        server.serve_leader(header, body);
                        Ok(())
                    })?;
                    server.flush();
                    has_replies = server.has_replies_for_leader();
                }
            }
        }
        Ok(has_replies)
    }
}

impl Engine for NativeEngine {
    fn begin(&mut self, operation: Operation) -> Result<(), Error> {
        if operation.blocks(self.payload) > u32::MAX.into() {
            return Err(Error::Invalid(format!(
                "a call has at most {} packets: split the slice",
                u32::MAX
            )));
        }
        self.awaited.push_back(operation);
        Ok(())
    }

    fn poll(&mut self, calls: &mut Tensors<'_>, now: Duration) -> Result<bool, Error> {
        let (has_received, has_result) = self.receive(calls, now)?;
        if has_result && now >= self.last_report + self.timeout / 8 {
            self.last_report = now;
            self.followers.report_progress();
        }
        self.gather(now)?;
        self.shares
            .tick(now)
            .map_err(|failure| explain(failure, &self.peers.leaders, self.timeout))?;
        Ok(self.send(calls, now)? || has_received)
    }

    fn finished(&mut self) -> bool {
        self.shares.finished().then(|| self.followers.end_call(self.shares.fractions())).is_some()
    }

    fn note_departure(&mut self, now: Duration) {
        self.shares.note_departure(now);
    }

    fn next_tick(&self) -> Option<Duration> {
        self.waiting_since.map(|since| since + self.timeout).or(self.shares.next_tick())
    }

    fn account(&self, now: Duration) -> Option<Account> {
        match self.waiting_since {
            Some(since) => Peers::late_followers(now - since, self.followers.late_ranks(0)),
            None => self.peers.account(&self.shares, now),
        }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let mut descriptors = match &self.paths[..] {
            [Path::Sockets(only)] => only.descriptors().collect(),
            _ => vec![self.epoll.0.as_fd()],
        };
        if !self.awaited.is_empty() {
            descriptors.extend(self.followers.awaited(self.shares.calls()));
        }
        descriptors
    }

    fn statistics(&self) -> Statistics {
        self.shares.statistics()
    }

    fn fractions(&self) -> &[f32] {
        self.shares.fractions()
    }
}

fn explain(failure: Failure, leaders: &[u32], timeout: Duration) -> Error {
    match failure {
        Failure::Mismatch { ours, rank, theirs } => {
            tracing::error!(
                "this rank's call {} asks for {}, and rank {}'s call {} for {}",
                ours.call,
                ours.operation,
                leaders.get(usize::from(rank)).unwrap_or(&rank.into()),
                theirs.call,
                theirs.operation
            );
            Error::Mismatch
        }
        Failure::LengthsDiffer => Error::Mismatch,
        Failure::Abandoned | Failure::Stalled => Error::Stalled { waited: timeout },
    }
}
