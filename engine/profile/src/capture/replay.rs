//! Tells what became of each request, by putting it through the switch's own slots without its values.
//!
//! The replies are not needed, so a capture of one direction will do.

use rustc_hash::FxHashMap;
use swml_switch::{Contribution, Position, Reassembly, Slots, Verdict};
use swml_wire::{MAX_SLOTS, PayloadSize, native, roce::SwitchQpn};

use super::request::{Headers, Request};
use crate::sample::{Nanos, Sample};

pub struct Replay {
    slots: Slots,
    /// For each slot and set, the job number and the tsi of its latest UDP packet.
    rounds: FxHashMap<(u16, u8), (u8, u32)>,
    queue_pairs: FxHashMap<SwitchQpn, Reassembly>,
    workers: usize,
    /// For each native slot, its latest round, the ranks that have sent to that, and those of
    /// them that had no ticket.
    native_slots: FxHashMap<u16, (u64, u128, u128)>,
}

impl Replay {
    pub fn new(workers: usize) -> Self {
        let slots = Slots::new(MAX_SLOTS, PayloadSize::MIN, workers as u8);
        let slots = slots.expect("a few MiB of address space are free");
        let (rounds, queue_pairs, native_slots) = Default::default();
        Self { slots, rounds, queue_pairs, workers, native_slots }
    }

    /// Gives nothing for a packet that has no slot, or whose message began before the capture did.
    pub fn follow(&mut self, time: Nanos, rank: usize, request: &Request) -> Option<Sample> {
        let mut sample = Sample {
            time,
            rank,
            slot: 0,
            set: 0,
            lead_bits: 0,
            call: 0,
            index: 0,
            operation: native::Operation::default(),
            bytes: request.bytes,
            opens_message: Some(request.bytes),
            ends_message: true,
            verdict: Verdict::SequenceViolation,
        };
        match request.headers {
            Headers::Udp(header) => {
                (sample.slot, sample.set) = (header.slot, header.set);
                (sample.call, sample.index) = (header.job_number.into(), header.tsi);
                let round = (header.job_number, header.tsi);
                let is_new = self.rounds.insert((header.slot, header.set), round) != Some(round);
                sample.verdict = self.contribute(&sample, is_new);
            }
            Headers::Native(header, lacks_ticket) => {
                (sample.slot, sample.set) = (header.slot, header.round as u8 & 1);
                (sample.call, sample.index) = (header.block.call as u16, header.block.index);
                sample.operation = header.block.operation;
                sample.lead_bits = header.feedback.lead_bits;
                sample.verdict = self.park(&header, lacks_ticket)?;
            }
            Headers::Roce { qpn, .. } if usize::from(qpn.queue) >= MAX_SLOTS => return None,
            Headers::Roce { qpn, psn, write, .. } => {
                sample.opens_message = write.reth.map(|reth| reth.length);
                sample.ends_message = write.is_last;
                sample.index = write.immediate.map_or(0, |immediate| immediate.message_id.into());
                let queue_pair = match write.reth {
                    Some(_) => self.queue_pairs.entry(qpn).or_default(),
                    None => self.queue_pairs.get_mut(&qpn)?,
                };
                match queue_pair.follow(psn, &write, 0..MAX_SLOTS as u32) {
                    Ok(key) => {
                        (sample.slot, sample.set) = ((key >> 1) as u16, key as u8 & 1);
                        sample.verdict = self.contribute(&sample, false);
                    }
                    Err(Verdict::SequenceViolation) => {}
                    Err(_) => return None,
                }
            }
        }
        Some(sample)
    }

    /// The switch's native slots count from round 0, which a capture may begin long after.
    fn park(&mut self, header: &native::Header, lacks_ticket: bool) -> Option<Verdict> {
        let (round, seen, ticketless) =
            self.native_slots.entry(header.slot).or_insert((header.round, 0, 0));
        if header.round > *round {
            (*round, *seen, *ticketless) = (header.round, 0, 0);
        }
        if header.round < *round {
            return (header.round + 1 == *round).then_some(Verdict::Resent);
        }
        let rank = 1 << header.rank;
        // Only the reply tells whether a request needs a ticket, so the first try counts for both.
        if *ticketless & rank != 0 && !lacks_ticket {
            *ticketless &= !rank;
            return None;
        }
        *ticketless |= if lacks_ticket { rank } else { 0 };
        let is_new = *seen & rank == 0;
        *seen |= rank;
        Some(match (is_new, seen.count_ones() as usize == self.workers) {
            (true, false) => Verdict::Added,
            (true, true) => Verdict::Completed,
            (false, false) => Verdict::Repeated,
            (false, true) => Verdict::Resent,
        })
    }

    /// A capture misses what empties a set: the registration of a new launch, and packets that the
    /// capturing host lost. So a set that cannot take what is plainly new data is emptied for it.
    fn contribute(&mut self, sample: &Sample, is_new_round: bool) -> Verdict {
        let packet = Contribution {
            rank: sample.rank as u8,
            slot: sample.slot.into(),
            set: sample.set,
            round: None,
            position: Position::ONLY,
            exponents: [0; 2],
            values: &[],
        };
        match self.slots.contribute(&packet, 0) {
            verdict @ (Verdict::Added | Verdict::Completed) => verdict,
            verdict @ (Verdict::Repeated | Verdict::Resent) if !is_new_round => verdict,
            _ => {
                self.slots.clear(&packet);
                self.contribute(sample, false)
            }
        }
    }
}
