//! Sets of one thread's blocks that may lack their results, and so must be sent in the next epoch.

use swml_proto::{Gap, Gaps};

/// A call's number, and a block's host and place as in a [`Gap`].
pub type BlockId = (u64, Option<u32>, u32);

/// All blocks from `from_call` on, and those of `earlier`, which may overlap and be in any order.
pub fn collect(from_call: u64, earlier: impl Iterator<Item = Gap>) -> Gaps {
    let mut earlier: Vec<_> =
        earlier.filter(|it| it.call < from_call && it.start < it.end).collect();
    earlier.sort_by_key(|gap| (gap.call, gap.host, gap.start));
    earlier.dedup_by(|next, last| {
        let touches = (next.call, next.host) == (last.call, last.host) && next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    Gaps { from_call, earlier }
}

/// The blocks that any host lacks.
pub fn union<'a>(hosts: impl Iterator<Item = &'a Gaps> + Clone) -> Gaps {
    let from_call = hosts.clone().map(|gaps| gaps.from_call).min().unwrap_or_default();
    collect(from_call, hosts.flat_map(|gaps| gaps.earlier.iter().copied()))
}

/// How many blocks `gap` has in common with `gaps`.
pub fn overlap(gaps: &Gaps, Gap { call, host, start, end }: Gap) -> usize {
    if call >= gaps.from_call {
        return (start..end).len();
    }
    let first =
        gaps.earlier.partition_point(|it| (it.call, it.host, it.end) <= (call, host, start));
    let near = gaps.earlier[first..]
        .iter()
        .take_while(|it| (it.call, it.host, it.start) < (call, host, end));
    near.map(|it| (it.start.max(start)..it.end.min(end)).len()).sum()
}

pub fn contains(gaps: &Gaps, (call, host, place): BlockId) -> bool {
    overlap(gaps, Gap { call, host, start: place, end: place + 1 }) > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_union_has_the_blocks_that_any_host_lacks_and_no_others() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut gap = || Gap {
                call: rng.u64(..4),
                host: rng.bool().then_some(1),
                start: rng.u32(..12),
                end: rng.u32(..12),
            };
            let hosts = [3, 4, 4].map(|from_call| (from_call, [gap(), gap(), gap(), gap()]));
            let each = hosts.map(|(from_call, gaps)| collect(from_call, gaps.into_iter()));
            let all = union(each.iter());
            let of_call = |call| (0..24).map(move |at| (call, (at >= 12).then_some(1), at % 12));
            for block @ (call, host, index) in (0..5).flat_map(of_call) {
                let has = |it: &Gap| {
                    (it.call, it.host) == (call, host) && (it.start..it.end).contains(&index)
                };
                let is_lacked = call >= 3 || hosts.iter().any(|(_, gaps)| gaps.iter().any(has));
                assert_eq!(contains(&all, block), is_lacked, "{block:?} in {all:?}");
            }
        }
    }
}
