//! A follower's side of the rings: it copies values in and results out, and its leader does the rest.

#![allow(unsafe_code)]

use std::{sync::Arc, time::Duration};

use swml_wire::native::Block;

use super::{
    Layout, Link,
    rings::{Counter::*, MISMATCHED, Rings, form_of},
};
use crate::{Activity, Error, Piece, Role, Statistics, membership::Agreement};

/// A follower that saw each of the leader's results would never sleep.
const FEEL_PULSE_EVERY: Duration = Duration::from_millis(50);
/// The controllers have this long to say why the leader has stopped.
const NEWS_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Follower {
    rings: Rings,
    /// Its place among the host's ranks, and the leader's rank in the job.
    rank: usize,
    leader: u32,
    /// The results that it has taken from each ring.
    taken: Vec<u64>,
    /// The pieces of which it has all results, and those that it has reported as finished.
    complete: u64,
    finished: u64,
    /// The leader's pulse, and when it was last seen to have changed.
    pulse: (u64, Duration),
    has_rank_left: bool,
    /// Since when it has known that its leader has stopped.
    abandoned_at: Option<Duration>,
    fractions: Vec<f32>,
}

impl Follower {
    pub(crate) fn new(layout: Layout, link: Box<dyn Link>, rank: usize, leader: u32) -> Self {
        let (taken, fractions) = (vec![0; layout.rings()], vec![0.0; layout.shares]);
        let (rings, (complete, finished, pulse, has_rank_left, abandoned_at)) =
            (Rings { layout, link }, Default::default());
        Self {
            rings,
            rank,
            leader,
            taken,
            complete,
            finished,
            pulse,
            has_rank_left,
            abandoned_at,
            fractions,
        }
    }

    fn take(&mut self, ring: usize, pieces: &mut [Piece]) {
        let (rings, done) = (&self.rings, self.rings.load(0, Done(ring)));
        for number in std::mem::replace(&mut self.taken[ring], done)..done {
            let Some(block) = rings.label(ring, number) else { continue };
            let piece = piece_of(block, pieces).expect("this rank has filled the cell");
            if piece.takes(block.index) {
                let (form, cell) = (form_of(block.operation.value_type), rings.cell(ring, number));
                // SAFETY: the cell is done, and gets no other result until this rank has filled it.
                let result = unsafe { rings.values(0, cell, piece.len_of(block.index, form)) };
                piece.write(block.index, form, result);
            }
        }
    }

    /// Fills cells up to `planned`, or to a call that this rank has not made. Returns whether any.
    fn fill(&mut self, ring: usize, planned: u64, pieces: &mut [Piece]) -> Result<bool, Error> {
        let first = self.rings.load(self.rank, Ready(ring));
        let mut number = first;
        while number < planned {
            if let Some(block) = self.rings.label(ring, number) {
                let is_oldest = pieces.first().is_some_and(|it| it.call as u32 == block.call);
                let Some(piece) = piece_of(block, pieces) else { break };
                let (ours, theirs) = (piece.operation(), block.operation);
                if ours != theirs && !is_oldest {
                    // The calls before it can still end well.
                    break;
                } else if ours != theirs {
                    let leader = self.leader;
                    tracing::error!("this rank asks for {ours}, and rank {leader} for {theirs}");
                    return Err(Error::Mismatch);
                }
                if piece.gives(block.index) {
                    let (form, cell) = (form_of(ours.value_type), self.rings.cell(ring, number));
                    let len = piece.len_of(block.index, form);
                    // SAFETY: a planned cell's last block is done, and the next is not sent until filled.
                    let values = unsafe { self.rings.values_mut(self.rank, cell, len) };
                    piece.copy_to(block.index, form, values);
                }
            }
            number += 1;
        }
        if number > first {
            self.rings.store(self.rank, Ready(ring), number);
        }
        Ok(number > first)
    }
}

fn piece_of(block: Block, pieces: &mut [Piece]) -> Option<&mut Piece> {
    let oldest = pieces.first()?.call as u32;
    let age = |call: u32| call.wrapping_sub(oldest);
    let index = pieces.binary_search_by_key(&age(block.call), |piece| age(piece.call as u32));
    pieces.get_mut(index.ok()?)
}

impl Role for Follower {
    fn poll(&mut self, pieces: &mut [Piece], now: Duration) -> Result<Activity, Error> {
        // These are read in the opposite order to the leader's writing.
        let [presence, complete, pulse] =
            [Presence, Finished, Pulse].map(|it| self.rings.load(0, it));
        let mut outcome = Ok(false);
        for ring in 0..self.taken.len() {
            let planned = self.rings.load(0, Ready(ring));
            self.take(ring, pieces);
            outcome = outcome.and_then(|any| Ok(self.fill(ring, planned, pieces)? || any));
        }
        // The rings of a new epoch count nothing until a piece has finished in them.
        self.complete = self.complete.max(complete);
        let has_filled = outcome?;
        if has_filled {
            self.rings.link.wake_others();
        }
        let is_waiting = self.complete - self.finished < pieces.len() as u64;
        if is_waiting && presence == MISMATCHED {
            return Err(Error::Mismatch);
        } else if is_waiting && presence != 0 && self.has_rank_left {
            return Err(Error::stalled(Duration::ZERO));
        } else if is_waiting
            && presence != 0
            && now >= *self.abandoned_at.get_or_insert(now) + NEWS_TIMEOUT
        {
            return Err(Error::JobEnded(format!(
                "rank {}, which sends for this host, has stopped: its own error says why",
                self.leader
            )));
        }
        let has_pulse = pulse != self.pulse.0 && now >= self.pulse.1 + FEEL_PULSE_EVERY;
        if has_pulse {
            self.pulse = (pulse, now);
        }
        Ok(if has_filled || has_pulse { Activity::Progress } else { Activity::Silence })
    }

    fn finished(&mut self, _: Option<&Piece>) -> bool {
        if self.finished == self.complete {
            return false;
        }
        self.finished += 1;
        for (ring, fraction) in self.fractions.iter_mut().enumerate() {
            *fraction = f32::from_bits(self.rings.load(0, Fraction(ring)) as u32);
        }
        true
    }

    fn resume(&mut self, agreement: &Arc<Agreement>, pieces: &mut [Piece]) -> Result<(), Error> {
        // The leader has halted, or there would be no new epoch.
        (0..self.taken.len()).for_each(|ring| self.take(ring, pieces));
        self.complete = self.complete.max(self.rings.load(0, Finished));
        let layout = agreement.layout();
        (self.taken, self.fractions) = (vec![0; layout.rings()], vec![0.0; layout.shares]);
        self.rings.renew(layout)
    }

    fn note_departure(&mut self, _: Duration) -> bool {
        self.has_rank_left = true;
        true
    }

    fn stop(&mut self, is_mismatch: bool) {
        self.rings.stop(self.rank, is_mismatch);
    }

    fn next_tick(&self) -> Option<Duration> {
        self.abandoned_at.map(|it| it + NEWS_TIMEOUT)
    }

    fn statistics(&self) -> Statistics {
        Statistics::default()
    }

    fn fractions(&self) -> &[f32] {
        &self.fractions
    }
}
