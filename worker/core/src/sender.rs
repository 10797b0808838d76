//! The role of a thread that sends in the native protocol, for itself or for its host.

use std::{sync::Arc, time::Duration};

use swml_membership::rank_list;
use swml_wire::native::{self, Header, Operation};

use crate::{
    Account, Activity, Error, Piece, Role, Statistics,
    host::{Leader, Link},
    membership::Agreement,
    native::{Body, Exchange, Failure, Shares, Thread},
};

/// A share that is there answers a waiting rank's queries four times a second.
const STUCK_AFTER: Duration = Duration::from_millis(600);

/// Queues one datagram, given as its header and its body.
pub type Append<'a> = &'a mut dyn FnMut(&Header, &[u8]) -> Result<(), Error>;

/// One thread's ways to the job's shares. Nothing in it waits.
pub trait Transport {
    /// How many consecutive slots of a share keep their order on the way.
    fn run(&self, share: usize) -> usize;

    /// Gives `take` some of what has arrived, and returns whether anything has. Each datagram comes
    /// with its share, and with whether it has never left this process.
    fn receive(
        &mut self,
        take: impl FnMut(usize, bool, &[u8]) -> Result<(), Error>,
    ) -> Result<bool, Error>;

    /// Sends what `write` appends. Returns whether the share has replied already.
    fn send(
        &mut self,
        share: usize,
        write: impl FnOnce(Append<'_>) -> Result<(), Error>,
    ) -> Result<bool, Error>;

    /// The hosts that this rank's own share waits for.
    fn missing_hosts(&self) -> Vec<usize>;
}

pub struct Sender<T> {
    pub transport: T,
    /// Why an exchange has failed, in more detail than the error has.
    pub failure: Option<Failure>,
    shares: Shares,
    leader: Option<Leader>,
    /// Room for values that do not travel as they are in memory.
    room: Vec<u8>,
    agreement: Arc<Agreement>,
    timeout: Duration,
    has_rank_left: bool,
}

impl<T: Transport> Sender<T> {
    /// It needs a `link` if the host has followers.
    pub fn new(
        agreement: Arc<Agreement>,
        thread: Thread,
        transport: T,
        link: Option<Box<dyn Link>>,
    ) -> Self {
        let plan = |share| agreement.plan(share, thread, transport.run(share));
        let exchange = |share| Exchange::new(plan(share), agreement.call_timeout);
        let daemons = agreement.shares.iter().filter(|share| !share.is_embedded()).count();
        let shares = Shares::new((0..agreement.shares.len()).map(exchange).collect(), daemons);
        let leader = link.map(|link| Leader::new(agreement.layout(), link, agreement.senders > 1));
        let room = vec![0; 3 * agreement.payload];
        let (failure, timeout) = (None, agreement.call_timeout);
        Self { transport, failure, shares, leader, room, agreement, timeout, has_rank_left: false }
    }

    fn receive(&mut self, pieces: &mut [Piece], now: Duration) -> Result<Activity, Error> {
        let Self { transport, failure, shares, leader, agreement, timeout, .. } = self;
        let mut activity = Activity::Silence;
        let has_received = transport.receive(|share, is_own, datagram| {
            let is_intact = |datagram: &[u8]| is_own || native::is_intact(datagram);
            let result = shares.handle_if(is_intact, share, datagram, now);
            let result = result.map_err(|it| explain(*failure.insert(it), agreement, *timeout))?;
            if let Some((extent, values)) = result {
                leader.iter_mut().for_each(|leader| leader.write(&extent, values));
                pieces[extent.call].write(extent.bytes, values);
                activity = Activity::Progress;
            }
            Ok(())
        })?;
        Ok(if has_received { activity.max(Activity::Datagrams) } else { activity })
    }

    fn send(&mut self, share: usize, pieces: &[Piece], now: Duration) -> Result<bool, Error> {
        let Self { transport, shares, leader, room, .. } = self;
        transport.send(share, |append| {
            while let Some(transmit) = shares.poll_transmit(share, now) {
                let body = match (shares.body(share, &transmit), &*leader) {
                    (Body::Ready(body), _) => body,
                    (Body::Input(at), Some(host)) => host.read(&pieces[at.call], at, room),
                    (Body::Input(at), None) => pieces[at.call].read(at.bytes, room),
                };
                let is_marked = body.len() > transmit.body.len();
                append(&Header { is_marked, ..transmit.header }, body)?;
            }
            Ok(())
        })
    }

    /// Names the shares that do not answer, or else the hosts that this one's share lacks.
    fn describe_wait(&self, now: Duration) -> Option<String> {
        let waits = || self.shares.exchanges().map(|it| it.waited(now).unwrap_or_default());
        let Agreement { shares, leaders, .. } = &*self.agreement;
        // A job's only daemon has the whole picture.
        if matches!(&shares[..], [only] if !only.is_embedded()) {
            return None;
        }
        let silent = shares.iter().zip(waits()).filter(|(_, wait)| wait.1 >= STUCK_AFTER);
        let silent = silent.take(4).map(|(share, _)| match share.is_embedded() {
            true => format!("the embedded share at {}", share.address),
            false => format!("the daemon at {}", share.address.ip()),
        });
        let silent = silent.collect::<Vec<_>>().join(" or ");
        if !silent.is_empty() {
            return Some(format!(
                "has no answer from {silent}, which is stopped or behind a firewall"
            ));
        }
        let ranks = in_words(self.transport.missing_hosts().into_iter().map(|host| leaders[host]))?;
        Some(format!("serves a share that waits for the host of {ranks}"))
    }
}

impl<T: Transport> Role for Sender<T> {
    fn begin(&mut self, call: u32, operation: Operation) {
        self.shares.begin(call, operation);
    }

    fn poll(&mut self, pieces: &mut [Piece], now: Duration) -> Result<Activity, Error> {
        let mut activity = self.receive(pieces, now)?;
        let has_results = activity == Activity::Progress;
        // The host's error waits for the tick, so that pieces whose results are in end well.
        let supplied = self.leader.as_ref().map_or(Ok(false), |it| it.supply(&mut self.shares));
        self.shares
            .tick(now)
            .map_err(|it| explain(*self.failure.insert(it), &self.agreement, self.timeout))?;
        if supplied? {
            activity = Activity::Progress;
        }
        if let Some(leader) = &self.leader {
            leader.plan(&self.shares, has_results);
            let is_only_waiting =
                self.shares.next_tick().is_none() && activity == Activity::Silence;
            if self.has_rank_left && is_only_waiting && leader.is_abandoned() {
                let failure = *self.failure.insert(Failure::Abandoned);
                return Err(explain(failure, &self.agreement, self.timeout));
            }
        }
        for share in 0..self.agreement.shares.len() {
            if self.send(share, pieces, now)? {
                activity = activity.max(Activity::Datagrams);
            }
        }
        Ok(activity)
    }

    fn finished(&mut self) -> bool {
        let is_finished = self.shares.finished();
        self.leader.iter_mut().filter(|_| is_finished).for_each(|it| it.finish(&self.shares));
        is_finished
    }

    fn note_departure(&mut self, now: Duration) -> bool {
        self.shares.note_departure(now);
        self.has_rank_left = true;
        true
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
        self.shares.set_timeout(timeout);
    }

    fn stop(&mut self, is_mismatch: bool) {
        self.leader.iter().for_each(|leader| leader.stop(is_mismatch));
    }

    fn next_tick(&self) -> Option<Duration> {
        self.shares.next_tick()
    }

    fn account(&self, waited: Duration, now: Duration) -> Option<Account> {
        if waited < STUCK_AFTER {
            return None;
        }
        let late = self.leader.iter().flat_map(Leader::late);
        let late = in_words(late.map(|place| self.agreement.local_ranks[place]));
        let text = late.map(|ranks| format!("waits for {ranks} on its own host"));
        Some(Account { waited, text: text.or_else(|| self.describe_wait(now))? })
    }

    fn statistics(&self) -> Statistics {
        self.shares.statistics()
    }

    fn fractions(&self) -> &[f32] {
        self.shares.fractions()
    }
}

fn in_words(ranks: impl Iterator<Item = u32>) -> Option<String> {
    let ranks: Vec<_> = ranks.map(|rank| rank as usize).collect();
    let plural = if ranks.len() == 1 { "" } else { "s" };
    (!ranks.is_empty()).then(|| format!("rank{plural} {}", rank_list(&ranks)))
}

#[cold]
fn explain(failure: Failure, agreement: &Agreement, timeout: Duration) -> Error {
    match failure {
        Failure::Mismatch { ours, rank, theirs } => {
            tracing::error!(
                "this rank's call {} asks for {}, and rank {}'s call {} for {}",
                ours.call,
                ours.operation,
                agreement.leaders.get(usize::from(rank)).unwrap_or(&rank.into()),
                theirs.call,
                theirs.operation
            );
            Error::Mismatch
        }
        Failure::Abandoned | Failure::Stalled => Error::stalled(timeout),
    }
}
