//! The step from a worker's packet to its slot, which UDP and RoCE share.

use std::ops::Range;

use swml_wire::Transport;

use crate::{
    JobId, Nanos, Output, Pipeline, Settings, Verdict,
    arrival::{Arrival, Sender},
    flows::Flows,
    job::{Job, Pool},
    member::Member,
    observe::{Observation, Observer},
    slots::Contribution,
};

/// A packet whose sender and slot are known.
pub(crate) struct Request<'a> {
    pub arrival: &'a Arrival<'a>,
    pub sender: Sender,
    /// Whether the flow cache has its flow, with this sender.
    pub is_cached: bool,
    pub packet: &'a Contribution<'a>,
    /// The profiler samples by this: UDP's slot, or RoCE's queue.
    pub sampled_by: u16,
    /// These two are as in [`Observation`].
    pub index: u32,
    pub call: u16,
}

/// What that step needs of a pipeline besides the job.
pub(crate) struct Aggregator<'a> {
    pub settings: &'a Settings,
    pub now: Nanos,
    flows: &'a mut Flows,
    observer: &'a mut Option<Observer>,
}

impl Pipeline {
    #[inline(always)]
    pub(crate) fn job_and_aggregator(&mut self, id: JobId) -> (Option<&mut Job>, Aggregator<'_>) {
        let Self { jobs, settings, now, flows, observer, .. } = self;
        (jobs[usize::from(id)].as_mut(), Aggregator { settings, now: *now, flows, observer })
    }
}

impl Aggregator<'_> {
    /// Sums the packet, and has replies follow its path unless it was dropped.
    #[inline(always)]
    pub fn contribute<O: Output>(
        &mut self,
        pool: &mut Pool,
        members: &mut [Option<Member>],
        transport: Transport,
        Request { arrival, sender, is_cached, packet, sampled_by, index, call }: Request<'_>,
    ) -> Verdict {
        let verdict = pool.contribute(packet, self.now, self.settings.resend_holdoff);
        if O::MAY_OBSERVE
            && let Some(observer) = self.observer
        {
            observer.record(sampled_by, || Observation {
                time: self.now,
                index,
                call,
                slot: packet.slot as u16,
                bytes: packet.values.len() as u16,
                job: sender.job,
                rank: sender.rank,
                set: packet.set,
                is_first: packet.position.is_first(),
                is_last: packet.position.is_last(),
                verdict,
            });
        }
        if !is_cached
            && !verdict.is_drop()
            && let Some(member) = &mut members[usize::from(sender.rank)]
        {
            member.learn_flow(arrival, sender, self.flows, self.settings, transport);
        }
        verdict
    }
}

/// The ranks that are owed a result after a packet of `rank` got `verdict`.
#[inline(always)]
pub(crate) fn recipients(verdict: Verdict, rank: u8, workers: u8) -> Option<Range<usize>> {
    match verdict {
        Verdict::Completed => Some(0..workers.into()),
        Verdict::Resent => Some(rank.into()..usize::from(rank) + 1),
        _ => None,
    }
}
