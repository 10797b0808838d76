//! Calls in the native protocol, whose packets follow each other without a gap.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use swml_wire::native::Operation;

use super::{Account, Engine, Peers};
use crate::{
    Error, Statistics,
    datapath::Sockets,
    embedded::Followers,
    error::failed_to,
    protocol::native::{Failure, Shares},
    tensor::Tensors,
};

pub struct NativeEngine {
    shares: Shares,
    payload: usize,
    /// The sockets of each share, and one descriptor that says which of them have anything.
    sockets: Vec<Sockets>,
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
        sockets: Vec<Sockets>,
        followers: Followers,
        peers: Peers,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let epoll =
            Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed_to("make an epoll set"))?;
        for (share, sockets) in (0..).zip(&sockets).filter(|_| sockets.len() > 1) {
            let watch = |socket| epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, share));
            sockets.descriptors().try_for_each(watch).map_err(failed_to("watch a socket"))?;
        }
        let events = vec![EpollEvent::new(EpollFlags::EPOLLIN, 0); sockets.len()];
        let payload = shares.payload();
        let (awaited, waiting_since, last_report) = Default::default();
        Ok(Self {
            shares,
            payload,
            sockets,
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
        let Self { shares, sockets, epoll, events, followers, peers, timeout, .. } = self;
        // With one share it is quicker to read than to ask first.
        let ready = if sockets.len() == 1 {
            1
        } else {
            epoll.wait(events, EpollTimeout::ZERO).unwrap_or(0)
        };
        let (mut has_received, mut has_result) = (false, false);
        for share in events[..ready].iter().map(|event| event.data() as usize) {
            has_received |= sockets[share].receive(|datagram| {
                let result = shares.handle(share, datagram, now);
                if let Some((part, values)) =
                    result.map_err(|failure| explain(failure, &peers.leaders, *timeout))?
                {
                    followers.write(&mut *calls[part.call], part, values);
                    has_result = true;
                }
                Ok(())
            })?;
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

    fn send(&mut self, calls: &mut Tensors<'_>, now: Duration) -> Result<(), Error> {
        let Self { shares, followers, .. } = self;
        for (share, sockets) in self.sockets.iter_mut().enumerate() {
            while let Some(transmit) = shares.poll_transmit(share, now) {
                let datagram =
                    sockets.append(transmit.header.slot.into(), transmit.datagram_len())?;
                shares.write(&transmit, datagram, |part, wire| {
                    followers.read(&mut *calls[part.call], part, wire)
                });
            }
            sockets.flush()?;
        }
        Ok(())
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
        self.send(calls, now)?;
        Ok(has_received)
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
        let mut descriptors = match &self.sockets[..] {
            [only] => only.descriptors().collect(),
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
