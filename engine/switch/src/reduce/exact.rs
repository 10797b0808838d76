//! An exact reference for the native protocol's arithmetic, in big integers. Only tests use it.
//!
//! A float sum of `n` ranks is the exact sum plus an error `e`, rounded once to nearest even. An
//! average is the same, divided by `n` before it is rounded. With `S` the sum of the magnitudes:
//!
//! | Type | `e` is at most | `e` is 0 if `S` over the lowest bit set in any input is under |
//! |---|---|---|
//! | `f16`, `bf16` | `n S / 2^24` | `2^24` |
//! | `f32` | `n S / 2^53` | `2^53` |
//! | `f64` | `n² S / 2^106` | `2^96` |
//!
//! An `f64` average can be off by a further `2^-1075` before it is rounded.

use num_bigint::{BigInt, Sign};
use swml_wire::native::{Op, ValueType};

/// Panics unless every value of `result` is within the bound.
pub fn check(value_type: ValueType, op: Op, inputs: &[&[u8]], result: &[u8]) {
    assert!(inputs.iter().all(|input| input.len() == result.len()), "the lengths differ");
    let size = value_type.wire_size();
    let read = |bytes: &[u8], index: usize| {
        bytes[index * size..][..size].iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
    };
    for index in 0..result.len() / size {
        let values: Vec<u64> = inputs.iter().map(|input| read(input, index)).collect();
        let actual = read(result, index);
        let (low, high, is_within) = match Format::of(value_type) {
            Some(format) => {
                let (low, high) = format.bounds(op, &values);
                let allowed = format.order(low)..=format.order(high);
                (low, high, allowed.contains(&format.order(actual)))
            }
            None => {
                let exact = integer(8 * size as u32, op, &values);
                (exact, exact, actual == exact)
            }
        };
        assert!(
            is_within,
            "the {op} of the {value_type} values {values:x?} at {index} is {actual:x}, \
             and not from {low:x} to {high:x}"
        );
    }
}

fn integer(bits: u32, op: Op, values: &[u64]) -> u64 {
    let signed = values.iter().map(|&value| i128::from(value) << (128 - bits) >> (128 - bits));
    let exact = match op {
        Op::Sum => signed.sum(),
        Op::Min => signed.min().unwrap(),
        Op::Max => signed.max().unwrap(),
        _ => panic!("integers have no {op}"),
    };
    exact.rem_euclid(1 << bits) as u64
}

/// A binary format of IEEE 754. Numbers are counted in units of its least denormal.
#[derive(Clone, Copy)]
pub struct Format {
    pub exponent_bits: u32,
    pub fraction_bits: u32,
}

impl Format {
    pub fn of(value_type: ValueType) -> Option<Self> {
        let (exponent_bits, fraction_bits) = match value_type {
            ValueType::I32 | ValueType::I64 | ValueType::Byte => return None,
            ValueType::F32AsMxfp8 | ValueType::Bf16AsMxfp8 => panic!("it has its own reference"),
            ValueType::F16 => (5, 10),
            ValueType::Bf16 | ValueType::F32AsBf16 => (8, 7),
            ValueType::F32 => (8, 23),
            ValueType::F64 => (11, 52),
        };
        Some(Self { exponent_bits, fraction_bits })
    }

    pub fn sign(self) -> u64 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    pub fn infinity(self) -> u64 {
        self.sign() - (1 << self.fraction_bits)
    }

    fn nan(self) -> u64 {
        self.infinity() + (1 << (self.fraction_bits - 1))
    }

    /// Sorts by value, with -0 below +0.
    fn order(self, bits: u64) -> i128 {
        if bits < self.sign() { bits.into() } else { -1 - i128::from(bits - self.sign()) }
    }

    /// The least and the greatest result that is allowed.
    pub fn bounds(self, op: Op, values: &[u64]) -> (u64, u64) {
        let (sign, infinity) = (self.sign(), self.infinity());
        let only = |bits| (bits, bits);
        if values.iter().any(|value| value % sign > infinity) {
            return only(self.nan());
        }
        let order = |value: &&u64| self.order(**value);
        match (op, values.contains(&infinity), values.contains(&(sign + infinity))) {
            (Op::Min, ..) => only(*values.iter().min_by_key(order).unwrap()),
            (Op::Max, ..) => only(*values.iter().max_by_key(order).unwrap()),
            (_, true, true) => only(self.nan()),
            (_, true, false) => only(infinity),
            (_, false, true) => only(sign + infinity),
            _ if values.iter().all(|&value| value == sign) => only(sign),
            _ => self.finite_bounds(op, values),
        }
    }

    fn finite_bounds(self, op: Op, values: &[u64]) -> (u64, u64) {
        let n = values.len();
        let is_f64 = self.fraction_bits == 52;
        let (factor, precision, exact_span) = match self.fraction_bits {
            52 => (n * n, 106, 96),
            23 => (n, 53, 53),
            _ => (n, 24, 24),
        };
        let numbers: Vec<BigInt> = values.iter().map(|&bits| self.decode(bits)).collect();
        let magnitudes =
            BigInt::from_biguint(Sign::Plus, numbers.iter().map(|number| number.magnitude()).sum());
        let lowest_bit = numbers.iter().filter_map(BigInt::trailing_zeros).min().unwrap_or(0);
        let is_exact = magnitudes.bits() - lowest_bit <= exact_span;

        // These three are scaled by `2^precision`, so that the error is whole.
        let sum = numbers.iter().sum::<BigInt>() << precision;
        let mut error = if is_exact { BigInt::ZERO } else { magnitudes * factor };
        let divisor = BigInt::from(if op == Op::Avg { n } else { 1 }) << precision;
        if is_f64 && op == Op::Avg && sum != BigInt::ZERO {
            error += &divisor / 2;
        }
        (self.round(&sum - &error, &divisor), self.round(&sum + &error, &divisor))
    }

    pub fn decode(self, bits: u64) -> BigInt {
        let one = 1 << self.fraction_bits;
        let magnitude = match (bits % self.sign() / one, bits % one) {
            (0, fraction) => BigInt::from(fraction),
            (exponent, fraction) => BigInt::from(one + fraction) << (exponent - 1),
        };
        if bits < self.sign() { magnitude } else { -magnitude }
    }

    /// The float that is nearest to the quotient, or the even one of two.
    fn round(self, dividend: BigInt, divisor: &BigInt) -> u64 {
        if dividend.sign() == Sign::Minus {
            return self.sign() + self.round(-dividend, divisor);
        }
        let shift = (&dividend / divisor).bits().saturating_sub(u64::from(self.fraction_bits) + 1);
        let step = divisor << shift;
        let below = u64::try_from(&dividend / &step).unwrap();
        let twice_the_rest: BigInt = dividend % &step * 2;
        let is_up = twice_the_rest > step || twice_the_rest == step && below % 2 == 1;
        // The significand's leading bit, and any carry out of it, add to the exponent.
        ((shift << self.fraction_bits) + below + u64::from(is_up)).min(self.infinity())
    }
}
