//! What the ranks of a job have settled on for one epoch, and what follows from that for each thread.

use std::{fmt, net::SocketAddr, ops::Range, sync::Arc, time::Duration};

use swml_proto::{DescribeResponse, Formed, Gaps, Proposal, Speeds, Terms};
use swml_switch::{JobId, JobSpec, job_key};

use super::{Config, Route};
use crate::{
    Format, Place,
    host::{Follower, Layout, Link},
    native::{Placement, Plan, Thread},
};

/// The only job of an embedded share's pipeline.
pub const EMBEDDED_JOB: JobId = 0;
/// On a short path, a thread has this many packets in flight at most, over all embedded shares.
const WINDOW_OF_THREAD: usize = 512;
/// With fewer slots than this, a thread would spend its time on system calls.
const LEAST_SLOTS: usize = 8;
/// Each thread has a socket for each share, and a process often has only 1,024 descriptors.
const MAX_PATHS: usize = 256;
/// This many threads fill a port of 400 Gbit/s. More would only overflow its queue, since each keeps
/// a packet in flight.
const THREADS_PER_SHARE: usize = 32;
/// With fewer hosts, a reduce-scatter beside an all-gather is no faster through a daemon than
/// through the owners' own shares, since the owner's values then cross its link too.
const LEAST_HOSTS_FOR_TRACKS: usize = 4;

/// What one thread has on one share. See [`Plan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Room {
    pub slots: usize,
    pub buffer: usize,
}

impl Room {
    pub fn slots_of(self, thread: Thread) -> Range<usize> {
        thread.index * self.slots..(thread.index + 1) * self.slots
    }
}

/// A share that this host can send to.
#[derive(Clone, Debug)]
pub struct Destination {
    /// All ranks know it by this: the job's key on a daemon, or the index of an embedded share's host.
    pub id: u64,
    /// A daemon's controller, or an embedded share's first socket.
    pub address: SocketAddr,
    pub route: Route,
    pub key: u64,
    /// What the job has there, and each thread's part of that.
    pub terms: Terms,
    pub room: Room,
    pub server: Server,
}

#[derive(Clone, Debug)]
pub enum Server {
    Daemon(DescribeResponse),
    /// It has a port for each thread.
    Embedded {
        ports: Vec<u16>,
        is_own: bool,
    },
}

impl Destination {
    pub fn is_embedded(&self) -> bool {
        matches!(self.server, Server::Embedded { .. })
    }

    #[inline]
    pub fn is_own(&self) -> bool {
        matches!(self.server, Server::Embedded { is_own: true, .. })
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = if self.is_embedded() { "embedded share" } else { "daemon" };
        write!(out, "the {what} at {}", self.address)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Agreement {
    pub epoch: u64,
    /// See [`swml_proto::Plan`].
    pub first_round: u64,
    pub gaps: Vec<Gaps>,
    pub speeds: Vec<Speeds>,
    pub name: String,
    pub payload: usize,
    /// The threads of this epoch, and the most that any may have.
    pub threads: usize,
    pub most_threads: usize,
    /// Results stay in the CPU's cache while few slots take turns. So the others wait until a path needs them.
    pub has_all_slots: bool,
    /// Whether the job has asked for [tracks](Agreement::tracks).
    pub has_tracks: bool,
    /// The daemons come first. All hosts have the same order.
    pub shares: Vec<Destination>,
    /// The rank in this host's packets, and how many ranks send.
    pub sender: u8,
    pub senders: usize,
    /// The rank that sends for each host, if the job embeds shares.
    pub leaders: Vec<u32>,
    pub placement: Arc<Placement>,
    /// The ranks of this host, the leader first, and this rank's place among them.
    pub local_ranks: Vec<u32>,
    pub place: usize,
    pub call_timeout: Duration,
    /// See [`Format::tofino`].
    pub tofino: Option<&'static str>,
    /// What the ranks have settled on, and for RoCE the job's partition key.
    pub terms: Terms,
    pub partition: u16,
}

impl Agreement {
    /// What holds in every epoch. It has no shares yet.
    pub(super) fn new(config: &Config, agreed: &Proposal, formed: &Formed) -> Self {
        let claim = &config.claim;
        let terms = if claim.roce { formed.terms } else { agreed.terms }.unwrap_or_default();
        let senders = if claim.embed { formed.hosts.len() } else { config.ranks() };
        let shares = (agreed.daemons as usize + formed.hosts.len()).max(1);
        let most_threads =
            usable_threads(terms.threads as usize, terms.window as usize, senders, shares);
        let placement = Placement::new(&formed.host_of_rank);
        let sender = placement.host_of(claim.rank as usize);
        let local_ranks = placement.ranks_of(sender).to_vec();
        Self {
            name: claim.name.clone(),
            payload: terms.payload as usize,
            threads: if terms.lone_window.is_some() { 1 } else { most_threads },
            most_threads,
            sender,
            senders,
            leaders: formed.hosts.iter().map(|host| host.leader).collect(),
            placement: placement.into(),
            place: local_ranks.iter().position(|&rank| rank == claim.rank).unwrap_or(0),
            local_ranks,
            call_timeout: config.call_timeout,
            tofino: claim.roce.then_some("RoCE has no other: use UDP"),
            terms,
            partition: formed.partition as u16,
            ..Self::default()
        }
    }

    /// Whether the count of threads follows what the job measures.
    pub fn is_measured(&self) -> bool {
        self.terms.lone_window.is_some() && self.most_threads > 1
    }

    pub fn has_spare_slots(&self) -> bool {
        !self.has_all_slots && self.terms.slots > self.terms.window
    }

    /// A *track* is a part of a thread's slots on each share. The second is for all-gathers, so that
    /// they run beside other calls whichever a host makes first.
    pub fn tracks(&self) -> usize {
        if self.has_tracks && self.gains_from_tracks() { 2 } else { 1 }
    }

    pub fn gains_from_tracks(&self) -> bool {
        let least = if self.leaders.is_empty() { 2 } else { LEAST_HOSTS_FOR_TRACKS };
        self.daemons() > 0
            && self.senders >= least
            && self.shares.iter().all(|it| it.room.slots > 1)
    }

    /// As a power of two, a track's slots never straddle a stripe of the switch.
    fn room_of_track(&self, share: usize) -> Room {
        let room = self.shares[share].room;
        let slots = if self.tracks() == 1 { room.slots } else { 1 << (room.slots / 2).ilog2() };
        Room { slots, buffer: room.buffer.min(slots) }
    }

    /// The same for a count of threads, if the job may have that and its shares have the slots.
    pub(super) fn with_threads(&self, threads: usize) -> Option<Self> {
        let is_allowed = self.is_measured() && (1..=self.most_threads).contains(&threads);
        let mut next =
            (is_allowed || threads == self.threads).then(|| Self { threads, ..self.clone() })?;
        for (index, share) in self.shares.iter().enumerate() {
            next.shares[index].room =
                if share.is_embedded() { next.embedded_room() } else { next.room_of(share.terms)? };
        }
        Some(next)
    }

    /// The room that each thread has on a daemon with these terms, if there is enough.
    pub(super) fn room_of(&self, terms: Terms) -> Option<Room> {
        let Room { slots, buffer } = self.room_of_thread(terms);
        // As a power of two, a thread's slots never straddle a stripe of the switch.
        let power = slots.checked_ilog2().filter(|_| buffer > 0)?;
        let slots = if self.threads == 1 { slots } else { 1 << power };
        Some(Room { slots, buffer: buffer.min(slots) })
    }

    /// The room that each thread has on each embedded share.
    pub(super) fn embedded_room(&self) -> Room {
        let Room { slots, buffer } = self.room_of_thread(self.terms);
        let buffer = buffer.min(WINDOW_OF_THREAD / self.senders);
        Room { slots: buffer.max(slots / self.senders), buffer }
    }

    fn room_of_thread(&self, Terms { window, lone_window, slots, .. }: Terms) -> Room {
        let buffer = (window as usize / self.threads).min(lone_window.unwrap_or(window) as usize);
        let slots = if self.has_all_slots { slots as usize / self.threads } else { 0 };
        Room { slots: buffer.max(slots), buffer }
    }

    pub fn daemons(&self) -> usize {
        self.shares.iter().filter(|share| !share.is_embedded()).count()
    }

    pub fn share(&self, id: u64) -> Option<&Destination> {
        self.shares.iter().find(|share| share.id == id)
    }

    /// The job that the embedded shares serve.
    pub(super) fn embedded_job(&self, secret: u64, ranks: usize) -> JobSpec {
        let room = Self { has_all_slots: true, ..self.clone() }.embedded_room();
        let (payload, slots) = (self.terms.payload as usize, room.slots * self.threads);
        let layout = swml_switch::Layout { payload, slots };
        let key = job_key(EMBEDDED_JOB, secret);
        JobSpec::native(self.senders as u8, key, layout).with_ranks(ranks)
    }

    pub fn format(&self) -> Format {
        let block = self.payload * self.terms.packets_per_message as usize;
        let rank = self.local_ranks.get(self.place).map_or(0, |&rank| rank as u16);
        let place = Place { rank, ranks: self.placement.ranks() as u16 };
        Format { block, tofino: self.tofino, place }
    }

    pub fn plan(&self, (share, track): (usize, usize), thread: Thread, run: usize) -> Plan {
        let (Destination { key, room, .. }, Room { slots, buffer }) =
            (&self.shares[share], self.room_of_track(share));
        let Self { sender: rank, senders: workers, payload, first_round, .. } = *self;
        Plan {
            key: *key,
            rank,
            workers,
            payload,
            first_slot: room.slots_of(thread).start + track * slots,
            slots,
            buffer,
            is_own: self.shares[share].is_own(),
            run: run.min(slots),
            thread,
            first_round,
        }
    }

    /// The memory that each thread shares with the host's other ranks, if there are any.
    pub fn layout(&self) -> Layout {
        Layout::new(
            self.epoch,
            self.local_ranks.len(),
            self.payload,
            (0..self.shares.len()).map(|share| self.room_of_track(share).buffer).collect(),
            self.tracks(),
        )
    }

    /// The role of a thread of a rank whose place is not the first.
    pub fn follower(&self, link: Box<dyn Link>) -> Follower {
        Follower::new(self.layout(), link, self.place, self.local_ranks[0])
    }
}

/// How many of the `agreed` threads a job uses. All ranks have the same arguments.
fn usable_threads(agreed: usize, least_window: usize, senders: usize, shares: usize) -> usize {
    let filling_the_shares = THREADS_PER_SHARE * shares / senders;
    agreed.min(least_window / LEAST_SLOTS).min(MAX_PATHS / shares).min(filling_the_shares).max(1)
}

#[cfg(test)]
mod tests {
    use super::usable_threads as usable;

    #[test]
    fn many_senders_to_few_shares_have_fewer_threads() {
        assert_eq!([2, 8, 16, 32, 128].map(|senders| usable(8, 1024, senders, 1)), [8, 4, 2, 1, 1]);
        assert_eq!([2, 8, 32, 128].map(|shares| usable(8, 1024, 32, shares)), [2, 8, 8, 2]);
    }
}
