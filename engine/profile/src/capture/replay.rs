//! Follows a switch's bookkeeping without its sums, to tell what became of each request.
//!
//! The replies are not needed, so a capture of one direction will do.

use rustc_hash::FxHashMap;
use swml_wire::MAX_SLOTS;
use swml_wire::roce::{SwitchQpn, next_psn};

use super::request::{Headers, Request};
use crate::sample::{Nanos, Outcome, Sample};

#[derive(Clone, Copy, Debug, Default)]
struct Set {
    /// The switch's bitmap: ranks whose latest packet for the slot went to this set.
    seen: u128,
    /// Ranks that have contributed to the round.
    added: u128,
    /// UDP's job number and tsi. A new run of the job shows only in these.
    tag: (u8, u32),
}

/// Where the next packet of a queue pair's message goes.
#[derive(Clone, Copy, Debug)]
struct Expected {
    psn: u32,
    slot: u32,
    set: u8,
}

#[derive(Debug)]
pub struct Replay {
    workers: u32,
    slots: FxHashMap<u16, [Set; 2]>,
    queue_pairs: FxHashMap<SwitchQpn, Option<Expected>>,
}

impl Replay {
    pub fn new(workers: usize) -> Self {
        Self { workers: workers as u32, slots: Default::default(), queue_pairs: Default::default() }
    }

    /// Nothing, for the rest of a message that began before the capture did, or has no slot.
    pub fn follow(&mut self, time: Nanos, rank: usize, request: &Request) -> Option<Sample> {
        let mut sample = Sample {
            time,
            rank,
            slot: 0,
            set: 0,
            call_number: 0,
            index: 0,
            bytes: request.bytes,
            opens_message: Some(request.bytes),
            ends_message: true,
            outcome: Outcome::OutOfSequence,
        };
        match request.headers {
            Headers::Udp(header) => {
                (sample.slot, sample.set) = (header.slot, header.set);
                (sample.call_number, sample.index) = (header.job_number, header.tsi);
                sample.outcome = self.contribute(&sample, (header.job_number, header.tsi));
            }
            Headers::Roce { qpn, .. } if usize::from(qpn.queue) >= MAX_SLOTS => return None,
            Headers::Roce { qpn, psn, write } => {
                sample.opens_message = write.reth.map(|reth| reth.length);
                sample.ends_message = write.is_last;
                sample.index = write.immediate.map_or(0, |immediate| immediate.message_id.into());
                let place = match write.reth {
                    Some(reth) => Some(Expected { psn, slot: reth.slot(), set: reth.set() }),
                    None => self.queue_pairs.get(&qpn)?.filter(|next| next.psn == psn),
                };
                let next = place.map(|at| Expected { psn: next_psn(psn), slot: at.slot + 1, ..at });
                self.queue_pairs.insert(qpn, next.filter(|_| !write.is_last));
                if let Some(Expected { slot, set, .. }) = place {
                    let slot = Some(slot).filter(|&slot| (slot as usize) < MAX_SLOTS)?;
                    (sample.slot, sample.set) = (slot as u16, set);
                    sample.outcome = self.contribute(&sample, (0, 0));
                }
            }
        }
        Some(sample)
    }

    fn contribute(&mut self, sample: &Sample, tag: (u8, u32)) -> Outcome {
        let sets = self.slots.entry(sample.slot).or_default();
        let rank = 1 << sample.rank;
        sets[usize::from(sample.set ^ 1)].seen &= !rank;
        let set = &mut sets[usize::from(sample.set)];
        let is_complete = |set: &Set| set.added.count_ones() == self.workers;

        if set.seen & rank != 0 && set.tag == tag {
            return if is_complete(set) { Outcome::Resent } else { Outcome::Repeated };
        }
        // A round that began before the capture did never fills, and is simply overwritten.
        if set.added & rank != 0 || set.seen == 0 {
            *set = Set { tag, ..Set::default() };
        }
        set.seen |= rank;
        set.added |= rank;
        if is_complete(set) { Outcome::Completed } else { Outcome::Added }
    }
}
