//! Every order in which one slot can see its ranks' packets, for a few rounds. The network loses
//! and repeats them without limit, and any packet that was ever sent can arrive at any time.

use std::collections::HashSet;

use swml_wire::native::{self, Op, Operation, ValueType};

use super::*;

const ROUNDS: u8 = 4;
/// A new epoch begins with this round, if the ranks have not used the one before.
const FIRST_ROUND: u8 = 3;
const LAYOUT: Layout = Layout { payload: native::MIN_PAYLOAD, slots: 1 };
/// Even a sum in `f64` loses a small value that it adds to this.
const LARGE: f32 = (1_u64 << 60) as f32;

/// The pattern of each round. Between them, these have every pattern after every other.
type Patterns = [Pattern; ROUNDS as usize];
const ALLREDUCES: Patterns = [Pattern::Allreduce; _];
const MIXTURES: [Patterns; 3] = {
    let (all, scatter, gather) =
        (Pattern::Allreduce, Pattern::ReduceScatter(4), Pattern::AllGather(4));
    [[scatter, scatter, gather, all], [gather, gather, scatter, all], [all, gather, all, scatter]]
};

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Rank {
    /// The round whose result it waits for.
    round: u8,
    /// That result has been sent to it. It may take it at any later time, or never.
    is_answered: bool,
    /// The last round that it sent before a new epoch.
    halted_in: Option<u8>,
}

/// The ranks, and the packets that changed the slot, which can be played again to get it back.
#[derive(Clone)]
struct World {
    ranks: Vec<Rank>,
    history: Vec<(u8, u8)>,
}

/// The first value has a bit for each packet, so that a sum shows what went into it. In the others
/// two ranks cancel, and what is left of the rest depends on the order. Rounds differ in length.
fn values(rank: u8, round: u8) -> Vec<f32> {
    let ordered = (0..4).map(|turn| [LARGE, 1.0, -LARGE, 3.0][usize::from((rank + turn) % 4)]);
    let bit = (1 << (rank * ROUNDS + round)) as f32;
    [bit].into_iter().chain(ordered).take(5 - usize::from(round % 2)).collect()
}

fn sum_in_order(ranks: impl Iterator<Item = u8> + Clone, round: u8) -> Vec<u8> {
    let column = |at: usize| ranks.clone().map(move |rank| f64::from(values(rank, round)[at]));
    let sums = (0..values(0, round).len()).map(|at| column(at).sum::<f64>() as f32);
    sums.flat_map(f32::to_le_bytes).collect()
}

struct Search {
    slots: NativeSlots,
    patterns: Patterns,
    /// The rank that makes another call, and in which round.
    dissent: Option<(u8, u8)>,
}

impl Search {
    fn owner(&self, round: u8) -> Option<u8> {
        self.patterns[usize::from(round)].has_owners().then_some(round % self.slots.workers)
    }

    fn contribute(&mut self, rank: u8, round: u8) -> Verdict {
        let values = values(rank, round);
        let sum = Operation::allreduce(ValueType::F32, Op::Sum, values.len() as u64);
        let pattern = self.patterns[usize::from(round)];
        let operation = match pattern {
            _ if self.dissent != Some((rank, round)) => Operation { pattern, ..sum },
            Pattern::Allreduce => Operation { op: Op::Max, ..sum },
            Pattern::ReduceScatter(ranks) => {
                Operation { pattern: Pattern::AllGather(ranks), ..sum }
            }
            Pattern::AllGather(ranks) => {
                Operation { pattern: Pattern::ReduceScatter(ranks), ..sum }
            }
        };
        let (block, is_owner) =
            (Block { call: round.into(), index: 0, operation }, self.owner(round) == Some(rank));
        let (kind, body) = match operation.pattern.sends_values(is_owner) {
            true => (Kind::Data, bytemuck::cast_slice(&values)),
            false => (Kind::Request, &[][..]),
        };
        let header =
            Header { kind, rank, is_owner, round: round.into(), block, ..Header::default() };
        self.slots.contribute(&header, body, 0)
    }

    fn restore(&mut self, world: &World) {
        self.slots.slots[0] = Slot::default();
        (self.slots.rooms.free, self.slots.results.spare) = (vec![0], 1);
        self.slots.rooms.bytes.fill(0);
        self.slots.results.bytes.fill(0);
        for &(rank, round) in &world.history {
            self.contribute(rank, round);
        }
    }

    /// All that decides what the slot does next. Stale values are part of it.
    fn snapshot(&self) -> (String, Vec<u8>) {
        let NativeSlots { slots, rooms, results, .. } = &self.slots;
        (
            format!("{:?}", Slot { resends: 0, ..slots[0] }),
            [&rooms.bytes[..], &results.bytes].concat(),
        )
    }

    /// Returns `None` if the packet changes nothing.
    fn deliver(&mut self, world: &World, rank: u8, round: u8) -> Option<World> {
        let (workers, before) = (self.slots.workers, self.snapshot());
        let state = self.slots.state(0, round.into(), rank);
        let verdict = self.contribute(rank, round);
        let is_foreseen = match verdict {
            Verdict::Added | Verdict::Completed => state == RoundState::Missing,
            Verdict::Repeated => state == RoundState::Waiting,
            Verdict::Resent | Verdict::LateDuplicate => state == RoundState::Complete,
            Verdict::CallMismatch => self.dissent.is_some() && state != RoundState::Complete,
            _ => false,
        };
        assert!(is_foreseen, "{verdict:?} after a status of {state:?}");

        let mut next = world.clone();
        if let Some(ranks) = crate::aggregate::recipients(verdict, rank, workers) {
            let (header, sums) = Header::parse(self.slots.result(0)).unwrap();
            assert!(native::is_intact(self.slots.result(0)) && header.round == round.into());
            let (pattern, owner) = (self.patterns[usize::from(round)], self.owner(round));
            let givers = (0..workers).filter(|&it| pattern.sends_values(owner == Some(it)));
            assert_eq!(sums, sum_in_order(givers, round), "after {:?}", world.history);
            assert_eq!(self.slots.result_owner(0), owner.map(|owner| (pattern, owner)));
            let waiting = next.ranks[ranks].iter_mut().filter(|rank| rank.round == round);
            waiting.for_each(|rank| rank.is_answered = true);
        }
        if self.snapshot() != before {
            next.history.push((rank, round));
        } else if next.ranks == world.ranks {
            return None;
        }
        Some(next)
    }
}

/// Visits every reachable state, and returns the rounds that ranks are in where nothing can change.
fn explore(
    workers: u8,
    patterns: Patterns,
    dissent: Option<(u8, u8)>,
    may_skip: bool,
) -> HashSet<u8> {
    let mut search =
        Search { slots: NativeSlots::new(LAYOUT, workers).unwrap(), patterns, dissent };
    let mut open = vec![World { ranks: vec![Rank::default(); workers.into()], history: vec![] }];
    let (mut seen, mut last_rounds) = (HashSet::new(), HashSet::new());
    while let Some(world) = open.pop() {
        search.restore(&world);
        if !seen.insert((world.ranks.clone(), search.snapshot())) {
            continue;
        }
        let others = open.len();
        for (rank, &Rank { round, is_answered, halted_in }) in (0..).zip(&world.ranks) {
            let is_sent = |&it: &u8| it >= FIRST_ROUND || halted_in.is_none_or(|last| it <= last);
            for round in (0..=round.min(ROUNDS - 1)).filter(is_sent) {
                search.restore(&world);
                open.extend(search.deliver(&world, rank, round));
            }
            if is_answered {
                let next = open.push_mut(world.clone());
                next.ranks[usize::from(rank)] =
                    Rank { round: round + 1, is_answered: false, halted_in };
            }
        }
        if may_skip && world.ranks.iter().all(|rank| rank.round + 1 < FIRST_ROUND) {
            for rank in &mut open.push_mut(world.clone()).ranks {
                *rank =
                    Rank { round: FIRST_ROUND, is_answered: false, halted_in: Some(rank.round) };
            }
        }
        if open.len() == others {
            last_rounds.extend(world.ranks.iter().map(|rank| rank.round));
            assert_eq!(search.slots.disagreement(0).is_some(), dissent.is_some());
        }
    }
    last_rounds
}

#[test]
fn the_values_have_a_sum_that_depends_on_the_order() {
    assert_ne!(sum_in_order(0..3, 0), sum_in_order([0, 2, 1].into_iter(), 0));
    assert_ne!(sum_in_order(0..3, 1), sum_in_order([2, 0, 1].into_iter(), 1));
}

#[test]
fn every_order_of_arrival_gives_the_sum_in_rank_order_and_none_is_stuck() {
    for workers in 1..=4 {
        assert_eq!(explore(workers, ALLREDUCES, None, false), [ROUNDS].into());
    }
}

#[test]
fn a_new_epoch_at_any_point_gets_nothing_from_the_one_before() {
    for workers in 1..=3 {
        assert_eq!(explore(workers, ALLREDUCES, None, true), [ROUNDS].into());
    }
}

#[test]
fn no_order_of_arrival_gets_past_a_round_in_which_ranks_differ() {
    for (workers, rank, round) in [(2, 0, 0), (2, 1, 3), (3, 0, 1), (3, 1, 2), (3, 2, 1)] {
        assert_eq!(explore(workers, ALLREDUCES, Some((rank, round)), false), [round].into());
    }
}

#[test]
fn all_of_that_holds_for_blocks_with_owners_among_others() {
    for (patterns, workers) in
        MIXTURES.into_iter().flat_map(|it| (1..=3).map(move |workers| (it, workers)))
    {
        assert_eq!(explore(workers, patterns, None, true), [ROUNDS].into());
        for round in (0..ROUNDS).filter(|_| workers > 1) {
            assert_eq!(explore(workers, patterns, Some((1, round)), false), [round].into());
        }
    }
}
