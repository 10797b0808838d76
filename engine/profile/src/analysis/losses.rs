//! Finds out on whose path packets are lost.
//!
//! Retransmissions do not tell: when one rank's packet is lost, all the others time out and send
//! theirs again, while that rank's second try looks like a first. Order does tell, because a slow
//! or paused rank still sends in order, but a lost packet is overtaken by later ones.

use super::lateness::ArrivalSpread;
use super::rounds::Round;
use crate::sample::Nanos;
use swml_wire::MAX_SLOTS;

/// Order holds only among slots of one worker thread and one poll core, which have this many.
const NEIGHBOURS: usize = 128;

#[derive(Debug, Default)]
pub struct Losses {
    /// The latest send order that has completed, for each group of neighbouring slots.
    furthest: Vec<(u64, u32)>,
    pub counts: Vec<u64>,
    /// By rank, the time until which further losses count as part of its last one.
    same_until: Vec<Nanos>,
}

impl Losses {
    pub fn new(workers: usize) -> Self {
        let furthest = vec![(0, 0); MAX_SLOTS / NEIGHBOURS];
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
        let furthest = &mut self.furthest[usize::from(round.last.slot) / NEIGHBOURS];
        let is_overtaken = *furthest > send_order;
        *furthest = send_order.max(*furthest);

        let mut is_lost = false;
        for (rank, &arrival) in round.arrivals.iter().enumerate() {
            // With only one slot in use nothing overtakes, but a lost result is asked for again.
            let missed_result = slots == 1 && round.asked_again >> rank & 1 == 1;
            if spread.is_late(arrival) && (is_overtaken || missed_result) {
                is_lost |= is_overtaken;
                self.counts[rank] += u64::from(arrival >= self.same_until[rank]);
                self.same_until[rank] = arrival + spread.tolerance;
            }
        }
        is_lost
    }
}
