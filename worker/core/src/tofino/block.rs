//! What a channel sends in each round of a call, and what the result means. [`super`] defines blocks,
//! channels and rounds.
//!
//! The switch adds a block's 32-bit words over all ranks. It also takes the maximum of each of two
//! signed bytes in the header, *e0* and *e1*.
//!
//! # Rounds
//!
//! A block of integers takes one round, [`Step::Sum`]. A block of floats is scaled to integers, and
//! all ranks must use the same scale, so they need its largest exponent before they send it. Each
//! round therefore carries in e0 the exponent of the block that the channel sends *next*, and a
//! channel opens with a round that carries nothing else:
//!
//! ```text
//! step     Announce    Sum           Sum           Sum
//! words    zeros       block A       block B       block C
//! e0       exponent A  exponent B    exponent C    (free)
//! ```
//!
//! If any rank has NaN, infinity or a huge value in a block, e0 comes back as [`UNUSUAL`], and all
//! ranks put a [`Step::Classify`] round before that block's sum. It settles the elements that are
//! not finite, and agrees on the exponent of the rest.
//!
//! # Ranks in different calls
//!
//! The switch adds whatever it is given. So the spare bits carry a fingerprint of the call's length
//! and number and a mark of its type, which come back unchanged only if the ranks agree:
//!
//! - e1 has a check byte. If two ranks differ, the one with the lower byte gets back the other's.
//! - e0, when it is free, has the complement, which shows the difference to the other rank too.
//! - The last word of padding, if there is any, has 32 bits of the fingerprint, whose sum is known.
//!
//! An empty call takes a round too, or its rank would go on to add its next call to the others'
//! current one. Its [`Step::Empty`] leaves nothing to chance:
//!
//! - Its e0 is below any other round's, so it comes back only if every rank's call is empty.
//! - Its e1 is above the check byte of any integers.
//! - Its words are not zero, as those of [`Step::Announce`] must be.

use std::ops::Range;

use super::{
    Plan,
    convert::{self, Word},
};
use crate::Error;

/// The value of e0 which says that the block has a magnitude of 2^126 or more, or a value that is
/// not finite.
const UNUSUAL: i8 = i8::MAX;
/// Exponents run from -126 to 128. [`Step::Classify`] subtracts this, so that all of them fit in e0.
const WIDE_BIAS: i32 = 2;
/// The check byte of an empty call. Its complement is below every exponent.
const EMPTY_CHECK: i8 = i8::MAX;

/// The slice of a call.
pub enum Values<'a> {
    Integers(&'a mut [i32]),
    Floats(&'a mut [f32]),
}

/// What a channel sends for its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It sends zeros, to agree on the exponent of the channel's first block of floats.
    Announce,
    /// It sends a word for each value that says whether it is infinite or NaN, and the exponent of
    /// the finite ones.
    Classify,
    /// It sends the values, floats scaled by `exponent`, and the exponent of the next block of
    /// floats.
    Sum { exponent: i32 },
    /// It sends a mark of the type, as the only round of a call without values.
    Empty,
}

/// Where a channel is in a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    block: usize,
    step: Step,
}

/// How one call is cut into blocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    workers: usize,
    len: usize,
    block_len: usize,
    pub blocks: usize,
    /// The channels in use.
    pub channels: usize,
    is_float: bool,
    fingerprint: u64,
}

impl Layout {
    pub fn new(plan: Plan, values: &Values, call: u64) -> Self {
        let (len, is_float) = match values {
            Values::Integers(values) => (values.len(), false),
            Values::Floats(values) => (values.len(), true),
        };
        let block_len = plan.block_bytes() / size_of::<Word>();
        let blocks = len.div_ceil(block_len).max(1);
        let fingerprint =
            [len, block_len, plan.channels].iter().fold(call, |hash, &n| mix(hash) ^ n as u64);
        let (workers, channels) = (plan.workers, plan.channels.min(blocks));
        Self { workers, len, block_len, blocks, channels, is_float, fingerprint: mix(fingerprint) }
    }

    /// Returns the first round of `channel`.
    pub fn start(&self, channel: usize) -> Position {
        let step = match (self.len, self.is_float) {
            (0, _) => Step::Empty,
            (_, true) => Step::Announce,
            (_, false) => Step::Sum { exponent: 0 },
        };
        Position { block: channel, step }
    }

    /// Returns e0 and e1 for the request at `at`.
    pub fn exponents(&self, at: Position, values: &Values) -> [i8; 2] {
        let check = self.check_byte(at);
        let e0 = match (values, self.announced(at)) {
            (Values::Floats(values), Some(block)) => {
                let values = &values[self.range(block)];
                match at.step {
                    Step::Classify => (convert::finite_exponent(values) - WIDE_BIAS) as i8,
                    _ => convert::exponent(values).min(UNUSUAL.into()) as i8,
                }
            }
            _ => !check,
        };
        [e0, check]
    }

    /// Fills `bytes` with the part of the block that starts `offset` values into it.
    pub fn write(&self, at: Position, values: &Values, offset: usize, bytes: &mut [u8]) {
        let (words, _) = bytes.as_chunks_mut();
        let block = self.range(at.block);
        let start = block.end.min(block.start + offset);
        let range = start..block.end.min(start + words.len());
        let ends_block = offset + words.len() == self.block_len;
        let (words, padding) = words.split_at_mut(range.len());
        match (values, at.step) {
            (_, Step::Empty) => return padding.fill(self.empty_mark().to_be_bytes()),
            (Values::Integers(values), _) => convert::write_integers(&values[range], words),
            (Values::Floats(_), Step::Announce) => words.fill([0; 4]),
            (Values::Floats(values), Step::Classify) => convert::write_marks(&values[range], words),
            (Values::Floats(values), Step::Sum { exponent }) => {
                let scale = convert::scale(self.workers, exponent);
                convert::write_floats(&values[range], scale, words);
            }
        }
        padding.fill([0; 4]);
        if let Some(last) = padding.last_mut().filter(|_| ends_block) {
            *last = (self.fingerprint as u32).to_be_bytes();
        }
    }

    /// Takes in the switch's result for a whole block, and returns what the channel does next.
    pub fn read(
        &self,
        at: Position,
        exponents: [i8; 2],
        bytes: &[u8],
        values: &mut Values,
    ) -> Result<Option<Position>, Error> {
        let (words, _) = bytes.as_chunks();
        let range = self.range(at.block);
        let [e0, e1] = exponents;
        let sum_of = |word: u32| word.wrapping_mul(self.workers as u32).to_be_bytes();
        let padding =
            if at.step == Step::Empty { self.empty_mark() } else { self.fingerprint as u32 };
        if e1 != self.check_byte(at)
            || (self.announced(at).is_none() && e0 != !e1)
            || words[range.len()..].last().is_some_and(|last| *last != sum_of(padding))
            || (at.step == Step::Announce && words[0] != [0; 4])
        {
            return Err(Error::Mismatch);
        }

        let mut step =
            if e0 == UNUSUAL { Step::Classify } else { Step::Sum { exponent: e0.into() } };
        match (values, at.step) {
            (_, Step::Empty) => {}
            (Values::Integers(values), _) => {
                convert::read_integers(words, &mut values[range]);
                step = at.step;
            }
            (Values::Floats(_), Step::Announce) => {}
            (Values::Floats(values), Step::Classify) => {
                convert::read_marks(words, &mut values[range]);
                step = Step::Sum { exponent: i32::from(e0) + WIDE_BIAS };
            }
            (Values::Floats(values), Step::Sum { exponent }) => {
                let scale = convert::scale(self.workers, exponent);
                convert::read_floats(words, scale, &mut values[range]);
            }
        }
        Ok(self.following(at).map(|block| Position { block, step }))
    }

    fn range(&self, block: usize) -> Range<usize> {
        block * self.block_len..self.len.min((block + 1) * self.block_len)
    }

    /// The block of the channel's next round.
    fn following(&self, at: Position) -> Option<usize> {
        match at.step {
            Step::Announce | Step::Classify => Some(at.block),
            Step::Sum { .. } => Some(at.block + self.channels).filter(|&block| block < self.blocks),
            Step::Empty => None,
        }
    }

    /// The block whose exponent e0 carries.
    fn announced(&self, at: Position) -> Option<usize> {
        self.following(at).filter(|_| self.is_float)
    }

    /// Every word of an empty call. No sum of these is zero.
    fn empty_mark(&self) -> u32 {
        1 + u32::from(self.is_float)
    }

    /// Returns e1. It varies with the block, so that a longer call has more chances to show a
    /// mismatch. It always differs between the types, and between a call with padding and one
    /// without.
    fn check_byte(&self, at: Position) -> i8 {
        if at.step == Step::Empty {
            return EMPTY_CHECK;
        }
        let hash = mix(self.fingerprint ^ at.block as u64);
        // As `i8`, floats get 64 to 127 and integers -128 to 63. The low bit says if there is padding.
        let even = if self.is_float { 64 + hash % 32 * 2 } else { 128 + hash % 96 * 2 };
        even as i8 | i8::from(self.blocks * self.block_len != self.len)
    }
}

/// SplitMix64's step, written out because every build of every rank must compute the same.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}
