//! Every order in which one slot can see its workers' packets, for a few rounds.

use std::collections::HashSet;

use super::*;

const ROUNDS: u8 = 5;
const LEN: usize = PayloadSize::MIN.bytes();

/// Both networks lose and repeat packets without limit.
#[derive(Clone, Copy, PartialEq)]
enum Network {
    InOrder,
    Reordering,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Worker {
    /// The round whose result it waits for.
    round: u8,
    /// The oldest of its packets that can still arrive.
    oldest: u8,
    /// That result has been sent to it. It may take it at any later time, or never.
    is_answered: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct World {
    workers: Vec<Worker>,
    sets: [u8; size_of::<[Set; 2]>()],
    sums: [[u8; 4]; 2],
}

#[derive(Debug, PartialEq)]
enum Failure {
    WrongSum,
    Deadlock,
}

/// Two bits for each packet, so that a sum shows what went into it and how often.
fn value(rank: u8, round: u8) -> u32 {
    1 << (2 * (rank * ROUNDS + round))
}

struct Search {
    slots: Slots,
    network: Network,
    is_reorder_safe: bool,
}

impl Search {
    fn deliver(&mut self, world: &World, rank: u8, round: u8) -> Result<World, Failure> {
        let slots = &mut self.slots;
        slots.sets[0] = bytemuck::pod_read_unaligned(&world.sets);
        (0..2).for_each(|set| slots.values[set * LEN..][..4].copy_from_slice(&world.sums[set]));

        let mut values = [0; LEN];
        values[..4].copy_from_slice(&value(rank, round).to_be_bytes());
        let packet = Contribution {
            rank,
            slot: 0,
            set: round % 2,
            round: self.is_reorder_safe.then_some(Round { call: 1, tsi: round.into() }),
            position: Position::ONLY,
            exponents: [0; 2],
            values: &values,
        };
        let verdict = slots.contribute(&packet, 0);

        let mut next = world.clone();
        if self.network == Network::InOrder {
            next.workers[usize::from(rank)].oldest = round;
        }
        if let Some(ranks) = crate::aggregate::recipients(verdict, rank, slots.workers) {
            let expected: u32 = (0..slots.workers).map(|rank| value(rank, round)).sum();
            for worker in next.workers[ranks].iter_mut().filter(|worker| worker.round == round) {
                if slots.result(&packet).1[..4] != expected.to_be_bytes() {
                    return Err(Failure::WrongSum);
                }
                worker.is_answered = true;
            }
        }
        let sets = slots.sets[0].map(|set| Set { completions: 0, resends: 0, ..set });
        next.sets.copy_from_slice(bytemuck::bytes_of(&sets));
        (0..2).for_each(|set| next.sums[set].copy_from_slice(&slots.values[set * LEN..][..4]));
        Ok(next)
    }

    fn successors(&mut self, world: &World) -> Result<Vec<World>, Failure> {
        let mut all = Vec::new();
        for (rank, worker) in (0..).zip(&world.workers) {
            for round in worker.oldest..=worker.round.min(ROUNDS - 1) {
                all.push(self.deliver(world, rank, round)?);
            }
            if worker.is_answered {
                let mut next = world.clone();
                next.workers[usize::from(rank)] =
                    Worker { round: worker.round + 1, is_answered: false, ..*worker };
                all.push(next);
            }
        }
        Ok(all)
    }
}

/// Visits every reachable state, and returns whether the workers finish in one of them.
fn explore(workers: u8, network: Network, is_reorder_safe: bool) -> Result<bool, Failure> {
    let slots = Slots::new(1, PayloadSize::MIN, workers).unwrap();
    let mut search = Search { slots, network, is_reorder_safe };
    let start =
        World { workers: vec![Worker::default(); workers.into()], sets: [0; _], sums: [[0; 4]; 2] };
    let (mut seen, mut open) = (HashSet::from([start.clone()]), vec![start]);
    let (mut has_finished, mut is_stuck) = (false, false);
    while let Some(world) = open.pop() {
        let successors = search.successors(&world)?;
        let is_finished = world.workers.iter().all(|worker| worker.round == ROUNDS);
        has_finished |= is_finished;
        is_stuck |= !is_finished && successors.iter().all(|next| *next == world);
        open.extend(successors.into_iter().filter(|next| seen.insert(next.clone())));
    }
    if is_stuck { Err(Failure::Deadlock) } else { Ok(has_finished) }
}

#[test]
fn without_reordering_no_state_has_a_wrong_sum_or_is_stuck() {
    for workers in 1..=3 {
        assert_eq!(explore(workers, Network::InOrder, false), Ok(true));
    }
}

#[test]
fn a_reorder_safe_slot_survives_any_order() {
    for workers in 1..=3 {
        assert_eq!(explore(workers, Network::Reordering, true), Ok(true));
    }
}

#[test]
fn the_search_finds_the_wrong_sum_that_reordering_causes_otherwise() {
    for workers in 2..=3 {
        assert_eq!(explore(workers, Network::Reordering, false), Err(Failure::WrongSum));
    }
}
