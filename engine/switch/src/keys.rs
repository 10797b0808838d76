//! The keys by which packets name a named job. Each holds the job's index, so none needs a table.

use std::net::Ipv4Addr;

use swml_wire::roce::DEFAULT_PARTITION;

use crate::{JobId, MAX_JOBS, Pipeline};

/// Named RoCE jobs have the partition keys from this one up to the default one.
const FIRST_PARTITION: u16 = 0xc001;

/// The native protocol's key, which is random but for its low bits.
pub fn job_key(job: JobId, random: u64) -> u64 {
    random << JobId::BITS | u64::from(job)
}

/// A RoCE partition key for the `generation`th job with this index. It repeats after 60 of them.
pub fn job_partition(job: JobId, generation: u64) -> u16 {
    let generations = (DEFAULT_PARTITION - FIRST_PARTITION) / MAX_JOBS as u16;
    FIRST_PARTITION + (generation % u64::from(generations)) as u16 * MAX_JOBS as u16 + job
}

impl Pipeline {
    /// The job of a RoCE packet: the named one that has its partition key, or else its sender's.
    #[inline(always)]
    pub(crate) fn roce_job(&self, source: Ipv4Addr, partition: u16) -> Option<JobId> {
        let id = partition.wrapping_sub(FIRST_PARTITION) % MAX_JOBS as u16;
        match &self.jobs[usize::from(id)] {
            Some(job) if job.spec.key.is_some() && job.spec.partition == partition => Some(id),
            _ => self.directory.roce_job(source),
        }
    }
}
