use std::{
    hash::BuildHasher,
    sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed},
};

use rustc_hash::{FxBuildHasher, FxHashMap};
use swml_wire::MacAddr;

use crate::PortId;

const WAYS: usize = 8;
const EMPTY: u64 = 0;

/// Which port each MAC is behind. All cores share it.
///
/// A learned entry is one word (MAC, port, age), so it is never seen half written. A race can at
/// worst lose an entry, and then frames are flooded until the MAC is learned again.
pub struct MacTable {
    configured: FxHashMap<MacAddr, Configured>,
    learned: Box<[[AtomicU64; WAYS]]>,
}

struct Configured {
    port: PortId,
    /// The port of its latest frame, and until then `port`.
    heard_on: AtomicU8,
    was_reported: AtomicBool,
}

impl Configured {
    fn entry(&self, mac: MacAddr) -> MacEntry {
        let heard_on = Some(self.heard_on.load(Relaxed)).filter(|&port| port != self.port);
        MacEntry { mac, port: self.port, age: None, heard_on }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MacEntry {
    pub mac: MacAddr,
    pub port: PortId,
    /// Calls of [`MacTable::age`] since it was last heard, or `None` if it is configured.
    pub age: Option<u8>,
    /// Where its frames arrive, if it is configured on another port.
    pub heard_on: Option<PortId>,
}

impl MacEntry {
    fn unpack(word: u64) -> Self {
        Self {
            mac: MacAddr::from_u64(word >> 16),
            port: (word >> 8) as u8,
            age: Some(word as u8),
            heard_on: None,
        }
    }
}

impl MacTable {
    /// Learned entries that the table can hold.
    pub const CAPACITY: usize = 4096;
    /// The age at which a learned entry is forgotten.
    pub const MAX_AGE: u8 = 16;

    pub fn new(configured: impl IntoIterator<Item = (MacAddr, PortId)>) -> Self {
        let learned = (0..Self::CAPACITY / WAYS).map(|_| Default::default()).collect();
        let configured = configured.into_iter().map(|(mac, port)| {
            (mac, Configured { port, heard_on: port.into(), was_reported: false.into() })
        });
        Self { configured: configured.collect(), learned }
    }

    fn bucket(&self, mac: MacAddr) -> &[AtomicU64; WAYS] {
        &self.learned[FxBuildHasher.hash_one(mac.to_u64()) as usize % self.learned.len()]
    }

    pub(crate) fn find(&self, mac: MacAddr) -> Option<PortId> {
        self.configured.get(&mac).map(|configured| configured.port).or_else(|| {
            let words = self.bucket(mac).iter().map(|way| way.load(Relaxed));
            let mut entries = words.filter(|&word| word != EMPTY).map(MacEntry::unpack);
            entries.find(|entry| entry.mac == mac).map(|entry| entry.port)
        })
    }

    /// A full bucket keeps what it has, so a flood of new addresses displaces no station.
    pub(crate) fn learn(&self, mac: MacAddr, port: PortId) {
        if let Some(Configured { heard_on, .. }) = self.configured.get(&mac) {
            // A store for every frame would take the cache line from the other cores.
            if heard_on.load(Relaxed) != port {
                heard_on.store(port, Relaxed);
            }
            return;
        }
        if mac.is_multicast() || mac == MacAddr::default() {
            return;
        }
        let holding =
            |wanted| self.bucket(mac).iter().find(|way| way.load(Relaxed) >> 16 == wanted);
        let fresh = mac.to_u64() << 16 | u64::from(port) << 8;
        if let Some(way) = holding(mac.to_u64()).or_else(|| holding(EMPTY))
            && way.load(Relaxed) != fresh
        {
            way.store(fresh, Relaxed);
        }
    }

    /// Makes every learned entry a step older.
    pub fn age(&self) {
        for way in self.learned.iter().flatten() {
            let word = way.load(Relaxed);
            if word != EMPTY {
                let older = if word as u8 + 1 < Self::MAX_AGE { word + 1 } else { EMPTY };
                // It fails only if a core has just heard from the station.
                way.compare_exchange(word, older, Relaxed, Relaxed).ok();
            }
        }
    }

    /// Each configured MAC that is heard on another port, once: its own port, and then that one.
    pub fn newly_misplaced(&self) -> impl Iterator<Item = (MacAddr, PortId, PortId)> {
        self.configured.iter().filter_map(|(&mac, configured)| {
            let heard_on = configured.entry(mac).heard_on?;
            let is_new = !configured.was_reported.swap(true, Relaxed);
            is_new.then_some((mac, configured.port, heard_on))
        })
    }

    /// Returns the entries in order of MAC.
    pub fn entries(&self) -> Vec<MacEntry> {
        let words = self.learned.iter().flatten().map(|way| way.load(Relaxed));
        let mut entries: Vec<_> =
            words.filter(|&word| word != EMPTY).map(MacEntry::unpack).collect();
        entries.extend(self.configured.iter().map(|(&mac, configured)| configured.entry(mac)));
        entries.sort_by_key(|entry| entry.mac);
        entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stations_move_and_age_out_but_configured_ones_stay() {
        let (fixed, roaming) = (MacAddr::from_u64(2), MacAddr::from_u64(4));
        let table = MacTable::new([(fixed, 3)]);
        table.learn(fixed, 1);
        table.learn(roaming, 1);
        table.age();
        table.learn(roaming, 2);
        (1..MacTable::MAX_AGE).for_each(|_| table.age());
        assert_eq!((table.find(fixed), table.find(roaming)), (Some(3), Some(2)));
        table.age();
        assert_eq!((table.find(fixed), table.find(roaming)), (Some(3), None));
    }

    #[test]
    fn a_misplaced_station_is_reported_once() {
        let mac = MacAddr::from_u64(2);
        let table = MacTable::new([(mac, 3)]);
        let reports = [3, 1, 1, 3, 1].map(|port| {
            table.learn(mac, port);
            table.newly_misplaced().next()
        });
        assert_eq!(reports, [None, Some((mac, 3, 1)), None, None, None]);
    }

    #[test]
    fn a_flood_of_addresses_is_bounded_and_displaces_nobody() {
        let table = MacTable::new([]);
        table.learn(MacAddr::from_u64(1), 1);
        (2..100_000).for_each(|number| table.learn(MacAddr::from_u64(number), 0));
        assert_eq!(table.entries().len(), MacTable::CAPACITY);
        assert_eq!(table.find(MacAddr::from_u64(1)), Some(1));
    }
}
