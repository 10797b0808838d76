//! Calls whose buffers overlap, and the memory that they must leave if they ran one at a time.

use fastrand::Rng;

use super::scenario::Launch;

/// Each rank has one arena, and all of its calls are sums of `i32` within that.
pub struct Chain {
    /// Where each call's input and output begin, and its length, all in values.
    pub calls: Vec<([usize; 2], usize)>,
    /// Each rank's arena before the first call, and after the last.
    before: Vec<Vec<i32>>,
    after: Vec<Vec<i32>>,
}

impl Chain {
    pub fn random(launch: &Launch, rng: &mut Rng) -> Self {
        assert!(launch.workers % 2 == 1, "repeated sums of an even number of ranks wrap to 0");
        let longest = launch.call_len / 4;
        let arena = |_| (0..6 * longest).map(|_| rng.i32(..)).collect();
        let before: Vec<Vec<_>> = (0..launch.workers).map(arena).collect();
        let (mut calls, mut after, mut last) = (Vec::new(), before.clone(), 0);
        for _ in 0..launch.calls {
            let len = rng.usize(longest / 2..=longest);
            let from = if rng.bool() { last } else { rng.usize(..=5 * longest) };
            last = Some(rng.usize(..=5 * longest))
                .filter(|to| to.abs_diff(from) >= len)
                .unwrap_or(from);
            let sum = |at: usize| after.iter().fold(0, |sum, arena| arena[at].wrapping_add(sum));
            let sums: Vec<i32> = (from..from + len).map(sum).collect();
            after.iter_mut().for_each(|arena| arena[last..][..len].copy_from_slice(&sums));
            calls.push(([from, last], len));
        }
        Self { calls, before, after }
    }

    pub fn arena(&self, rank: usize) -> &[u8] {
        bytemuck::cast_slice(&self.before[rank])
    }

    /// Where a call's input and output begin, in bytes.
    pub fn offsets(&self, call: usize) -> [usize; 2] {
        self.calls[call].0.map(|start| 4 * start)
    }

    /// Later calls may be writing the arena, so only the last can be judged.
    pub fn check(&self, rank: usize, call: usize, arena: &[u8]) {
        let is_right = || arena == bytemuck::cast_slice::<_, u8>(&self.after[rank]);
        assert!(call + 1 < self.calls.len() || is_right(), "overlapping calls ran out of order");
    }
}
