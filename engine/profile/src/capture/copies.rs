//! Tells a packet that was captured twice from one that was sent twice.
//!
//! A capture on `any` has a packet once for each interface that it crosses, and says which. A
//! mirror port does not say, but then nearly every packet of a worker comes again at once, as no
//! loss would make it.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use rustc_hash::{FxHashMap, FxHashSet};

use super::reader::Point;
use super::request::{Headers, Request};
use crate::sample::{MILLISECOND, Nanos};
use crate::units::count;

/// A packet may wait this long in a queue between two interfaces.
const LONGEST_QUEUE: Nanos = 1000 * MILLISECOND;
const AT_ONCE: Nanos = MILLISECOND;
/// At least this many of the latest packets are remembered, and at most twice as many.
const GENERATION: usize = 1 << 16;
const MAX_SOURCES: usize = 1 << 16;

#[derive(Debug, Default)]
pub struct Copies {
    /// When and where each packet was last seen, other than as a copy. The first is the newer.
    sightings: [FxHashMap<u64, (Nanos, Point)>; 2],
    hasher: RandomState,
    /// For each source, how many packets did not come again at once, and how many did.
    repeats: FxHashMap<IpAddr, [u64; 2]>,
    mirrored: FxHashSet<IpAddr>,
    found: u64,
}

impl Copies {
    /// Starts the second pass, in which it knows whose packets were mirrored.
    pub fn rewind(self) -> Self {
        let is_mirrored = |&(_, [firsts, repeats]): &(_, [u64; 2])| 10 * repeats >= 9 * firsts;
        let mirrored = self.repeats.into_iter().filter(is_mirrored).map(|(ip, _)| ip).collect();
        Self { mirrored, ..Self::default() }
    }

    pub fn is_copy(&mut self, time: Nanos, point: Point, request: &Request) -> bool {
        let (identity, source) = (self.identity(request), request.source.ip());
        let seen = self.sightings.iter().find_map(|sightings| sightings.get(&identity));
        let (age, first_point) = seen.map_or((Nanos::MAX, point), |&(at, by)| (time - at, by));
        if first_point != point && age <= LONGEST_QUEUE {
            self.found += 1;
            return true;
        }
        let is_repeat = age <= AT_ONCE;
        if self.repeats.len() < MAX_SOURCES {
            self.repeats.entry(source).or_default()[usize::from(is_repeat)] += 1;
        }
        if is_repeat && self.mirrored.contains(&source) {
            self.found += 1;
            return true;
        }
        if self.sightings[0].len() == GENERATION {
            self.sightings.swap(0, 1);
            self.sightings[0].clear();
        }
        self.sightings[0].insert(identity, (time, point));
        false
    }

    fn identity(&self, &Request { source, switch, headers, .. }: &Request) -> u64 {
        match headers {
            // NAT may change its addresses between two interfaces.
            Headers::Native(it, lacks_ticket) => {
                self.hasher.hash_one((it.key, it.rank, it.slot, it.round, lacks_ticket))
            }
            Headers::Udp(it) => self.hasher.hash_one((source, switch, it.to_bytes())),
            Headers::Roce { partition, qpn, psn, .. } => {
                self.hasher.hash_one((source, switch, partition, qpn, psn))
            }
        }
    }

    pub fn note(&self) -> Option<String> {
        (self.found > 0).then(|| {
            format!(
                "The capture holds packets more than once, as one on `any` or from a mirror port \
                 can. {} copies were left out.",
                count(self.found)
            )
        })
    }
}
