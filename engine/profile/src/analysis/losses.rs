//! Finds out on whose path packets are lost.
//!
//! A lost packet's second try looks like a first. Order gives it away, because a slow or paused
//! rank still sends in order, but a lost packet is overtaken by later ones. In the Tofino's format
//! retransmissions tell nothing, since all ranks that wait time out. A native rank sends a packet
//! again only for a loss on its own path.

use super::lateness::{ArrivalSpread, BATCHING};
use super::rounds::Round;
use crate::sample::{Nanos, Sample};
use swml_wire::MAX_SLOTS;

/// Order holds only among slots of one worker thread and one poll core, which have this many.
const NEIGHBOURS: usize = 128;
/// A native rank may deal shorter runs of slots out to its ports.
const NATIVE_NEIGHBOURS: usize = 32;

#[derive(Debug, Default)]
pub struct Losses {
    /// The latest send order that has completed, for each group of neighbouring slots. All-gathers
    /// have their own, since they may run beside other calls.
    furthest: Vec<[(u64, u32); 2]>,
    pub counts: Vec<u64>,
    /// By rank, the time until which further losses count as part of its last one.
    same_until: Vec<Nanos>,
}

impl Losses {
    pub fn new(workers: usize) -> Self {
        let furthest = vec![[(0, 0); 2]; MAX_SLOTS / NATIVE_NEIGHBOURS];
        Self { furthest, counts: vec![0; workers], same_until: vec![0; workers] }
    }

    /// Returns whether the round was held up by a loss.
    pub fn add(
        &mut self,
        round: &Round<'_>,
        spread: ArrivalSpread,
        send_order: (u64, u32),
        slots: u64,
    ) -> bool {
        let is_overtaken = self.is_overtaken(round, send_order, NEIGHBOURS);
        let mut is_lost = false;
        for (rank, &arrival) in round.arrivals.iter().enumerate() {
            // With only one slot in use nothing overtakes, but a lost result is asked for again.
            let missed_result = slots == 1 && round.asked_again >> rank & 1 == 1;
            if spread.is_late(arrival) && (is_overtaken || missed_result) {
                is_lost |= is_overtaken;
                self.count(rank, arrival, spread.tolerance);
            }
        }
        is_lost
    }

    /// The same for a native job. A repair takes a round trip or two, so it need not look late.
    pub fn add_native(
        &mut self,
        round: &Round<'_>,
        spread: ArrivalSpread,
        send_order: (u64, u32),
        stride: u64,
    ) -> bool {
        if round.needed_ticket {
            return true;
        }
        let neighbours = (2 * stride as usize).clamp(NATIVE_NEIGHBOURS, NEIGHBOURS);
        let is_repaired = self.is_overtaken(round, send_order, neighbours)
            && round.last.time - round.first_arrival > BATCHING;
        if is_repaired {
            self.count(round.last.rank, round.last.time, spread.tolerance);
        }
        is_repaired || round.asked_again != 0
    }

    pub fn add_native_retransmission(&mut self, sample: &Sample) {
        self.count(sample.rank, sample.time, BATCHING);
    }

    fn count(&mut self, rank: usize, time: Nanos, same_for: Nanos) {
        self.counts[rank] += u64::from(time >= self.same_until[rank]);
        self.same_until[rank] = time + same_for;
    }

    fn is_overtaken(
        &mut self,
        round: &Round<'_>,
        send_order: (u64, u32),
        neighbours: usize,
    ) -> bool {
        let lane = usize::from(round.last.operation.pattern.is_gather());
        let furthest = &mut self.furthest[usize::from(round.last.slot) / neighbours][lane];
        *furthest = send_order.max(*furthest);
        *furthest > send_order
    }
}
