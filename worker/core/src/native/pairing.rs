//! Foresees which reduce-scatters and all-gathers will run beside one of the other kind.
//!
//! Only those gain from daemons. Whether they do overlap differs from host to host, and all must
//! cut a call alike. So this goes by the order of the calls, which is the same everywhere.

use std::mem::take;

/// A *streak* is consecutive calls of one kind.
#[derive(Debug, Default)]
pub struct Pairing {
    is_gather: bool,
    /// The blocks of the present streak, and of the one before.
    streak: u64,
    before: u64,
}

impl Pairing {
    /// Takes the next call, and returns whether the streak before has blocks left to match it.
    pub fn pairs(&mut self, is_gather: bool, blocks: u64) -> bool {
        if is_gather != self.is_gather {
            (self.is_gather, self.before) = (is_gather, take(&mut self.streak));
        }
        let is_paired = self.streak < self.before;
        self.streak += blocks;
        is_paired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_calls_of_a_backward_pass_pair_and_most_of_a_forward_pass_do_not() {
        let mut pairing = Pairing::default();
        let mut step = || {
            "ggggrgrgrr"
                .chars()
                .map(|it| pairing.pairs(it == 'g', 9))
                .map(u8::from)
                .collect::<Vec<_>>()
        };
        assert_eq!(step(), [0, 0, 0, 0, 1, 1, 1, 1, 1, 0]);
        assert_eq!(step(), [1, 1, 0, 0, 1, 1, 1, 1, 1, 0]);
    }
}
