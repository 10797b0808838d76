//! Finds out on whose path packets are lost.
//!
//! Retransmissions do not tell: when one rank's packet is lost, all the others time out and send
//! theirs again, while the culprit's second try looks like its first. What does tell is order.
//! A slow or paused rank still sends in turn, but a lost packet is overtaken by later ones.

use super::lateness::Pack;
use super::rounds::Round;
use crate::sample::Nanos;
use swml_wire::MAX_SLOTS;

/// Order holds only among slots of one worker thread and one poll core, which have this many.
const NEIGHBOURS: usize = 128;

#[derive(Debug)]
pub struct Losses {
    /// The latest turn that has completed, for each run of neighbouring slots.
    furthest: [(u64, u32); MAX_SLOTS / NEIGHBOURS],
    counts: Vec<u64>,
    /// Until when each rank's further losses belong to its last one.
    same_until: Vec<Nanos>,
}

impl Losses {
    pub fn new(workers: usize) -> Self {
        Self { furthest: [(0, 0); _], counts: vec![0; workers], same_until: vec![0; workers] }
    }

    /// Returns whether the round was held up by a loss.
    pub fn add(&mut self, round: &Round<'_>, pack: Pack, turn: (u64, u32), lanes: u64) -> bool {
        let furthest = &mut self.furthest[usize::from(round.last.slot) / NEIGHBOURS];
        let is_overtaken = *furthest > turn;
        *furthest = turn.max(*furthest);

        let mut is_lost = false;
        for (rank, &arrival) in round.arrivals.iter().enumerate() {
            // With one lane nothing overtakes, but a lost result is asked for again.
            let missed_result = lanes == 1 && round.asked_again >> rank & 1 == 1;
            if pack.is_late(arrival) && (is_overtaken || missed_result) {
                is_lost |= is_overtaken;
                self.counts[rank] += u64::from(arrival >= self.same_until[rank]);
                self.same_until[rank] = arrival + pack.tolerance;
            }
        }
        is_lost
    }

    pub fn counts(&self) -> &[u64] {
        &self.counts
    }
}
