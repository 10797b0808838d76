//! Jobs whose workers have promised nothing, against the same job on a switch like the Tofino.

mod roce;
mod udp;

use fastrand::Rng;
use swml_switch::{JobSpec, MemberSpec, Nanos, Verdict};

use crate::rig::Rig;

const RANKS: u8 = 3;
const MILLISECOND: Nanos = 1_000_000;

/// A request, and what the Tofino does with it.
struct Exchange {
    rank: u8,
    /// Its slot or its queue pair.
    channel: usize,
    /// From here on, the rank's earlier packets on this channel are late.
    supersedes: bool,
    frame: Vec<u8>,
    outcome: (Verdict, Vec<Vec<u8>>),
}

/// A job as the daemon starts it by default, on two cores.
struct Job {
    spec: JobSpec,
    rig: Rig,
}

impl Job {
    fn new(mut spec: JobSpec, members: &[MemberSpec]) -> Self {
        (spec.filters_late, spec.filters_stale) = (true, true);
        Self { rig: Rig::new(2, &spec, members), spec }
    }

    fn safe_ranks(&self) -> Vec<u8> {
        (0..self.spec.workers).filter(|&rank| self.spec.is_reorder_safe(rank)).collect()
    }

    /// Each request must get what it got from the Tofino, although copies of what the ranks in
    /// `copied` sent among the `reach` requests before come late between them.
    #[track_caller]
    fn replay(&mut self, trace: &[Exchange], copied: &[u8], reach: usize, seed: u64) {
        let (mut random, mut copies) = (Rng::with_seed(seed), 0);
        for (at, exchange) in trace.iter().enumerate() {
            let outcome = self.rig.send(&exchange.frame);
            assert_eq!(outcome, exchange.outcome, "seed {seed}, request {at}");
            while random.bool() {
                let [old, since @ ..] = &trace[random.usize(at.saturating_sub(reach)..=at)..=at]
                else {
                    unreachable!("the range is not empty")
                };
                let supersedes = |new: &Exchange| {
                    new.supersedes && (new.rank, new.channel) == (old.rank, old.channel)
                };
                if copied.contains(&old.rank) && since.iter().any(supersedes) {
                    let (verdict, _) = self.rig.send(&old.frame);
                    assert!(verdict.is_drop(), "seed {seed}, after request {at}: {verdict:?}");
                    copies += 1;
                }
            }
        }
        assert_eq!(copies > 0, !copied.is_empty());
    }

    /// Sends `frame` every 10 ms from `start` on, and returns after how many it is taken.
    fn insist(&mut self, frame: &[u8], start: u64, milliseconds: u64) -> Option<u64> {
        (0..=milliseconds).step_by(10).find(|passed| {
            self.rig.0.iter_mut().for_each(|core| core.set_time((start + passed) * MILLISECOND));
            self.rig.send(frame).0 != Verdict::LateDuplicate
        })
    }
}

/// A number that depends only on `key`.
fn noise(key: impl std::hash::Hash) -> u32 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::new().hash_one(key) as u32
}
