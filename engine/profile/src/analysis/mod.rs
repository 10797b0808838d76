//! Reads samples once, in order of time, and keeps a bounded amount about them.
//!
//! A *round* is every rank's contribution to one result of one slot. Packets are gathered into
//! [`rounds`], and rounds into [`calls`] or [`native_calls`]. As each of them ends, [`lateness`]
//! and [`losses`] judge it, and [`job`] adds it to the running sums. When the recording is over,
//! [`figures`] turns the sums into the summary, and [`advice`] adds the findings.

mod advice;
mod bounded;
mod calls;
mod figures;
mod job;
mod lateness;
mod losses;
mod native_calls;
mod rounds;
mod timeline;

use std::collections::BTreeMap;

pub use advice::SwitchLoad;
pub use bounded::{BLOCK_LEN, Distribution};
use job::JobAnalysis;
pub use timeline::{CallSpan, RoundSpan, Timeline};

use crate::sample::{Counts, JobInfo, Nanos, Sample, seconds};
use crate::spread::Spread;
use crate::summary::{FORMAT_VERSION, Sampling, Summary};
use crate::units::count;

/// The most launches that one profile holds. The summary lists each as a job.
pub const MAX_LAUNCHES: usize = 32;

/// All that is known of one recording.
#[derive(Debug)]
pub struct Profile {
    pub summary: Summary,
    /// There is one timeline for each of the summary's jobs.
    pub(crate) timelines: Vec<Timeline>,
}

#[derive(Debug, Default)]
pub struct Analysis {
    jobs: BTreeMap<u64, JobAnalysis>,
    has_too_many_jobs: bool,
    widest_stride: u32,
    analysed: u64,
    missed: u64,
    notes: Vec<String>,
}

impl Analysis {
    /// Makes a job known. Samples of other jobs are passed over.
    pub fn add_job(&mut self, id: u64, info: &JobInfo) {
        if self.jobs.contains_key(&id) {
            return;
        }
        if self.jobs.len() < MAX_LAUNCHES {
            self.jobs.insert(id, JobAnalysis::new(info.clone()));
        } else {
            self.has_too_many_jobs = true;
        }
    }

    /// Ranks register one by one, so a job's addresses can come after its first packets.
    pub fn set_addresses(&mut self, job: u64, addresses: &[String]) {
        if let Some(job) = self.jobs.get_mut(&job) {
            addresses.clone_into(&mut job.sums.info.addresses);
        }
    }

    /// A job's split changes as it runs, and the latest counts.
    pub fn set_spread(&mut self, job: u64, spread: Option<&Spread>) {
        if let Some(job) = self.jobs.get_mut(&job) {
            job.sums.spread = spread.cloned();
        }
    }

    /// Takes a packet of a slot that was chosen as one in `stride`.
    pub fn add(&mut self, job: u64, sample: Sample, stride: u32) {
        if let Some(job) = self.jobs.get_mut(&job) {
            job.add(sample, stride.into());
            self.analysed += 1;
            self.widest_stride = self.widest_stride.max(stride);
        }
    }

    /// Takes what a rank has sent to all slots since the recording began.
    pub fn set_counts(&mut self, job: u64, rank: usize, counts: Counts) {
        if let Some(rank) = self.jobs.get_mut(&job).and_then(|job| job.sums.ranks.get_mut(rank)) {
            rank.counted = counts;
        }
    }

    /// Says that samples are missing between the last and the next.
    pub fn miss(&mut self, packets: u64) {
        self.missed += packets;
        self.jobs.values_mut().for_each(JobAnalysis::interrupt);
    }

    pub fn note(&mut self, note: String) {
        self.notes.push(note);
    }

    pub fn analysed(&self) -> u64 {
        self.analysed
    }

    pub fn finish(mut self, source: String, duration: Nanos, load: SwitchLoad) -> Profile {
        let (jobs, timelines): (Vec<_>, Vec<_>) = std::mem::take(&mut self.jobs)
            .into_values()
            .filter_map(|mut job| {
                job.interrupt();
                self.notes.extend(job.sums.spread.iter().map(|it| it.note(&job.sums.info.name)));
                figures::summarise(job.sums, &load)
            })
            .unzip();

        let has_all_calls = jobs.iter().all(|job| job.calls.len() as u64 == job.call_count);
        let sampling = Sampling {
            sampled: self.widest_stride > 1 || self.missed > 0 || !has_all_calls,
            slot_stride: self.widest_stride.max(1),
            packets_analysed: self.analysed,
            packets_missed: self.missed,
        };
        self.note_omissions(has_all_calls);
        let summary = Summary {
            format_version: FORMAT_VERSION,
            source,
            duration_s: seconds(duration),
            sampling,
            notes: self.notes,
            jobs,
            ports: load.ports,
            cores: load.cores,
        };
        Profile { summary, timelines }
    }

    fn note_omissions(&mut self, has_all_calls: bool) {
        if self.widest_stride > 1 {
            self.note(format!(
                "Sampled: down to one slot in {} was followed. Each rank's packets, bytes, \
                 retransmissions and sequence violations are exact; other figures are estimates, \
                 and a short call can be missed.",
                self.widest_stride
            ));
        }
        if self.missed > 0 {
            self.note(format!(
                "Sampled: {} packets came faster than they could be recorded. A call that spans \
                 such a gap appears as two.",
                count(self.missed)
            ));
        }
        if !has_all_calls {
            self.note(format!(
                "Sampled: lists and timelines hold evenly spaced runs of {BLOCK_LEN} calls. Totals and \
                 findings cover the calls between them too."
            ));
        }
        if self.has_too_many_jobs {
            self.note(format!("Only the first {MAX_LAUNCHES} launches are shown."));
        }
    }
}
