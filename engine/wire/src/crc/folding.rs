//! The CRC by carry-less multiplication, for vectors of any width.
//!
//! The state is `N` vectors that leave the same remainder as the message so far. It is *folded* into
//! the next vectors by multiplying each of its words with the remainder of a power of x. The odd
//! bytes come first and are folded by a shorter distance, so that there is no tail.

use std::ops::BitXor;

use bytemuck::{Pod, pod_read_unaligned};

use super::{BLOCK, Kernel, POLYNOMIAL, after_zeros, before_zeros};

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
    /// The product of two words.
    fn product(self, a: u64, b: u64) -> u128;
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

/// These move each word of a block past its end, where their sum has 96 bits.
const FINISH: [u64; BLOCK / 8] = {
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
static ONES_THEN_ZEROS: [[u8; BLOCK]; 2] = [[!0; _], [0; _]];

/// A lone message needs several vectors to keep the multiplier busy. Messages side by side need one.
#[derive(Clone, Copy)]
pub struct Folding<M, const N: usize>(pub M);

impl<M: Multiplier, const N: usize> Folding<M, N> {
    const VECTOR: usize = size_of::<M::Vector>();

    #[inline(always)]
    fn vector(bytes: &[u8], index: usize) -> M::Vector {
        pod_read_unaligned(&bytes[index * Self::VECTOR..][..Self::VECTOR])
    }

    #[inline(always)]
    fn fold(self, state: &mut [M::Vector; N], distance: usize, next: &[u8]) {
        let factors = self.0.repeat(FOLD[distance]);
        for (at, words) in state.iter_mut().enumerate() {
            *words = self.0.fold(*words, factors, Self::vector(next, at));
        }
    }

    /// As [`Kernel::begin`]. With `COPIES`, it also fills `copy`, which is as long as `bytes`.
    #[inline(always)]
    pub fn read<const COPIES: bool>(
        self,
        crc: u32,
        bytes: &[u8],
        copy: &mut [u8],
    ) -> [M::Vector; N] {
        let (width, odd) = (Self::SHORTEST, bytes.len() % Self::SHORTEST);
        assert!(bytes.len() >= width && (!COPIES || copy.len() == bytes.len()));
        let mask = &ONES_THEN_ZEROS.as_flattened()[BLOCK - odd..];
        let mut state = [bytemuck::Zeroable::zeroed(); N];
        for (at, words) in state.iter_mut().enumerate() {
            let first = if at == 0 { !crc } else { 0 };
            *words = self.0.select(Self::vector(bytes, at), Self::vector(mask, at), first);
        }
        self.fold(&mut state, odd, &bytes[odd..]);
        let rest = bytes[odd + width..].chunks_exact(width);
        if COPIES {
            copy[..width].copy_from_slice(&bytes[..width]);
            copy[odd..][..width].copy_from_slice(&bytes[odd..][..width]);
            for (next, room) in rest.zip(copy[odd + width..].chunks_exact_mut(width)) {
                self.fold(&mut state, width, next);
                room.copy_from_slice(next);
            }
        } else {
            for next in rest {
                self.fold(&mut state, width, next);
            }
        }
        state
    }
}

impl<M: Multiplier, const N: usize> Kernel for Folding<M, N> {
    type State = [M::Vector; N];
    const SHORTEST: usize = N * Self::VECTOR;

    #[inline(always)]
    fn begin(self, crc: u32, bytes: &[u8]) -> Self::State {
        self.read::<false>(crc, bytes, &mut [])
    }

    #[inline(always)]
    fn absorb(self, mut state: Self::State, block: &[u8; BLOCK]) -> Self::State {
        for start in (0..BLOCK).step_by(Self::SHORTEST) {
            self.fold(&mut state, Self::SHORTEST, &block[start..]);
        }
        state
    }

    #[inline(always)]
    fn finish(self, state: Self::State) -> u32 {
        let factors = &bytemuck::bytes_of(&FINISH)[BLOCK - Self::SHORTEST..];
        let mut sum = bytemuck::Zeroable::zeroed();
        for (at, words) in state.into_iter().enumerate() {
            sum = self.0.fold(words, Self::vector(factors, at), sum);
        }
        let parts = bytemuck::bytes_of(&sum).as_chunks().0.iter();
        let sum = parts.map(|&part| u128::from_le_bytes(part)).fold(0, BitXor::bitxor);
        let quotient = self.0.product(sum as u64, QUOTIENT) as u64;
        !(((sum ^ self.0.product(quotient, DIVISOR)) >> 64) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::crc::tests::check_kernel;

    /// It stands in for the instructions of any CPU.
    #[derive(Clone, Copy)]
    struct BitByBit<const PARTS: usize>;

    impl<const PARTS: usize> Multiplier for BitByBit<PARTS>
    where
        [u128; PARTS]: Pod,
    {
        type Vector = [u128; PARTS];

        fn fold(self, a: Self::Vector, b: Self::Vector, addend: Self::Vector) -> Self::Vector {
            let half = |at: usize, by| self.product((a[at] >> by) as u64, (b[at] >> by) as u64);
            std::array::from_fn(|at| half(at, 0) ^ half(at, 64) ^ addend[at])
        }

        fn repeat(self, factors: [u64; 2]) -> Self::Vector {
            [bytemuck::cast(factors); PARTS]
        }

        fn select(self, bytes: Self::Vector, mask: Self::Vector, first: u32) -> Self::Vector {
            std::array::from_fn(|at| bytes[at] & mask[at] ^ if at == 0 { first.into() } else { 0 })
        }

        fn product(self, a: u64, b: u64) -> u128 {
            (0..64).filter(|bit| b >> bit & 1 == 1).fold(0, |sum, bit| sum ^ u128::from(a) << bit)
        }
    }

    #[test]
    fn vectors_of_256_and_512_bits_give_the_crc_on_any_cpu() {
        check_kernel(Folding::<_, 1>(BitByBit::<2>));
        check_kernel(Folding::<_, 4>(BitByBit::<2>));
        check_kernel(Folding::<_, 1>(BitByBit::<4>));
        check_kernel(Folding::<_, 2>(BitByBit::<4>));
    }
}
