//! Containers that cover a recording of any length in a fixed amount of memory.

use hdrhistogram::Histogram;

use crate::sample::{MICROSECOND, Nanos, seconds};
use crate::summary::{Bucket, Percentiles, SizeCount};

/// Sums over time. When it runs out of bins, it merges them in pairs.
#[derive(Clone, Debug)]
pub struct Series {
    interval: Nanos,
    bins: Vec<f64>,
}

impl Default for Series {
    fn default() -> Self {
        Self { interval: 125 * MICROSECOND, bins: Vec::new() }
    }
}

impl Series {
    const MAX_BINS: u64 = 200;

    pub fn interval(&self) -> Nanos {
        self.interval
    }

    /// Makes room up to `time`, and returns its bin.
    pub fn reach(&mut self, time: Nanos) -> usize {
        while time / self.interval >= Self::MAX_BINS {
            self.bins = self.bins.chunks(2).map(|pair| pair.iter().sum()).collect();
            self.interval *= 2;
        }
        let bin = (time / self.interval) as usize;
        if self.bins.len() <= bin {
            self.bins.resize(bin + 1, 0.0);
        }
        bin
    }

    pub fn add(&mut self, time: Nanos, amount: f64) {
        let bin = self.reach(time);
        self.bins[bin] += amount;
    }

    /// Adds `level` for every second from `from` to `to`.
    pub fn add_span(&mut self, from: Nanos, to: Nanos, level: f64) {
        let last = self.reach(to);
        for bin in (from / self.interval) as usize..=last {
            let start = bin as u64 * self.interval;
            let overlap = to.min(start.saturating_add(self.interval)) - from.max(start);
            self.bins[bin] += level * seconds(overlap);
        }
    }

    /// Amounts per second, up to `end`. Series with the same `end` have the same bins.
    pub fn rates(&mut self, end: Nanos) -> Vec<f64> {
        self.reach(end);
        self.bins.iter().map(|sum| sum / seconds(self.interval)).collect()
    }
}

/// Evenly spaced blocks of consecutive items. When it is full, it drops every other block.
#[derive(Debug)]
pub struct Thinned<T> {
    kept: Vec<T>,
    offered: u64,
    /// One block in this many is kept.
    stride: u64,
}

impl<T> Default for Thinned<T> {
    fn default() -> Self {
        Self { kept: Vec::new(), offered: 0, stride: 1 }
    }
}

/// How many consecutive items a [`Thinned`] keeps together.
pub const BLOCK_LEN: usize = 16;

impl<T> Thinned<T> {
    /// `capacity` is an even number of blocks, and the same each time.
    pub fn offer(&mut self, capacity: usize, item: impl FnOnce() -> T) {
        let is_kept = |stride| (self.offered / BLOCK_LEN as u64).is_multiple_of(stride);
        if self.kept.len() == capacity && is_kept(self.stride) {
            let mut keep = (0..).map(|position| (position / BLOCK_LEN).is_multiple_of(2));
            self.kept.retain(|_| keep.next() == Some(true));
            self.stride *= 2;
        }
        if is_kept(self.stride) {
            self.kept.push(item());
        }
        self.offered += 1;
    }

    pub fn into_vec(self) -> Vec<T> {
        self.kept
    }
}

/// A distribution, to two significant digits.
#[derive(Clone, Debug)]
pub struct Distribution(Histogram<u64>);

impl Default for Distribution {
    fn default() -> Self {
        Self(Histogram::new_with_max(1 << 48, 2).expect("the bounds are valid"))
    }
}

impl Distribution {
    pub fn record(&mut self, value: u64) {
        self.0.saturating_record(value);
    }

    pub fn quantile(&self, quantile: f64) -> Option<u64> {
        (!self.0.is_empty()).then(|| self.0.value_at_quantile(quantile))
    }

    /// Takes the recorded values for nanoseconds.
    pub fn percentiles(&self) -> Percentiles {
        let at = |quantile| seconds(self.quantile(quantile).unwrap_or(0));
        let histogram = (self.0.iter_log(MICROSECOND + 1, 2.0).zip(0..))
            .map(|(step, doublings)| Bucket {
                up_to_s: seconds(MICROSECOND << doublings),
                count: step.count_since_last_iteration(),
            })
            .skip_while(|bucket| bucket.count == 0)
            .collect();
        Percentiles { p50_s: at(0.5), p90_s: at(0.9), p99_s: at(0.99), max_s: at(1.0), histogram }
    }
}

/// How often each size occurs, by powers of two.
#[derive(Clone, Debug)]
pub struct Sizes([u64; 33]);

impl Default for Sizes {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Sizes {
    pub fn add(&mut self, bytes: u32, count: u64) {
        self.0[u64::from(bytes).next_power_of_two().ilog2() as usize] += count;
    }

    pub fn counts(&self) -> Vec<SizeCount> {
        let sizes = self.0.iter().zip(0..).filter(|&(&count, _)| count > 0);
        sizes.map(|(&count, power)| SizeCount { bytes: 1 << power, count }).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_keeps_its_total_as_it_widens() {
        let mut series = Series::default();
        let day = 86_400_000_000_000;
        for step in 0..10_000 {
            series.add(step * (day / 10_000), 1.0);
        }
        series.add_span(day / 3, day / 2, 2.0);
        let rates = series.rates(day);
        assert!((100..=200).contains(&rates.len()));
        let total = rates.iter().sum::<f64>() * seconds(series.interval());
        assert!((total - (10_000.0 + 2.0 * 14_400.0)).abs() < 1e-6, "{total}");
    }

    #[test]
    fn thinning_keeps_whole_blocks_at_even_distances() {
        let mut thinned = Thinned::default();
        (0..1000).for_each(|item| thinned.offer(4 * BLOCK_LEN, || item));
        let expected: Vec<_> =
            (0..4).flat_map(|block| block * 256..block * 256 + BLOCK_LEN).collect();
        assert_eq!(thinned.into_vec(), expected);
    }
}
