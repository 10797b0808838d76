//! What differs between the daemon and a meeting point.

use std::{net::IpAddr, os::fd::BorrowedFd};

use swml_limits::Refusal;
use swml_membership::{Loss, NamedJobs, Ticket};
use swml_proto::{Claim, DescribeResponse, JobNews, join_step::Step};
use tokio::sync::mpsc;

use crate::{Peer, Role};

/// A rank's place in its job, and the channel of its news.
pub type Place = (Ticket, mpsc::Receiver<JobNews>);

/// The owner of the named jobs behind one TCP port. The methods that [`NamedJobs`] also has pass on
/// to those, with the venue's own lock and clock.
pub trait Venue: Clone + Send + Sync + 'static {
    /// The port under which the jobs are known.
    fn port(&self) -> u16;

    /// Sees each connection before anything is read from it, and says whether it may make requests.
    fn admit(&self, socket: BorrowedFd<'_>, ip: IpAddr) -> Result<(), Refusal>;

    /// Hears of each refusal, and of the rank that the peer had asked to be.
    fn refused(&self, _ip: IpAddr, _role: Option<Role>, _refusal: &Refusal) {}

    fn describe(&self, peer: &Peer) -> DescribeResponse;

    /// Makes the venue's own checks, of the token among others, before [`NamedJobs::claim`].
    fn claim(&self, claim: &Claim, peer: &Peer) -> Result<Place, Refusal>;

    fn step(&self, ticket: Ticket, step: Step);

    /// The rank's stream has ended, with or without a `Leave` step.
    fn lose(&self, ticket: Ticket, loss: Loss);

    fn tick(&self);

    fn read_jobs<T>(&self, read: impl FnOnce(&NamedJobs) -> T) -> T;
}
