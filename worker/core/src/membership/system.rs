//! What membership needs from the machine that it runs on. No method waits for another machine.

use std::net::{IpAddr, SocketAddr};

use swml_proto::{Claim, DescribeResponse, Offer, job_news::News, join_step::Step};
use swml_switch::JobSpec;

use super::{Agreement, Name};
use crate::Error;

/// Stands for one `Join` stream. No number is used twice.
pub type Stream = usize;

/// The answers to what a [`System`] was asked. Each may come at any later time.
#[derive(Debug)]
pub enum Event {
    /// The addresses of the name with this index.
    Resolved(usize, Result<Vec<SocketAddr>, Error>),
    /// A Tofino's controller gives no description.
    Described(SocketAddr, Result<Option<DescribeResponse>, Miss>),
    News(Stream, News),
    /// The stream has ended or gone silent, and is of no more use. A miss says that its claim failed.
    Closed(Stream, Option<Miss>),
    /// The number that the ranks which share this rank's memory have in common.
    Host(Result<u64, Error>),
    /// A datagram has come by the [`Path`] with this id.
    Echo(usize, Vec<u8>),
}

/// Why a controller is of no use now.
#[derive(Clone, Debug)]
pub struct Miss {
    pub kind: MissKind,
    pub error: Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissKind {
    Silent,
    /// Its host says that nothing listens there.
    Stopped,
    /// It is draining, or has no room.
    Busy,
    /// This rank cannot work with it, though both are set up well.
    Unfit,
    /// It will not have this rank, or the options cannot work with it.
    Refusing,
}

impl Miss {
    pub fn silent(address: SocketAddr) -> Self {
        let error = Error::Unreachable { address, reason: "it is silent".into() };
        Self { kind: MissKind::Silent, error }
    }

    /// Whether it is worth waiting for.
    pub(super) fn may_pass(&self) -> bool {
        matches!(self.kind, MissKind::Silent | MissKind::Stopped | MissKind::Busy)
    }
}

pub trait System {
    fn resolve(&mut self, index: usize, name: &Name);

    fn describe(&mut self, controller: SocketAddr);

    /// Opens a stream on the connection that described a controller, and so never to its successor.
    fn claim(&mut self, controller: SocketAddr, claim: Claim) -> Stream;

    /// Closes the connection that described a controller, which has got no claim.
    fn hang_up(&mut self, controller: SocketAddr);

    fn send(&mut self, stream: Stream, step: Step);

    /// Finds the ranks on this host that give the same `key`, which is a secret.
    fn find_host(&mut self, key: u64, threads: usize);

    /// Returns a UDP port for each thread, on which this rank could serve a share.
    fn reserve_ports(&mut self, ip: IpAddr, threads: usize) -> Result<Vec<u32>, Error>;

    /// Starts a share on each of the first `threads` of those ports that has none.
    fn serve(&mut self, job: &JobSpec, threads: usize) -> Result<(), Error>;

    /// Fails unless the rank can spare what the threads of `next` need.
    fn may_run(&mut self, next: &Agreement) -> Result<(), Error>;

    /// Makes the threads of `next` ready beside those that run, so that changing over cannot fail.
    fn recruit(&mut self, next: Agreement) -> Result<(), Error>;

    /// Lets go of those, unless they have taken over.
    fn disband(&mut self);

    fn random(&mut self) -> u64;

    fn paths(&mut self) -> &mut dyn Paths;
}

/// The ways that packets can take, over UDP or RoCE.
pub trait Paths {
    /// `daemon` describes what is there, unless that is a rank.
    fn route(&mut self, to: IpAddr, daemon: Option<&DescribeResponse>) -> Result<Route, Error>;

    /// Opens a path for probes, to a share that takes IP packets of up to `mtu` bytes.
    fn open(&mut self, route: Route, port: u16, mtu: usize) -> Result<Path, Error>;

    /// Whatever goes wrong is a loss.
    fn probe(&mut self, path: usize, datagram: &[u8]);

    fn close(&mut self, _path: usize) {}

    /// What the kernel last said against a probe.
    fn last_error(&self, _path: usize) -> Option<&'static str> {
        None
    }

    /// The most that this rank can do with a controller's job that has `key`, over a path with `mtu`.
    fn offer(
        &mut self,
        controller: &DescribeResponse,
        key: u64,
        route: Route,
        mtu: usize,
    ) -> Result<Offer, Error>;
}

/// An address at which a share may be, and this host's end of the way there.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub to: IpAddr,
    pub from: IpAddr,
    pub mac: u64,
    pub mtu: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub id: usize,
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The longest IP packet that this host would send, and the longest that is of any use.
    pub mtu: usize,
    pub most: usize,
    /// The bytes of an IP packet around a probe.
    pub overhead: usize,
}
