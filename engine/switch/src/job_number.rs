//! Tells from 8 bits which call a UDP packet of a reorder-safe job belongs to.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How a job's workers number their calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobNumbers {
    /// Each call has the next number, and a rank finishes it before it begins another. A worker
    /// promises this when it asks for a reorder-safe job.
    Consecutive,
    /// The stock worker spends a number on an empty call and sends nothing, so any may be skipped.
    Rising,
}

/// The newest call in which a round has completed, or 0 if none has.
///
/// It takes every rank to complete a round, so one late packet cannot move this. It belongs to the
/// job, not to a slot or a core: either can sit out hundreds of short calls.
#[derive(Debug, Default)]
pub(crate) struct NewestCall(AtomicU64);

impl NewestCall {
    /// Extends a job number to a count of calls, unless every rank is known to have left its call.
    #[inline(always)]
    pub fn widen(&self, job_number: u8, numbers: JobNumbers) -> Option<u64> {
        let newest = self.0.load(Relaxed);
        if newest == 0 {
            return Some(0x100 | u64::from(job_number));
        }
        let ahead = job_number.wrapping_sub(newest as u8);
        // Every rank has begun the newest call, and none can finish the next before a round of it
        // has completed.
        let is_current = ahead <= 1 || numbers == JobNumbers::Rising;
        is_current.then(|| newest.wrapping_add_signed(ahead.cast_signed().into()))
    }

    /// Notes that a round of `call` has completed. Its result must not have been sent yet.
    #[inline(always)]
    pub fn reach(&self, call: u64) {
        if call > self.0.load(Relaxed) {
            self.0.fetch_max(call, Relaxed);
        }
    }
}
