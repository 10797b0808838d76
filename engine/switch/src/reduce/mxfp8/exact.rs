//! A slow reference for MXFP8, which follows `docs/concepts/floats.md` word for word. Only tests use it.

const GROUP: usize = 32;

/// The magnitude of an E4M3 code below 127.
fn magnitude(code: usize) -> f64 {
    let (exponent, fraction) = ((code >> 3) as i32, (code & 7) as f64 / 8.0);
    if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2_f64.powi(exponent - 7) }
}

/// The values that come out of encoding these and decoding them again.
pub fn round(values: &[f32]) -> Vec<f32> {
    let codes: Vec<_> = (0..127).map(magnitude).collect();
    let round_group = |group: &[f32]| {
        let fits = |unit: &f64| group.iter().all(|&it| f64::from(it).abs() <= 448.0 * unit);
        let unit = (11..=245).map(|scale| 2_f64.powi(scale - 127)).find(fits);
        let nearest = |&value: &f32| {
            let Some(unit) = unit else { return f32::NAN };
            let wanted = f64::from(value).abs() / unit;
            let above = codes.partition_point(|&code| code < wanted);
            let distance = |code: &usize| ((codes[*code] - wanted).abs(), code % 2);
            let near = [above.saturating_sub(1), above].into_iter();
            let code = near.min_by(|a, b| distance(a).partial_cmp(&distance(b)).unwrap()).unwrap();
            ((codes[code] * unit) as f32).copysign(value)
        };
        group.iter().map(nearest).collect::<Vec<_>>()
    };
    values.chunks(GROUP).flat_map(round_group).collect()
}

/// The result for senders with these values.
pub fn reduce(inputs: &[Vec<f32>], divisor: f32) -> Vec<f32> {
    let rounded: Vec<_> = inputs.iter().map(|input| round(input)).collect();
    let sum = |at| rounded.iter().fold(-0.0, |sum, input: &Vec<f32>| sum + input[at]) / divisor;
    round(&(0..inputs[0].len()).map(sum).collect::<Vec<_>>())
}

pub fn is_same(one: &[f32], other: &[f32]) -> bool {
    let bits = |value: &f32| (!value.is_nan()).then_some(value.to_bits());
    one.iter().map(bits).eq(other.iter().map(bits))
}

/// Panics unless `result` is within the documented bound, and NaN exactly where it may and must be.
pub fn check_bound(inputs: &[Vec<f32>], divisor: f32, result: &[f32]) {
    for (at, &actual) in result.iter().enumerate() {
        let group = at / GROUP * GROUP..result.len().min(at / GROUP * GROUP + GROUP);
        let largest = |input: &Vec<f32>| {
            let magnitudes = input[group.clone()].iter().map(|it| f64::from(it.abs()));
            magnitudes.max_by(f64::total_cmp).unwrap()
        };
        let of_groups: f64 = inputs.iter().map(largest).sum();
        assert!(of_groups.is_finite() || actual.is_nan(), "an overflow at {at} became {actual:e}");
        if actual.is_nan() && (of_groups.is_nan() || of_groups > 2_f64.powi(126)) {
            continue;
        }
        let values = inputs.iter().map(|input| f64::from(input[at]));
        let (sum, magnitudes) = (values.clone().sum::<f64>(), values.map(f64::abs).sum::<f64>());
        let bound = (0.14 * magnitudes + of_groups / 65536.0) / f64::from(divisor)
            + inputs.len() as f64 * 2_f64.powi(-124);
        let exact = sum / f64::from(divisor);
        assert!((f64::from(actual) - exact).abs() <= bound, "{actual:e} for {exact:e} at {at}");
    }
}
