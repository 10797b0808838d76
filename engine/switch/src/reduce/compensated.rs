//! Sums and averages of `f64`, whose wider type is a pair: a rounded sum and its error.

use bytemuck::cast;

use super::{HEADROOM, Reduction, TILE, Tile, widened::all_finite};

const ELEMENTS: usize = TILE / 8;
type Elements = [f64; ELEMENTS];

const CANONICAL_NAN: u64 = 0x7ff8 << 48;

pub struct CompensatedSum {
    pub divisor: Option<f32>,
}

impl Reduction for CompensatedSum {
    #[inline(always)]
    fn reduce(&self, tiles: impl Iterator<Item = Tile>, again: impl Iterator<Item = Tile>) -> Tile {
        let (_, results) = self.scaled(1.0, tiles);
        if all_finite(&results) {
            return cast(results);
        }
        std::hint::cold_path();
        let (sums, small) = self.scaled(HEADROOM.recip().into(), again);
        let mut bits = [0; ELEMENTS];
        for at in 0..ELEMENTS {
            // Now only an input can make a sum infinite. Its error is then NaN, and means nothing.
            let redone = if sums[at].is_finite() { small[at] } else { sums[at] };
            let redone = redone * f64::from(HEADROOM);
            let result = if results[at].is_finite() { results[at] } else { redone };
            bits[at] = if result.is_nan() { CANONICAL_NAN } else { result.to_bits() };
        }
        cast(bits)
    }
}

impl CompensatedSum {
    /// The plain sums and the compensated results, for the values times `scale`.
    #[inline(always)]
    fn scaled(&self, scale: f64, mut tiles: impl Iterator<Item = Tile>) -> (Elements, Elements) {
        let mut sums: Elements = cast(tiles.next().unwrap_or([0; TILE]));
        let mut excesses = [0.0; ELEMENTS];
        for sum in &mut sums {
            *sum *= scale;
        }
        for tile in tiles {
            let values: Elements = cast(tile);
            for at in 0..ELEMENTS {
                let (sum, excess) = two_sum(sums[at], values[at] * scale);
                sums[at] = sum;
                excesses[at] += excess;
            }
        }
        let mut results = [0.0; ELEMENTS];
        if let Some(divisor) = self.divisor {
            for at in 0..ELEMENTS {
                results[at] = divide(sums[at], excesses[at], divisor.into());
            }
        } else {
            for at in 0..ELEMENTS {
                results[at] = sums[at] - excesses[at];
            }
        }
        (sums, results)
    }
}

/// Knuth's TwoSum: the rounded sum, and by how much it exceeds the exact one.
///
/// The error has this sign because subtracting +0 keeps a sum of -0, and adding it would not.
#[inline(always)]
pub fn two_sum(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let b_part = sum - a;
    (sum, ((sum - b_part) - a) + (b_part - b))
}

/// `(sum - excess) / divisor`, for a whole `divisor` of at most 11 bits.
#[inline(always)]
pub fn divide(sum: f64, excess: f64, divisor: f64) -> f64 {
    let (sum, excess) = two_sum(sum, -excess);
    let quotient = sum / divisor;
    // Both parts' products are exact, so the remainder is too, without a fused multiply-add.
    let upper = f64::from_bits(quotient.to_bits() & !0x7ff);
    let remainder = (upper * divisor - sum) + (quotient - upper) * divisor;
    quotient - (remainder + excess) / divisor
}
