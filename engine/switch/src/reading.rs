//! Reading a job. The controller allocates the room, and each core fills in its part.
//!
//! A core does nothing else meanwhile, so it reads a piece in each *visit*. Each method here makes
//! one visit, and returns where the next should begin if there is more.

use std::{net::IpAddr, ops::Range};

use swml_wire::{MacAddr, roce::SwitchQpn};

use crate::{
    JobId, JobSpec, Latencies, MemberCounters, Nanos, Pipeline, PortId, QueuePairCounters, Ranks,
    job::{Format, UdpSlots},
};

/// These keep a visit under 20 µs, even if nothing that it touches is in the core's cache.
const RANKS_PER_VISIT: usize = 8;
const SLOTS_PER_VISIT: usize = 64;
const QUEUE_PAIRS_PER_VISIT: usize = 128;
/// The most sets that one visit reads.
pub const SETS_PER_VISIT: usize = 2 * SLOTS_PER_VISIT;

#[derive(Clone, Debug, Default)]
pub struct RankReading {
    pub counters: MemberCounters,
    /// The port, next-hop MAC and VLAN tag that replies take.
    pub path: Option<(PortId, MacAddr, Option<u16>)>,
    /// The address that replies go to. Behind NAT it is not the one that the rank registered.
    pub ip: Option<IpAddr>,
    /// The DSCP that replies carry.
    pub dscp: Option<u8>,
    /// When the oldest unfinished set that lacks this rank began.
    pub owed_since: Option<Nanos>,
    /// Whether an unfinished set has its contribution, so that it waits for another rank.
    pub is_waiting: bool,
}

#[derive(Clone, Debug, Default)]
pub struct JobReading {
    /// There is one for each rank, registered or not.
    pub ranks: Vec<RankReading>,
    pub slots_used: usize,
    pub unfinished_sets: usize,
    /// When a set last began or completed.
    pub last_progress: Option<Nanos>,
    pub latencies: Latencies,
}

impl JobReading {
    pub fn new(spec: &JobSpec) -> Self {
        Self { ranks: vec![RankReading::default(); spec.workers.into()], ..Self::default() }
    }

    /// Takes in the sets of one visit. This can take long, so it is for the controller to call.
    pub fn add_sets(&mut self, sets: &[SetReading]) {
        self.slots_used += sets.chunk_by(|a, b| a.slot == b.slot).count();
        self.last_progress = sets.iter().map(|set| set.since).max().max(self.last_progress);
        for set in sets.iter().filter(|set| set.missing > 0) {
            self.unfinished_sets += 1;
            for (number, rank) in (0..=u8::MAX).zip(&mut self.ranks) {
                if set.seen.contains(number) {
                    rank.is_waiting = true;
                } else {
                    rank.owed_since = Some(rank.owed_since.map_or(set.since, |s| s.min(set.since)));
                }
            }
        }
    }

    /// Takes what an earlier reading of the same launch says of the slots, unless new data has
    /// changed them since. Returns whether it has done so.
    pub fn reuse_sets(&mut self, earlier: &Self) -> bool {
        let new_data = |rank: &RankReading| rank.counters.new_data();
        let is_unchanged = self.ranks.iter().map(new_data).eq(earlier.ranks.iter().map(new_data));
        if is_unchanged {
            (self.slots_used, self.unfinished_sets) = (earlier.slots_used, earlier.unfinished_sets);
            self.last_progress = earlier.last_progress;
            for (rank, earlier) in self.ranks.iter_mut().zip(&earlier.ranks) {
                (rank.owed_since, rank.is_waiting) = (earlier.owed_since, earlier.is_waiting);
            }
        }
        is_unchanged
    }

    /// When the job's latest frame came.
    pub fn last_heard(&self) -> Option<Nanos> {
        self.ranks.iter().filter_map(|rank| rank.counters.last_heard).max()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SetReading {
    pub slot: u16,
    pub set: u8,
    pub seen: Ranks,
    /// How many contributions are still to come. It is 0 for a shadow copy.
    pub missing: u8,
    pub exponents: [i8; 2],
    /// When it began or, if none is missing, when it completed.
    pub since: Nanos,
    pub completions: u32,
    pub resends: u32,
}

impl Pipeline {
    /// Adds the counters and paths of the ranks from `first` on.
    pub fn read_ranks(&self, id: JobId, first: usize, reading: &mut JobReading) -> Option<usize> {
        let job = self.jobs[usize::from(id)].as_ref()?;
        let (ranks, next) = piece(first, RANKS_PER_VISIT, job.members.len());
        for (member, rank) in job.members[ranks].iter().zip(reading.ranks.iter_mut().skip(first)) {
            let Some(member) = member else { continue };
            rank.counters += &member.counters;
            let path = member.path.map(|path| (path.hop.port, path.hop.mac, path.hop.vlan));
            rank.path = path.or(rank.path);
            rank.ip = member.path.map(|_| member.ip).or(rank.ip);
            rank.dscp = member.path.map(|path| path.hop.dscp).or(rank.dscp);
        }
        if first == 0 {
            reading.latencies += match &job.format {
                Format::Udp(UdpSlots { pool, .. }) | Format::Roce { pool, .. } => {
                    &pool.slots.latencies
                }
                Format::Native { slots, .. } => &slots.latencies,
            };
        }
        next
    }

    /// Replaces `sets`, which has room for [`SETS_PER_VISIT`], with those of the slots in use from
    /// `first` on.
    pub fn read_sets(&self, id: JobId, first: usize, sets: &mut Vec<SetReading>) -> Option<usize> {
        sets.clear();
        match &self.jobs[usize::from(id)].as_ref()?.format {
            Format::Udp(UdpSlots { pool, .. }) | Format::Roce { pool, .. } => {
                let (range, next) = piece(first, SLOTS_PER_VISIT, pool.slots.used());
                pool.slots.readings(range).for_each(|set| sets.push(set));
                next
            }
            Format::Native { slots, .. } => {
                let (range, next) = piece(first, SLOTS_PER_VISIT, slots.count());
                slots.readings(range).for_each(|set| sets.push(set));
                next
            }
        }
    }

    /// Copies the counters of a rank's queue pairs that this core owns, from its `first` on, to
    /// their places in `by_queue`.
    pub fn read_queue_pairs(
        &self,
        (id, rank): (JobId, u8),
        first: usize,
        by_queue: &mut [QueuePairCounters],
    ) -> Option<usize> {
        let member =
            self.jobs[usize::from(id)].as_ref()?.members.get(usize::from(rank))?.as_ref()?;
        let (range, next) = piece(first, QUEUE_PAIRS_PER_VISIT, member.queue_pairs.len());
        let steering = self.settings.steering;
        let owned = by_queue.iter_mut().skip(steering.core).step_by(steering.cores).skip(first);
        owned.zip(&member.queue_pairs[range]).for_each(|(read, pair)| *read = pair.counters);
        next
    }

    /// Returns `None` on all cores but the queue pair's owner.
    pub fn read_queue_pair(&self, id: JobId, qpn: SwitchQpn) -> Option<QueuePairCounters> {
        let index = self.settings.steering.own_index(qpn.queue)?;
        let job = self.jobs[usize::from(id)].as_ref()?;
        Some(job.members.get(usize::from(qpn.rank))?.as_ref()?.queue_pairs.get(index)?.counters)
    }
}

/// Returns up to `most` of `len` indexes from `first` on, and the one after them.
fn piece(first: usize, most: usize, len: usize) -> (Range<usize>, Option<usize>) {
    let end = (first + most).min(len);
    (first.min(end)..end, (end < len).then_some(end))
}
