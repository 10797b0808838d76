//! The step from a worker's packet to its slot, which UDP and RoCE share.

use std::ops::Range;

use crate::{
    Nanos, Output, Settings, Verdict,
    arrival::Sender,
    observe::{Observation, Observer, What},
    pool::Pool,
    slots::Contribution,
};

/// A packet whose sender and slot are known.
pub(crate) struct Request<'a> {
    pub sender: Sender,
    pub packet: &'a Contribution<'a>,
    /// The profiler samples by this: UDP's slot, or RoCE's queue.
    pub sampled_by: u16,
    /// These two are as in [`Observation`].
    pub index: u32,
    pub call: u16,
}

/// What that step needs of a pipeline besides the job.
pub(crate) struct Aggregator<'a> {
    pub now: Nanos,
    resend_holdoff: Nanos,
    observer: Option<&'a mut Observer>,
}

impl<'a> Aggregator<'a> {
    #[inline(always)]
    pub fn new(now: Nanos, settings: &Settings, observer: &'a mut Option<Observer>) -> Self {
        Self { now, resend_holdoff: settings.resend_holdoff, observer: observer.as_mut() }
    }

    /// Sums the packet, and shows it to the profiler.
    #[inline(always)]
    pub fn contribute<O: Output>(
        &mut self,
        pool: &mut Pool,
        Request { sender, packet, sampled_by, index, call }: Request<'_>,
        add: impl FnOnce(&mut [u8], &[u8]),
    ) -> Verdict {
        let verdict = pool.contribute(packet, self.now, self.resend_holdoff, add);
        if O::MAY_OBSERVE
            && let Some(observer) = &mut self.observer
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
                lead_bits: 0,
                what: What::default(),
                is_first: packet.position.is_first(),
                is_last: packet.position.is_last(),
                verdict,
            });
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
