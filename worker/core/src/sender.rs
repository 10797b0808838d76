//! The role of a thread that sends in the native protocol, for itself or for its host.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use swml_membership::rank_list;
use swml_proto::{Halt, Speeds};
use swml_wire::native::{self, Header, Kind, Operation};

use crate::{
    Account, Activity, Doubt, Error, Piece, Role, Statistics,
    host::{Leader, Link},
    membership::Agreement,
    native::{
        Body, DOUBT_AFTER, Exchange, Extent, Failure, Knowledge, Laggard, Shares, Symptom, Thread,
    },
};

/// A share that is there answers a waiting rank's queries four times a second.
const STUCK_AFTER: Duration = Duration::from_millis(600);

/// Queues one datagram, given as its header and its body.
pub type Append<'a> = &'a mut dyn FnMut(&Header, Values<'_>) -> Result<(), Error>;

/// The body of a datagram.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    bytes: &'a [u8],
    is_lent: bool,
}

impl<'a> Values<'a> {
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Whether the bytes are in a call's memory. They then stay as they are until the block's result
    /// has been taken, or until [`Transport::recall`].
    pub fn is_lent(self) -> bool {
        self.is_lent
    }
}

/// One thread's ways to the job's shares. Nothing in it waits for a reply to data.
pub trait Transport {
    /// Changes to the shares of a new epoch. One that it cannot open loses everything.
    fn reconnect(&mut self, agreement: &Agreement) -> Result<(), Error>;

    /// Whether it could not open the share, and is still trying to.
    fn is_closed(&self, _share: usize) -> bool {
        false
    }

    /// How many consecutive slots of a share keep their order on the way.
    fn run(&self, share: usize) -> usize;

    /// Gives `take` some of what has arrived, each datagram with its share. Returns whether anything has.
    fn receive(
        &mut self,
        take: impl FnMut(usize, &[u8]) -> Result<(), Error>,
    ) -> Result<bool, Error>;

    /// Sends what `write` appends. Returns whether the share has replied already.
    fn send(
        &mut self,
        share: usize,
        write: impl FnOnce(Append<'_>) -> Result<(), Error>,
    ) -> Result<bool, Error>;

    /// Lets go of all values that are [lent](Values::is_lent).
    fn recall(&mut self);

    /// The hosts that this rank's own share waits for.
    fn missing_hosts(&self) -> Vec<usize>;
}

pub struct Sender<T> {
    pub transport: T,
    /// Why an exchange has failed, in more detail than the error has.
    pub failure: Option<Failure>,
    agreement: Arc<Agreement>,
    thread: Thread,
    shares: Shares,
    leader: Option<Leader>,
    /// Room for values that do not travel as they are in memory.
    room: Vec<u8>,
    /// The counts of earlier epochs.
    earlier: Statistics,
    timeout: Duration,
    is_halted: bool,
    has_rank_left: bool,
    /// The shares that it has named as too slow.
    named: Vec<SocketAddr>,
}

impl<T: Transport> Sender<T> {
    /// It needs a `link` if the host has followers.
    pub fn new(
        agreement: Arc<Agreement>,
        thread: Thread,
        transport: T,
        link: Option<Box<dyn Link>>,
    ) -> Self {
        Self {
            shares: begin_epoch(&agreement, thread, &transport),
            transport,
            failure: None,
            thread,
            leader: link.map(|link| Leader::new(&agreement, link)),
            room: vec![0; Leader::PAYLOADS_OF_ROOM * agreement.payload],
            earlier: Statistics::default(),
            timeout: agreement.call_timeout,
            is_halted: false,
            has_rank_left: false,
            named: Vec::new(),
            agreement,
        }
    }

    fn receive(&mut self, pieces: &mut [Piece], now: Duration) -> Result<Activity, Error> {
        let Self { transport, failure, shares, leader, agreement, timeout, .. } = self;
        let mut activity = Activity::Silence;
        let has_received = transport.receive(|share, datagram| {
            let is_intact = |it: &[u8]| agreement.shares[share].is_own() || native::is_intact(it);
            let result = shares.handle_if(is_intact, share, datagram, now);
            let result = result.map_err(|it| explain(*failure.insert(it), agreement, *timeout))?;
            if let Some((extent, values)) = result {
                // A block that is redone has the same result again.
                if let Some(piece) = extent.piece {
                    deliver(values, extent, &mut pieces[piece], leader.as_mut());
                }
                activity = Activity::Progress;
            }
            Ok(())
        })?;
        Ok(if has_received { activity.max(Activity::Datagrams) } else { activity })
    }

    fn send(&mut self, share: usize, pieces: &[Piece], now: Duration) -> Result<bool, Error> {
        let Self { transport, shares, leader, room, agreement, .. } = self;
        let mut tracks = (share..shares.exchanges().count()).step_by(agreement.shares.len());
        transport.send(share, |append| {
            tracks.try_for_each(|exchange| {
                while let Some(transmit) = shares.poll_transmit(exchange, now) {
                    if transmit.header.kind == Kind::Request {
                        shares.note_sent(exchange, &transmit, &[]);
                    }
                    let mut is_lent = false;
                    let (body, is_final) = match shares.body(exchange, &transmit) {
                        Body::Ready(body) => (body, false),
                        Body::Final(result) => (result, true),
                        Body::Input(at) => {
                            let piece = &pieces
                                [at.piece.expect("the blocks of finished calls are carried")];
                            let value_type = piece.operation().value_type;
                            is_lent = leader.is_none() && !value_type.is_lossy();
                            let values = match leader {
                                Some(host) => host.read(piece, at, room),
                                None => piece.read(at.index, value_type, room),
                            };
                            shares.note_sent(exchange, &transmit, values);
                            (values, false)
                        }
                    };
                    let is_marked = body.len() > transmit.len;
                    let header = Header { is_marked, is_final, ..transmit.header };
                    append(&header, Values { bytes: body, is_lent })?;
                }
                Ok(())
            })
        })
    }

    fn symptoms(
        &self,
        patience: Duration,
        now: Duration,
    ) -> impl Iterator<Item = (usize, Symptom)> {
        let shares = self.agreement.shares.len();
        (0..shares).filter(|_| !self.is_halted).filter_map(move |share| {
            let mut tracks = self.shares.exchanges().skip(share).step_by(shares);
            match self.transport.is_closed(share) {
                true => tracks.any(Exchange::has_work).then_some((share, Symptom::NoSocket)),
                false => Some((share, tracks.find_map(|it| it.symptom(patience, now))?)),
            }
        })
    }

    /// Names the shares that do not answer, or else the hosts that this one's share lacks.
    fn describe_wait(&self, now: Duration) -> Option<String> {
        let Agreement { shares, leaders, .. } = &*self.agreement;
        if self.is_halted {
            return Some("waits for all ranks to agree on other shares".into());
        }
        // A job's only daemon has the whole picture.
        if matches!(&shares[..], [only] if !only.is_embedded()) {
            return None;
        }
        let silent = self.symptoms(STUCK_AFTER, now).filter(|it| it.1 == Symptom::Silence);
        let silent = silent.take(4).map(|(share, _)| shares[share].to_string());
        let silent = silent.collect::<Vec<_>>().join(" or ");
        if !silent.is_empty() {
            return Some(format!(
                "has no answer from {silent}, which is stopped or behind a firewall"
            ));
        }
        let ranks = in_words(self.transport.missing_hosts().into_iter().map(|host| leaders[host]))?;
        Some(format!("serves a share that waits for the host of {ranks}"))
    }

    /// All hosts leave the same shares out, so one says it for the job.
    fn name_laggards(&mut self) {
        for Laggard { share, speed } in self.shares.laggards() {
            let Agreement { shares, leaders, .. } = &*self.agreement;
            let share = &shares[share];
            if self.named.contains(&share.address) {
                continue;
            }
            self.named.push(share.address);
            let like = if leaders.is_empty() { "the fastest daemon" } else { "a host's link" };
            match speed {
                Some(speed) => tracing::warn!(
                    "a daemon is left out: {} is slow or busy, and carries only {:.0}% as much as \
                     {like}; it is used again when it is faster",
                    share.address,
                    100.0 * speed
                ),
                None => tracing::warn!(
                    "the share of rank {} is left out: the host {} is slower than the others, and \
                     the job is faster if it only sends",
                    leaders[share.id as usize],
                    share.address.ip()
                ),
            }
        }
    }

    fn fail(&mut self, failure: Failure) -> Error {
        explain(*self.failure.insert(failure), &self.agreement, self.timeout)
    }
}

/// Puts a block's result wherever the host's ranks need it. It has no `values` after a receipt.
#[inline]
fn deliver(values: Option<&[u8]>, at: Extent, own: &mut Piece, leader: Option<&mut Leader>) {
    let Operation { pattern, value_type, .. } = own.operation();
    if pattern.is_gather() {
        // No input has drawn this output into the cache.
        own.prefetch_output(at.index.wrapping_add(2));
    }
    match (values, leader) {
        (Some(values), leader) => {
            leader.into_iter().for_each(|leader| leader.write(own, at, values));
            if own.takes(at.index) {
                own.write(at.index, value_type, values);
            }
        }
        (None, _) if !pattern.is_gather() => {}
        (None, Some(leader)) => leader.gather_own(own, at),
        (None, None) => own.gather_own(at.index),
    }
}

fn begin_epoch(agreement: &Agreement, thread: Thread, transport: &impl Transport) -> Shares {
    let count = agreement.shares.len();
    let exchanges =
        (0..agreement.tracks()).flat_map(|track| (0..count).map(move |share| (share, track)));
    let plans = exchanges.map(|it| agreement.plan(it, thread, transport.run(it.0)));
    let mut shares = Shares::new(plans, [agreement.daemons(), count], agreement.placement.clone());
    if let Some(&Speeds { ref daemons, ref rates, link, calibrations }) =
        agreement.speeds.get(thread.index)
    {
        let rate_of = |id| daemons.iter().zip(rates).find(|it| *it.0 == id).map_or(0.0, |it| *it.1);
        let rates = agreement.shares.iter().take(agreement.daemons()).map(|it| rate_of(it.id));
        shares.inherit(Knowledge { rates: rates.collect(), link, calibrations });
    }
    shares
}

impl<T: Transport> Role for Sender<T> {
    fn begin(&mut self, call: u64, operation: Operation) {
        self.shares.begin(call, operation);
    }

    fn poll(&mut self, pieces: &mut [Piece], now: Duration) -> Result<Activity, Error> {
        if self.is_halted {
            // What has arrived would keep the thread from sleeping.
            return self.transport.receive(|_, _| Ok(())).map(|_| Activity::Silence);
        }
        let mut activity = self.receive(pieces, now)?;
        let has_results = activity == Activity::Progress;
        // The host's error waits for the tick, so that pieces whose results are in end well.
        let supplied = self.leader.as_ref().map_or(Ok(false), |it| it.supply(&mut self.shares));
        self.shares.tick(now);
        if supplied? {
            activity = Activity::Progress;
        }
        if let Some(leader) = &self.leader {
            leader.plan(&self.shares, has_results);
            let is_only_waiting =
                self.shares.next_tick().is_none() && activity == Activity::Silence;
            if self.has_rank_left && is_only_waiting && leader.is_abandoned() {
                return Err(self.fail(Failure::Abandoned));
            }
        }
        for share in 0..self.agreement.shares.len() {
            if self.send(share, pieces, now)? {
                activity = activity.max(Activity::Datagrams);
            }
        }
        Ok(activity)
    }

    fn finished(&mut self, oldest: Option<&Piece>) -> bool {
        let is_finished = self.shares.finished(oldest);
        self.leader.iter_mut().filter(|_| is_finished).for_each(|it| it.finish(&self.shares));
        if is_finished && (self.agreement.sender, self.thread.index) == (0, 0) {
            self.name_laggards();
        }
        is_finished
    }

    fn has_work(&self) -> bool {
        self.shares.has_work() && !self.is_halted
    }

    fn halt(&mut self) -> Option<Halt> {
        self.is_halted = true;
        // The next epoch may get the results from other shares.
        self.transport.recall();
        // The followers must have all results that are in no gap.
        self.leader.iter().for_each(|leader| leader.publish(&self.shares));
        let speeds = self.shares.knowledge().map(|Knowledge { rates, link, calibrations }| {
            let daemons = self.agreement.shares.iter().take(rates.len()).map(|it| it.id).collect();
            Speeds { daemons, rates, link, calibrations }
        });
        Some(Halt {
            epoch: self.agreement.epoch + 1,
            next_round: self.shares.exchanges().map(Exchange::next_round).max()?,
            gaps: vec![self.shares.gaps()],
            speeds: vec![speeds.unwrap_or_default()],
        })
    }

    fn resume(&mut self, agreement: &Arc<Agreement>, pieces: &mut [Piece]) -> Result<(), Error> {
        self.transport.reconnect(agreement)?;
        let mut shares = begin_epoch(agreement, self.thread, &self.transport);
        let gaps = &agreement.gaps[self.thread.index];
        shares.resume(&mut self.shares, gaps, pieces).map_err(|it| self.fail(it))?;
        self.leader.iter_mut().try_for_each(|it| it.resume(agreement.layout(), &shares))?;
        if self.has_rank_left {
            shares.note_departure(Duration::ZERO);
        }
        self.earlier = self.statistics();
        (self.shares, self.agreement, self.is_halted) = (shares, agreement.clone(), false);
        Ok(())
    }

    fn doubts(&self, now: Duration) -> Vec<Doubt> {
        let doubt = |(share, symptom): (usize, _)| Doubt {
            share: self.agreement.shares[share].id,
            symptom,
        };
        self.symptoms(DOUBT_AFTER, now).map(doubt).collect()
    }

    fn lacks_slots(&self) -> bool {
        self.agreement.has_spare_slots() && self.shares.exchanges().any(Exchange::lacks_slots)
    }

    fn lacks_tracks(&self) -> bool {
        !self.agreement.has_tracks
            && self.shares.has_overlapped()
            && self.agreement.gains_from_tracks()
    }

    fn note_departure(&mut self, now: Duration) -> bool {
        self.shares.note_departure(now);
        self.has_rank_left = true;
        true
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    fn stop(&mut self, is_mismatch: bool) {
        self.transport.recall();
        self.leader.iter().for_each(|leader| leader.stop(is_mismatch));
    }

    fn next_tick(&self) -> Option<Duration> {
        self.shares.next_tick().filter(|_| !self.is_halted)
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
        self.earlier.plus(self.shares.statistics())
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
        Failure::Diverged => Error::Mismatch,
        Failure::Abandoned => Error::stalled(timeout),
    }
}
