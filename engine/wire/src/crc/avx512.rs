//! The CRC by carry-less multiplication, 128 bytes at a time.
//!
//! Zeros in front of a message leave its remainder alone. So the odd bytes come first, as the end of
//! a block of zeros, and there is no tail. A block is *folded* into the next by multiplying each of
//! its words with the remainder of a power of x.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{POLYNOMIAL, after_zeros};

const BLOCK: usize = 128;
type Block = [__m512i; 2];

/// The remainder of `x^exponent`, placed so that a product with it lines up with the message.
const fn power(exponent: usize) -> u64 {
    (after_zeros(1 << 31, exponent) as u64) << 1
}

/// These move the two words of a 128-bit part one block on.
const FOLD: [[u64; 2]; 4] = [[power(8 * BLOCK + 32), power(8 * BLOCK - 32)]; 4];

/// These move each word of the last block past its end, where their sum has 96 bits.
const FINISH: [u64; BLOCK / 8] = {
    let (mut factors, mut word) = ([0; _], 0);
    while word < factors.len() {
        factors[word] = power(64 * (factors.len() - word) - 32);
        word += 1;
    }
    factors
};

/// The quotient of x⁹⁵ and the polynomial, and the polynomial, for Barrett's reduction.
const BARRETT: [u64; 2] = {
    let divisor = (POLYNOMIAL as u64) << 1 | 1;
    let (mut quotient, mut rest, mut bit) = (0, 1, 0);
    while bit < 64 {
        quotient |= (rest & 1) << bit;
        rest = (rest ^ if rest & 1 == 0 { 0 } else { divisor }) >> 1;
        bit += 1;
    }
    [quotient, divisor]
};

/// Returns `None`, and does nothing, if the CPU or the length does not suit it.
#[inline(always)]
pub fn update(crc: u32, bytes: &[u8], copy: Option<&mut [u8]>) -> Option<u32> {
    // The first block must have room for `crc`.
    let suits = !matches!(bytes.len() % BLOCK, 1..4)
        && !bytes.is_empty()
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("vpclmulqdq");
    // SAFETY: the CPU has the features.
    suits.then(|| unsafe {
        match copy {
            Some(copy) => fold::<true>(crc, bytes, copy),
            None => fold::<false>(crc, bytes, &mut []),
        }
    })
}

#[target_feature(enable = "avx512bw,vpclmulqdq")]
fn fold<const COPIES: bool>(crc: u32, bytes: &[u8], copy: &mut [u8]) -> u32 {
    assert!(!COPIES || copy.len() == bytes.len());
    let zeros = bytes.len().wrapping_neg() % BLOCK;
    let half = |mask: u128, half: usize| (mask << zeros >> (64 * half)) as u64;
    let start = _mm512_set1_epi32((!crc).rotate_left(8 * zeros as u32) as i32);
    let mut sum: Block = [0, 1].map(|index| {
        let (mask, offset) = (half(u128::MAX, index), (64 * index).wrapping_sub(zeros));
        // SAFETY: the mask leaves only the first `BLOCK - zeros` bytes, which both slices have.
        let head = unsafe {
            let head = _mm512_maskz_loadu_epi8(mask, bytes.as_ptr().wrapping_add(offset).cast());
            if COPIES {
                _mm512_mask_storeu_epi8(copy.as_mut_ptr().wrapping_add(offset).cast(), mask, head);
            }
            head
        };
        _mm512_xor_si512(head, _mm512_maskz_mov_epi8(half(0xf, index), start))
    });

    let blocks = bytes[BLOCK - zeros..].as_chunks::<BLOCK>().0;
    let mut add = |block: Block| sum = [0, 1].map(|at| multiply(sum[at], cast(FOLD), block[at]));
    if COPIES {
        for (&block, copy) in blocks.iter().zip(copy[BLOCK - zeros..].as_chunks_mut().0) {
            *copy = block;
            add(cast(block));
        }
    } else {
        blocks.iter().for_each(|&block| add(cast(block)));
    }

    let factors: Block = cast(FINISH);
    let sum = multiply(sum[1], factors[1], multiply(sum[0], factors[0], _mm512_setzero_si512()));
    let [a, b, c, d]: [__m128i; 4] = cast(sum);
    let sum = _mm_xor_si128(_mm_xor_si128(a, b), _mm_xor_si128(c, d));
    let quotient = _mm_clmulepi64_si128::<0x00>(sum, cast(BARRETT));
    let rest = _mm_xor_si128(sum, _mm_clmulepi64_si128::<0x10>(quotient, cast(BARRETT)));
    !cast::<_, [u32; 4]>(rest)[2]
}

/// Multiplies each word with its factor, and adds both products of each part to `addend`.
#[target_feature(enable = "avx512bw,vpclmulqdq")]
#[inline]
fn multiply(words: __m512i, factors: __m512i, addend: __m512i) -> __m512i {
    let low = _mm512_clmulepi64_epi128::<0x00>(words, factors);
    let high = _mm512_clmulepi64_epi128::<0x11>(words, factors);
    _mm512_xor_si512(_mm512_xor_si512(low, addend), high)
}
