//! Cuts calls into whole blocks for each share, and carries what rounding leaves to the next call.

use std::{mem::replace, ops::Range};

use super::Blocks;

/// All hosts give it the same calls and fractions, and so get the same ranges.
#[derive(Debug)]
pub struct Cutter {
    /// How many blocks each share has had less than its fraction.
    owed: Vec<f64>,
}

impl Cutter {
    pub fn new(shares: usize) -> Self {
        Self { owed: vec![0.0; shares] }
    }

    /// The share that gets a block of the next call whatever that is, and so sees any difference
    /// between the ranks. It is the `favourite`, unless those blocks have been too many for that.
    pub fn lead(&self, favourite: usize) -> usize {
        let neediest =
            |best: usize, next| if self.owed[next] > self.owed[best] { next } else { best };
        if self.owed[favourite] >= -1.0 {
            favourite
        } else {
            (0..self.owed.len()).fold(0, neediest)
        }
    }

    /// Gives `all` to the lead, which then owes nothing for it.
    pub fn whole(&self, all: Range<u32>, lead: usize) -> Vec<Range<u32>> {
        let edge = |share| if share <= lead { all.start } else { all.end };
        (0..self.owed.len()).map(|share| edge(share)..edge(share + 1)).collect()
    }

    /// Returns each share's range of `all`, in proportion to `weights`.
    pub fn cut(&mut self, all: Range<u32>, lead: usize, weights: &[f64]) -> Vec<Range<u32>> {
        // What rounding has left would otherwise keep bringing blocks to a share that is to have none.
        for share in (0..weights.len()).filter(|&share| weights[share] == 0.0 && share != lead) {
            self.owed[lead] += replace(&mut self.owed[share], 0.0);
        }
        let (mut start, shares) = (all.start, self.owed.len());
        let scale = all.len() as f64 / weights.iter().sum::<f64>();
        let mut exact_end = f64::from(all.start);
        let each = self.owed.iter_mut().zip(weights).enumerate().map(|(share, (owed, weight))| {
            *owed += weight * scale;
            exact_end += *owed;
            let (least, most) =
                (start + u32::from(share == lead), all.end - u32::from(share < lead));
            let end = ((exact_end + 0.5) as u32).clamp(least, most);
            let end = if share + 1 == shares { all.end } else { end };
            *owed -= f64::from(end - start);
            replace(&mut start, end)..end
        });
        each.collect()
    }
}

/// Gives the first `daemons` their parts of `all` by `weights`, and returns the rest for the embedded
/// shares.
pub fn for_daemons(all: Range<u32>, weights: &[f64], daemons: usize) -> (Vec<Blocks>, Range<u32>) {
    let (total, mut so_far, mut start) = (weights.iter().sum::<f64>(), 0.0, all.start);
    let each = (0..daemons).map(|daemon| {
        so_far += weights[daemon];
        let part = if total > 0.0 { so_far / total } else { 0.0 };
        let end = all.start + (part * all.len() as f64).round() as u32;
        Blocks::from(replace(&mut start, end)..end)
    });
    (each.collect(), start..all.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_block_goes_to_one_share_and_the_lead_always_has_one() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let shares = rng.usize(1..12);
            let mut cutter = Cutter::new(shares);
            for _ in 0..20 {
                let weights: Vec<_> = (0..shares).map(|_| rng.f64().powi(9)).collect();
                let (blocks, lead) = (rng.u32(..) >> rng.u32(..32) | 1, rng.usize(..shares));
                let ranges = cutter.cut(0..blocks, lead, &weights);
                assert!(ranges.windows(2).all(|pair| pair[0].end == pair[1].start), "{ranges:?}");
                assert_eq!(ranges.iter().map(Range::len).sum::<usize>(), blocks as usize);
                assert!(!ranges[lead].is_empty());
            }
        }
    }

    #[test]
    fn calls_of_fewer_blocks_than_shares_add_up_to_the_weights() {
        let weights: Vec<_> = (0..32).map(|share| f64::from(1 + share % 3)).collect();
        let (mut cutter, mut given) = (Cutter::new(32), [0; 32]);
        for _ in 0..630 {
            let ranges = cutter.cut(0..4, cutter.lead(0), &weights);
            given.iter_mut().zip(ranges).for_each(|(given, range)| *given += range.len());
        }
        let is_near = |(&given, weight): (&usize, f64)| (given as f64 - 40.0 * weight).abs() <= 3.0;
        assert!(given.iter().zip(weights).all(is_near), "{given:?}");
    }
}
