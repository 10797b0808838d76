//! Gathers packets into rounds: every rank's contribution to one result.

use rustc_hash::FxHashMap;
use swml_switch::Verdict;

use crate::sample::{Nanos, Sample};

/// A set of ranks.
pub type RankMask = u128;

#[derive(Debug)]
pub struct Round<'a> {
    /// The packet that completed it.
    pub last: &'a Sample,
    /// When each rank's packet came.
    pub arrivals: &'a [Nanos],
    pub first_arrival: Nanos,
    /// The values of its block. In an all-gather only one rank's packet has them.
    pub bytes: u32,
    /// Ranks that asked again for the slot's previous result.
    pub asked_again: RankMask,
    /// Those of them whose request came too late to have crossed that result on its way.
    pub missed_result: RankMask,
    /// Whether no other slot had a packet while this one filled.
    pub is_alone: bool,
    /// Whether a rank first had to fetch its ticket, which takes a round trip as a repair does.
    pub needed_ticket: bool,
}

#[derive(Debug, Default)]
struct Set {
    seen: RankMask,
    arrivals: Vec<Nanos>,
    /// The job's count of contributions when the first of these came.
    opened: u64,
    bytes: u32,
}

#[derive(Debug, Default)]
struct Slot {
    sets: [Set; 2],
    asked_again: RankMask,
    missed_result: RankMask,
    needed_ticket: bool,
}

impl Set {
    /// Whether the result had been out for longer than the rank had waited for it.
    fn is_long_past(&self, request: &Sample) -> bool {
        let Some(&completed) = self.arrivals.iter().max() else { return false };
        request.time - completed > completed - self.arrivals[request.rank]
    }
}

#[derive(Debug, Default)]
pub struct Rounds {
    slots: FxHashMap<u16, Slot>,
    contributions: u64,
}

impl Rounds {
    pub fn note_ticket(&mut self, slot: u16) {
        self.slots.entry(slot).or_default().needed_ticket = true;
    }

    /// The round that `sample` completes, unless some of its packets went unseen.
    pub fn add<'a>(&'a mut self, sample: &'a Sample, workers: usize) -> Option<Round<'a>> {
        let slot = self.slots.entry(sample.slot).or_default();
        let rank = 1 << sample.rank;
        match sample.verdict {
            Verdict::Added | Verdict::Completed => self.contributions += 1,
            Verdict::Resent | Verdict::HeldOff => {
                slot.asked_again |= rank;
                if slot.sets[usize::from(sample.set & 1)].is_long_past(sample) {
                    slot.missed_result |= rank;
                }
                return None;
            }
            _ => return None,
        }

        let set = &mut slot.sets[usize::from(sample.set & 1)];
        if set.seen == 0 || set.seen & rank != 0 {
            (set.seen, set.opened, set.bytes) = (0, self.contributions, 0);
            set.arrivals.resize(workers, 0);
        }
        set.seen |= rank;
        set.bytes = set.bytes.max(sample.bytes);
        set.arrivals[sample.rank] = sample.time;
        if sample.verdict != Verdict::Completed {
            return None;
        }

        let is_whole = std::mem::take(&mut set.seen).count_ones() as usize == workers;
        let round = Round {
            last: sample,
            arrivals: &set.arrivals,
            first_arrival: set.arrivals.iter().copied().min()?,
            bytes: set.bytes,
            asked_again: std::mem::take(&mut slot.asked_again),
            missed_result: std::mem::take(&mut slot.missed_result),
            needed_ticket: std::mem::take(&mut slot.needed_ticket),
            is_alone: self.contributions - set.opened < workers as u64,
        };
        is_whole.then_some(round)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_crosses_its_result_has_not_missed_it() {
        for (asked_at, missed) in [(1010, 0), (3000, 1)] {
            let mut rounds = Rounds::default();
            let mut add = |time, rank, set, verdict| {
                let sample = Sample {
                    time,
                    rank,
                    slot: 0,
                    set,
                    lead_bits: 0,
                    call: 0,
                    index: 0,
                    operation: Default::default(),
                    bytes: 1024,
                    opens_message: None,
                    ends_message: true,
                    verdict,
                };
                rounds.add(&sample, 2).map(|round| (round.asked_again, round.missed_result))
            };
            add(0, 0, 0, Verdict::Added);
            add(1000, 1, 0, Verdict::Completed);
            add(asked_at, 0, 0, Verdict::Resent);
            add(4000, 0, 1, Verdict::Added);
            assert_eq!(add(4000, 1, 1, Verdict::Completed), Some((1, missed)));
        }
    }
}
