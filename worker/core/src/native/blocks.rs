//! Runs of a call's blocks: consecutive ones, or those that one host owns.

use std::ops::Range;

use swml_wire::native::Operation;

/// Which host each rank is on.
#[derive(Debug, Default)]
pub struct Placement {
    host_of_rank: Vec<u8>,
    ranks_of_host: Vec<Vec<u32>>,
}

impl Placement {
    pub fn new(host_of_rank: &[u8]) -> Self {
        let hosts = host_of_rank.iter().max().map_or(0, |&last| usize::from(last) + 1);
        let mut ranks_of_host = vec![Vec::new(); hosts];
        (0..)
            .zip(host_of_rank)
            .for_each(|(rank, &host)| ranks_of_host[usize::from(host)].push(rank));
        Self { host_of_rank: host_of_rank.into(), ranks_of_host }
    }

    pub fn ranks(&self) -> usize {
        self.host_of_rank.len()
    }

    /// In the default, each rank is a host.
    #[inline]
    pub fn host_of(&self, rank: usize) -> u8 {
        self.host_of_rank.get(rank).copied().unwrap_or(rank as u8)
    }

    pub fn ranks_of(&self, host: u8) -> &[u32] {
        self.ranks_of_host.get(usize::from(host)).map_or(&[], Vec::as_slice)
    }

    /// Those of the blocks `all` that `host` owns.
    pub fn owned(&self, operation: Operation, host: u8, all: &Range<u32>) -> Blocks {
        let (own, stripe) = (self.ranks_of(host), operation.stripe());
        let below = |index: u32| {
            let turn = stripe * self.ranks() as u32;
            let of_rank = |&rank: &u32| (index % turn).saturating_sub(rank * stripe).min(stripe);
            index / turn * stripe * own.len() as u32 + own.iter().map(of_rank).sum::<u32>()
        };
        Blocks { host: Some(host), places: below(all.start)..below(all.end) }
    }

    /// The index in its call of the block at `place`, as [`Blocks`] counts that.
    #[inline]
    pub fn index(&self, operation: Operation, host: Option<u8>, place: u32) -> u32 {
        let Some(own) = host.map(|host| self.ranks_of(host)) else { return place };
        let (count, stripe) = (own.len() as u32, operation.stripe());
        let (turn, owner) = (place / stripe / count, own[(place / stripe % count) as usize]);
        (turn * self.ranks() as u32 + owner) * stripe + place % stripe
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blocks {
    /// With a host, the places count only the blocks that it owns. Otherwise they are indices.
    pub host: Option<u8>,
    pub places: Range<u32>,
}

impl From<Range<u32>> for Blocks {
    fn from(places: Range<u32>) -> Self {
        Self { host: None, places }
    }
}

#[cfg(test)]
mod tests {
    use swml_wire::native::Pattern;

    use super::*;

    #[test]
    fn each_block_of_a_range_is_with_its_owners_host() {
        let placement = Placement::new(&[0, 1, 0, 2, 0, 1, 0]);
        for (len, host) in
            [1 << 10, 1 << 20].into_iter().flat_map(|len| (0..3).map(move |host| (len, host)))
        {
            let operation =
                Operation { pattern: Pattern::AllGather(7), len, ..Operation::default() };
            for all in (0..60).flat_map(|start| (start..130).map(move |end| start..end)) {
                let Blocks { places, .. } = placement.owned(operation, host, &all);
                let expected =
                    all.filter(|&it| placement.host_of(operation.segment_of(it)) == host);
                assert!(
                    places.map(|place| placement.index(operation, Some(host), place)).eq(expected)
                );
            }
        }
    }
}
