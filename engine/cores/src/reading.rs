//! Reads a job from all cores, in visits so short that no receive ring notices.

use swml_switch::{
    JobId, JobReading, JobSpec, Pipeline, QueuePairCounters, SETS_PER_VISIT, SetReading,
};

use crate::Dataplane;

/// Reads a piece of what `K` stands for into `S`, and returns where the next piece begins.
type Read<K, S> = fn(&Pipeline, K, usize, &mut S) -> Option<usize>;

impl Dataplane {
    /// Reads a job's ranks and its slots. With an `earlier` reading of the same launch, a job that
    /// is idle or stalled takes few visits.
    pub fn read_job(&self, id: JobId, spec: &JobSpec, earlier: Option<&JobReading>) -> JobReading {
        let mut reading = self.read_ranks(id, spec);
        if !earlier.is_some_and(|earlier| reading.reuse_sets(earlier)) {
            self.read_sets(id, |sets| reading.add_sets(sets));
        }
        reading
    }

    /// As [`Dataplane::read_job`], without the slots.
    pub fn read_ranks(&self, id: JobId, spec: &JobSpec) -> JobReading {
        self.read_in_pieces(id, JobReading::new(spec), Pipeline::read_ranks, |_| ())
    }

    /// Shows `take` the sets of each slot in use, some at a time.
    pub fn read_sets(&self, id: JobId, mut take: impl FnMut(&[SetReading])) {
        // Filling it here spares the cores its page faults.
        let sets = vec![SetReading::default(); SETS_PER_VISIT];
        self.read_in_pieces(id, sets, Pipeline::read_sets, |sets| take(sets));
    }

    /// Returns the counters of a rank's `queues` queue pairs.
    pub fn read_queue_pairs(&self, id: JobId, rank: u8, queues: usize) -> Vec<QueuePairCounters> {
        let read: Read<_, Vec<_>> =
            |pipeline, member, first, all| pipeline.read_queue_pairs(member, first, all);
        self.read_in_pieces((id, rank), vec![QueuePairCounters::default(); queues], read, |_| ())
    }

    fn read_in_pieces<K: Copy + Send + 'static, S: Send + 'static>(
        &self,
        key: K,
        mut room: S,
        read: Read<K, S>,
        mut after_each: impl FnMut(&S),
    ) -> S {
        for core in 0..self.cores() {
            let mut next = Some(0);
            while next.is_some() {
                (_, _, next, room) =
                    self.run_on(core, (read, key, next, room), |(read, key, next, room), core| {
                        *next = next.and_then(|first| read(&core.pipeline, *key, first, room));
                    });
                after_each(&room);
            }
        }
        room
    }
}
