//! The error that `docs/concepts/floats.md` allows wherever the ranks are placed.

use num_bigint::{BigInt, Sign};
use swml_wire::native::{Op, ValueType};

use super::exact::{self, Format};

/// Panics unless every value of `result` is within that bound, or exact where it should be.
pub fn check(value_type: ValueType, op: Op, inputs: &[&[u8]], result: &[u8]) {
    let Some(format) = Format::of(value_type).filter(|_| matches!(op, Op::Sum | Op::Avg)) else {
        return exact::check(value_type, op, inputs, result);
    };
    let size = value_type.wire_size();
    for at in (0..result.len()).step_by(size) {
        let read = |bytes: &[u8]| {
            bytes[at..][..size].iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
        };
        let (values, actual): (Vec<_>, _) =
            (inputs.iter().map(|it| read(it)).collect(), read(result));
        assert!(
            is_within(format, op, &values, actual),
            "the {op} of the {value_type} values {values:x?} is {actual:x}"
        );
    }
}

fn is_within(format: Format, op: Op, values: &[u64], actual: u64) -> bool {
    let (sign, infinity) = (format.sign(), format.infinity());
    if values.iter().any(|value| value % sign >= infinity) {
        return format.bounds(op, values) == (actual, actual);
    }
    let magnitude = |number: BigInt| BigInt::from_biguint(Sign::Plus, number.into_parts().1);
    let numbers = || values.iter().map(|&bits| format.decode(bits));
    // Everything is scaled by `10 / u` and by the divisor, so that the bound is whole.
    let scale = BigInt::from(10) << (format.fraction_bits + 1);
    let unit = &scale * if op == Op::Avg { values.len() } else { 1 };
    let (sum, bound) =
        (numbers().sum::<BigInt>() * scale, numbers().map(magnitude).sum::<BigInt>() * 22 + &unit);
    if actual % sign == infinity {
        let towards = if actual == infinity { sum } else { -sum };
        return towards + bound >= format.decode(infinity - 1) * unit;
    }
    actual % sign < infinity && magnitude(format.decode(actual) * unit - sum) <= bound
}
