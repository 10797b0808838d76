use std::ops::AddAssign;

use crate::Nanos;

/// Times from a set's first contribution to its last, in buckets that double.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Latencies {
    /// Bucket `n` counts those below [`Latencies::limit`] of `n`. The last has no limit.
    pub buckets: [u64; 24],
    pub total: Nanos,
}

impl Latencies {
    const FIRST_LIMIT: Nanos = 1024;

    pub fn limit(bucket: usize) -> Nanos {
        Self::FIRST_LIMIT << bucket
    }

    #[inline(always)]
    pub(crate) fn record(&mut self, latency: Nanos) {
        let bucket = Nanos::BITS - (latency / Self::FIRST_LIMIT).leading_zeros();
        self.buckets[(bucket as usize).min(self.buckets.len() - 1)] += 1;
        self.total = self.total.wrapping_add(latency);
    }
}

impl AddAssign<&Self> for Latencies {
    fn add_assign(&mut self, other: &Self) {
        self.buckets.iter_mut().zip(other.buckets).for_each(|(count, more)| *count += more);
        self.total = self.total.wrapping_add(other.total);
    }
}
