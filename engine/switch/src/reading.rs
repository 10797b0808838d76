//! Reading a job. The controller allocates a reading, and each core in turn adds its part.

use swml_wire::{MacAddr, roce::SwitchQpn};

use crate::{
    JobId, JobSpec, Latencies, MemberCounters, Nanos, Pipeline, PortId, QueuePairCounters, Ranks,
};

#[derive(Clone, Debug, Default)]
pub struct RankReading {
    pub counters: MemberCounters,
    /// The port, next-hop MAC and VLAN tag that replies take.
    pub path: Option<(PortId, MacAddr, Option<u16>)>,
    /// The DSCP that replies carry.
    pub dscp: Option<u8>,
    /// These are by queue index, and are left out unless the reading was made for them.
    pub queue_pairs: Vec<QueuePairCounters>,
    /// Unfinished sets that lack this rank, and when the oldest of them began.
    pub sets_owed: usize,
    pub owed_since: Option<Nanos>,
}

#[derive(Clone, Debug, Default)]
pub struct JobReading {
    /// There is one for each rank, registered or not.
    pub ranks: Vec<RankReading>,
    pub slots_used: usize,
    pub unfinished_sets: usize,
    pub latencies: Latencies,
}

impl JobReading {
    pub fn new(spec: &JobSpec, with_queue_pairs: bool) -> Self {
        let queues = if with_queue_pairs { spec.queues } else { 0 };
        let queue_pairs = vec![QueuePairCounters::default(); queues];
        let rank = RankReading { queue_pairs, ..RankReading::default() };
        Self { ranks: vec![rank; spec.workers.into()], ..Self::default() }
    }

    /// When the job's latest frame came.
    pub fn last_heard(&self) -> Option<Nanos> {
        self.ranks.iter().filter_map(|rank| rank.counters.last_heard).max()
    }
}

#[derive(Clone, Copy, Debug)]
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
    pub fn read_job(&self, id: JobId, reading: &mut JobReading) {
        let Some(job) = &self.jobs[usize::from(id)] else { return };
        let steering = self.settings.steering;
        for (member, rank) in job.members.iter().zip(&mut reading.ranks) {
            let Some(member) = member else { continue };
            rank.counters += &member.counters;
            let path = member.path.map(|path| (path.hop.port, path.hop.mac, path.hop.vlan));
            rank.path = path.or(rank.path);
            rank.dscp = member.path.map(|path| path.hop.dscp).or(rank.dscp);
            let owned = rank.queue_pairs.iter_mut().skip(steering.core).step_by(steering.cores);
            owned.zip(&member.queue_pairs).for_each(|(read, pair)| *read = pair.counters);
        }

        reading.latencies += &job.pool.slots.latencies;
        for (_, sets) in job.pool.slots.in_use() {
            reading.slots_used += 1;
            for set in sets.iter().filter(|set| set.missing > 0) {
                reading.unfinished_sets += 1;
                let ranks = (0..job.spec.workers).zip(&mut reading.ranks);
                for (_, rank) in ranks.filter(|(number, _)| !set.seen.contains(*number)) {
                    rank.sets_owed += 1;
                    rank.owed_since = Some(rank.owed_since.map_or(set.stamp, |s| s.min(set.stamp)));
                }
            }
        }
    }

    /// Returns `None` on all cores but the queue pair's owner.
    pub fn read_queue_pair(&self, id: JobId, qpn: SwitchQpn) -> Option<QueuePairCounters> {
        let index = self.settings.steering.own_index(qpn.queue)?;
        let job = self.jobs[usize::from(id)].as_ref()?;
        Some(job.members.get(usize::from(qpn.rank))?.as_ref()?.queue_pairs.get(index)?.counters)
    }

    /// Appends both sets of each slot in use, as far as the capacity of `sets` goes.
    pub fn read_sets(&self, id: JobId, sets: &mut Vec<SetReading>) {
        let Some(job) = &self.jobs[usize::from(id)] else { return };
        let all = job.pool.slots.in_use().flat_map(|(slot, sets)| {
            (0..).zip(sets).map(move |(number, set)| SetReading {
                slot: slot as u16,
                set: number,
                seen: set.seen,
                missing: set.missing,
                exponents: set.exponents,
                since: set.stamp,
                completions: set.completions,
                resends: set.resends,
            })
        });
        let room = sets.capacity() - sets.len();
        all.take(room).for_each(|set| sets.push(set));
    }
}
