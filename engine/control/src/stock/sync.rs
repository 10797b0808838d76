//! The Barrier and Broadcast requests of one job, which keep its workers in step during set-up.
//!
//! The stock worker's set-up goes like this:
//!
//! 1. Rank 0, the *root*, broadcasts a session id. Its request returns at once, and leaves an [`Offer`].
//!    Each other rank's request waits, as a [`Taker`], until it can take that value.
//! 2. Rank 0 registers, and all ranks meet at a barrier.
//! 3. The other ranks register, and all meet at a second barrier.
//!
//! The requests carry no launch id, so the hard part is to keep a launch that died half-way from
//! confusing the next. A request that waits is simply withdrawn when its future is dropped. An offer
//! outlives its request, so its fate depends on what its root does next:
//!
//! - If the root goes on with set-up and then dies or starts over, the offer is withdrawn.
//! - If the root just closes its connection, it may have finished in good order. The offer is then
//!   an *orphan*: it stays for a while, and a rank takes it only if no living root turns up.

use std::{
    collections::VecDeque,
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, Weak},
    time::Duration,
};

use swml_limits::{Refusal, require};
use swml_rpc::Client;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout},
};

/// The limit on waiting Broadcast requests, and on values that not every rank has taken.
const MAX_PENDING: usize = 1024;
/// How long a rank waits for a living root before it takes the value of one that has gone.
const ORPHAN_DELAY: Duration = Duration::from_secs(1);
const ORPHAN_LIFETIME: Duration = Duration::from_secs(10);

/// Broadcast requests belong together if they agree in these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Group {
    pub workers: u8,
    pub root: u8,
}

impl Group {
    fn ranks(self) -> impl Iterator<Item = u8> {
        0..self.workers
    }
}

/// Workers that are waiting for others to start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SetupWait {
    pub workers: u8,
    /// How long the first of them has waited.
    pub waited: Duration,
    pub in_barrier: usize,
    pub in_broadcast: usize,
    /// Ranks that have not asked at all.
    pub absent_ranks: Vec<u8>,
    /// Ranks that began the set-up, and have no request open now.
    pub stopped_ranks: Vec<u8>,
    /// Ranks that several workers wait as, with where their requests come from.
    pub contested_ranks: Vec<(u8, Vec<IpAddr>)>,
}

/// A Barrier request that waits for the others.
struct AtBarrier {
    workers: u8,
    /// The request has no rank, so this is from its connection's earlier requests, if it had any.
    rank: Option<u8>,
    client: Client,
    since: Instant,
    release: oneshot::Sender<()>,
}

/// A value that a root has broadcast.
struct Offer {
    group: Group,
    value: u64,
    /// The ranks that have not taken it.
    owed: Vec<u8>,
    client: Client,
    /// Whether the root has since registered or entered a barrier. It is cleared when one opens.
    is_in_setup: bool,
}

/// A Broadcast request that waits for its root's value.
struct Taker {
    group: Group,
    rank: u8,
    client: Client,
    since: Instant,
    /// This dies with the request's future.
    request: Weak<()>,
}

#[derive(Default)]
struct State {
    barrier: Vec<AtBarrier>,
    offers: VecDeque<Offer>,
    takers: Vec<Taker>,
}

impl State {
    fn withdraw_stale(&mut self) {
        for cancelled in self.barrier.extract_if(.., |request| request.release.is_closed()) {
            self.offers.retain(|offer| !(offer.is_in_setup && offer.client.is(&cancelled.client)));
        }
        self.takers.retain(|taker| taker.request.strong_count() > 0);
        self.offers.retain(|offer| {
            let may_stay = |gone_for| !offer.is_in_setup && gone_for < ORPHAN_LIFETIME;
            !offer.owed.is_empty() && offer.client.gone_for().is_none_or(may_stay)
        });
    }

    fn enter_setup(&mut self, client: &Client) {
        let theirs = self.offers.iter_mut().filter(|offer| offer.client.is(client));
        theirs.for_each(|offer| offer.is_in_setup = true);
    }

    /// Gives `rank` the oldest value from a living root, or else an orphan's if `accepts_orphan`.
    fn take(&mut self, group: Group, rank: u8, accepts_orphan: bool) -> Option<u64> {
        let is_ours = |offer: &Offer| offer.group == group && offer.owed.contains(&rank);
        let living = |offer: &Offer| is_ours(offer) && offer.client.gone_for().is_none();
        let orphan = || self.offers.iter().position(is_ours).filter(|_| accepts_orphan);
        let chosen = self.offers.iter().position(living).or_else(orphan)?;
        // Orphans that were passed over must not turn up in a later broadcast.
        for offer in self.offers.range_mut(..=chosen).filter(|offer| offer.group == group) {
            offer.owed.retain(|&owed| owed != rank);
        }
        Some(self.offers[chosen].value)
    }
}

#[derive(Default)]
pub(crate) struct Synchronizer {
    state: Mutex<State>,
    offered: Notify,
}

impl Synchronizer {
    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().expect("no holder panics");
        state.withdraw_stale();
        state
    }

    pub fn note_registration(&self, client: &Client) {
        self.state().enter_setup(client);
    }

    pub async fn barrier(&self, workers: u8, client: &Client) -> Result<(), Refusal> {
        let (release, released) = oneshot::channel();
        {
            let mut state = self.state();
            check_count(workers, state.barrier.first().map(|request| request.workers))?;
            state.enter_setup(client);
            let (client, since) = (client.clone(), Instant::now());
            let rank = client.role().as_ref().and_then(|role| role.rank.try_into().ok());
            state.barrier.push(AtBarrier { workers, rank, client, since, release });
            if state.barrier.len() == workers.into() {
                state.offers.iter_mut().for_each(|offer| offer.is_in_setup = false);
                state.barrier.drain(..).for_each(|request| _ = request.release.send(()));
            }
        }
        released.await.ok();
        Ok(())
    }

    pub fn offer(&self, group: Group, value: u64, client: &Client) -> Result<(), Refusal> {
        let mut state = self.state();
        // A root that broadcasts again has started over.
        state.offers.retain(|offer| !(offer.is_in_setup && offer.group.root == group.root));
        require!(
            state.offers.len() < MAX_PENDING,
            Full,
            "{MAX_PENDING} broadcasts, the limit, are waiting for ranks that have not asked"
        );
        let owed = group.ranks().filter(|&rank| rank != group.root).collect();
        let offer = Offer { group, value, owed, client: client.clone(), is_in_setup: false };
        state.offers.push_back(offer);
        self.offered.notify_waiters();
        Ok(())
    }

    pub async fn take(&self, group: Group, rank: u8, client: &Client) -> Result<u64, Refusal> {
        let (request, since) = (Arc::new(()), Instant::now());
        {
            let mut state = self.state();
            require!(
                state.takers.len() < MAX_PENDING,
                Full,
                "{MAX_PENDING} Broadcast requests, the limit, are already waiting"
            );
            state.takers.push(Taker {
                group,
                rank,
                client: client.clone(),
                since,
                request: Arc::downgrade(&request),
            });
        }
        loop {
            let offered = self.offered.notified();
            {
                let mut state = self.state();
                if let Some(value) = state.take(group, rank, since.elapsed() >= ORPHAN_DELAY) {
                    return Ok(value);
                }
                let is_waiting =
                    |offer: &&Offer| offer.is_in_setup && offer.group.root == group.root;
                check_count(
                    group.workers,
                    state.offers.iter().find(is_waiting).map(|o| o.group.workers),
                )?;
            }
            timeout(ORPHAN_DELAY, offered).await.ok();
        }
    }

    pub fn waiting(&self) -> Option<SetupWait> {
        let state = self.state();
        let at_barrier = state.barrier.iter().map(|request| (request.since, request.workers));
        let takers = state.takers.iter().map(|taker| (taker.since, taker.group.workers));
        let (since, workers) = at_barrier.chain(takers).min()?;
        let in_requests =
            state.barrier.iter().filter_map(|request| Some((request.rank?, &request.client)));
        let present: Vec<_> = in_requests
            .chain(state.takers.iter().map(|taker| (taker.rank, &taker.client)))
            .collect();
        let (in_barrier, in_broadcast) = (state.barrier.len(), state.takers.len());
        let are_all_known = present.len() == in_barrier + in_broadcast;
        // Nobody reaches a barrier before the root has offered, and an offer lasts until all have it.
        let offer = state.offers.back().filter(|offer| offer.is_in_setup);
        let has_begun = |rank| offer.map_or(in_barrier > 0, |offer| !offer.owed.contains(&rank));

        let (mut absent_ranks, mut stopped_ranks, mut contested_ranks) = (vec![], vec![], vec![]);
        for rank in 0..workers {
            let theirs = present.iter().filter(|(theirs, _)| *theirs == rank);
            let mut clients: Vec<_> = theirs.map(|&(_, client)| client).collect();
            clients.dedup_by(|a, b| a.is(b));
            match clients.len() {
                0 if !has_begun(rank) => absent_ranks.push(rank),
                0 if are_all_known => stopped_ranks.push(rank),
                0 | 1 => {}
                _ => contested_ranks.push((rank, clients.into_iter().map(Client::ip).collect())),
            }
        }
        Some(SetupWait {
            workers,
            waited: since.elapsed(),
            in_barrier,
            in_broadcast,
            absent_ranks,
            stopped_ranks,
            contested_ranks,
        })
    }
}

fn check_count(workers: u8, waiting: Option<u8>) -> Result<(), Refusal> {
    let waiting = waiting.unwrap_or(workers);
    require!(
        workers == waiting,
        Invalid,
        "num_workers is {workers}, and others are waiting for {waiting} workers: give every rank \
         the same count, and stop any left from an earlier launch"
    );
    Ok(())
}

#[cfg(test)]
mod tests;
