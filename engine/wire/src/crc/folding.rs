//! The CRC by carry-less multiplication, for vectors of any width.
//!
//! The state is a vector that leaves the same remainder as the message so far. A vector is *folded*
//! into a later one by multiplying each of its words with the remainder of a power of x. The odd
//! bytes come first and are folded by a shorter distance, so that there is no tail.

use bytemuck::{Pod, Zeroable, pod_read_unaligned};

use super::{BLOCK, Kernel, POLYNOMIAL, after_zeros, before_zeros};

const WIDEST: usize = 64;

/// The instructions for one width of vector.
pub trait Multiplier: Copy {
    type Vector: Pod;

    /// Multiplies each word with its factor, and adds both products of each 128 bits to `addend`.
    fn fold(self, words: Self::Vector, factors: Self::Vector, addend: Self::Vector)
    -> Self::Vector;
    /// Has `factors` in each 128 bits.
    fn repeat(self, factors: [u64; 2]) -> Self::Vector;
    /// The bits of `bytes` that `mask` has, with `first` added to the first four bytes.
    fn select(self, bytes: Self::Vector, mask: Self::Vector, first: u32) -> Self::Vector;
    /// Adds up the 128-bit parts, and returns bits 64 to 95 of `sum + (sum * a % x⁶⁴) * b`.
    fn barrett(self, parts: Self::Vector, a_and_b: [u64; 2]) -> u32;
}

/// The remainder of `x^(bits - 32)`, placed so that a product with it lines up with the message.
const fn power(bits: usize) -> u64 {
    (after_zeros(before_zeros(1 << 31, 32), bits) as u64) << 1
}

/// These move the two words of 128 bits on by as many bytes as their index.
static FOLD: [[u64; 2]; BLOCK + 1] = {
    let (mut factors, mut bytes) = ([[0; 2]; _], 0);
    while bytes < factors.len() {
        factors[bytes] = [power(8 * bytes + 64), power(8 * bytes)];
        bytes += 1;
    }
    factors
};

/// These move each word of the widest vector past its end, where their sum has 96 bits.
const FINISH: [u64; WIDEST / 8] = {
    let (mut factors, mut word) = ([0; _], 0);
    while word < factors.len() {
        factors[word] = power(64 * (factors.len() - word));
        word += 1;
    }
    factors
};

/// The polynomial, and the quotient of x⁹⁵ and that, for Barrett's reduction.
const DIVISOR: u64 = (POLYNOMIAL as u64) << 1 | 1;
const QUOTIENT: u64 = {
    let (mut quotient, mut rest, mut bit) = (0, 1, 0);
    while bit < 64 {
        quotient |= (rest & 1) << bit;
        rest = (rest ^ if rest & 1 == 0 { 0 } else { DIVISOR }) >> 1;
        bit += 1;
    }
    quotient
};

/// A window on this is a mask for any number of first bytes.
static ONES_THEN_ZEROS: [[u8; WIDEST]; 2] = [[!0; _], [0; _]];

/// The [`Kernel`] for a [`Multiplier`].
#[derive(Clone, Copy)]
pub struct Folding<M>(pub M);

impl<M: Multiplier> Folding<M> {
    const WIDTH: usize = size_of::<M::Vector>();

    #[inline(always)]
    fn vector(bytes: &[u8], start: usize) -> M::Vector {
        pod_read_unaligned(&bytes[start..][..Self::WIDTH])
    }

    #[inline(always)]
    fn fold(self, words: M::Vector, distance: usize, later: M::Vector) -> M::Vector {
        self.0.fold(words, self.0.repeat(FOLD[distance]), later)
    }
}

impl<M: Multiplier> Kernel for Folding<M> {
    type State = M::Vector;
    const SHORTEST: usize = Self::WIDTH;

    #[inline(always)]
    fn begin(self, crc: u32, bytes: &[u8]) -> M::Vector {
        let odd = bytes.len() % Self::WIDTH;
        let mask = Self::vector(ONES_THEN_ZEROS.as_flattened(), WIDEST - odd);
        let first = self.0.select(Self::vector(bytes, 0), mask, !crc);
        let mut state = self.fold(first, odd, Self::vector(bytes, odd));
        for next in bytes[odd + Self::WIDTH..].chunks_exact(Self::WIDTH) {
            state = self.fold(state, Self::WIDTH, Self::vector(next, 0));
        }
        state
    }

    /// Each vector is folded straight into the last, so that no product waits for another.
    #[inline(always)]
    fn absorb(self, state: M::Vector, block: &[u8; BLOCK]) -> M::Vector {
        let last = BLOCK - Self::WIDTH;
        let mut sum = Self::vector(block, last);
        for start in (0..last).step_by(Self::WIDTH) {
            sum = self.fold(Self::vector(block, start), last - start, sum);
        }
        self.fold(state, BLOCK, sum)
    }

    #[inline(always)]
    fn finish(self, state: M::Vector) -> u32 {
        let factors = Self::vector(bytemuck::bytes_of(&FINISH), WIDEST - Self::WIDTH);
        !self.0.barrett(self.0.fold(state, factors, Zeroable::zeroed()), [QUOTIENT, DIVISOR])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crc::tests::check_kernel;

    /// It stands in for the instructions of any CPU.
    #[derive(Clone, Copy)]
    struct BitByBit<const PARTS: usize>;

    impl<const PARTS: usize> Multiplier for BitByBit<PARTS> {
        type Vector = [u128; PARTS];

        fn fold(self, a: Self::Vector, b: Self::Vector, addend: Self::Vector) -> Self::Vector {
            let half = |at: usize, by| product((a[at] >> by) as u64, (b[at] >> by) as u64);
            std::array::from_fn(|at| half(at, 0) ^ half(at, 64) ^ addend[at])
        }

        fn repeat(self, factors: [u64; 2]) -> Self::Vector {
            [bytemuck::cast(factors); PARTS]
        }

        fn select(self, bytes: Self::Vector, mask: Self::Vector, first: u32) -> Self::Vector {
            std::array::from_fn(|at| bytes[at] & mask[at] ^ if at == 0 { first.into() } else { 0 })
        }

        fn barrett(self, parts: Self::Vector, [a, b]: [u64; 2]) -> u32 {
            let sum = parts.into_iter().fold(0, |sum, part| sum ^ part);
            ((sum ^ product(product(sum as u64, a) as u64, b)) >> 64) as u32
        }
    }

    fn product(a: u64, b: u64) -> u128 {
        (0..64).filter(|bit| b >> bit & 1 == 1).fold(0, |sum, bit| sum ^ u128::from(a) << bit)
    }

    #[test]
    fn vectors_of_256_and_512_bits_give_the_crc_on_any_cpu() {
        check_kernel(Folding(BitByBit::<2>));
        check_kernel(Folding(BitByBit::<4>));
    }
}
