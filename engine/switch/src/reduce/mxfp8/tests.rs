use fastrand::Rng;
use swml_wire::native::{Op, ValueType};

use super::{super::f16, *};
use crate::reduce::tests::on_every_cpu;

fn to_f32(bf16: &[u8; 2]) -> f32 {
    half::bf16::from_le_bytes(*bf16).to_f32()
}

fn body_of(values: &[f32]) -> Vec<u8> {
    let mut body = vec![0xaa; ValueType::F32AsMxfp8.wire_len(values.len())];
    let mut portable = body.clone();
    encode_f32(values, &mut body);
    encode(&f16::Portable, values, &mut portable);
    assert_eq!(body, portable);
    body
}

fn values_of(body: &[u8], count: usize) -> Vec<f32> {
    let (mut values, mut portable, mut short) =
        (vec![7.0; count], vec![7.0; count], vec![[7; 2]; count]);
    decode_f32(body, &mut values);
    decode(&f16::Portable, body, &mut portable);
    decode_bf16(body, &mut short);
    let widened: Vec<_> = short.iter().map(to_f32).collect();
    let bits = |values: &[f32]| cast_slice::<_, u32>(values).to_vec();
    assert!(bits(&values) == bits(&portable) && bits(&values) == bits(&widened));
    values
}

/// Values of about one size, with few bits so that they tie.
fn random_values(count: usize, top: u32, random: &mut Rng) -> Vec<f32> {
    let (spread, zeros) = ([0, 4, 24][random.usize(..3)], [0, 16, 19][random.usize(..3)]);
    let mut value = |_| match random.u32(..4000) {
        0 => [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0][random.usize(..4)],
        _ => {
            let exponent = top.saturating_sub(random.u32(..=spread));
            f32::from_bits(
                random.u32(..2) << 31 | exponent << 23 | random.u32(..1 << 23) >> zeros << zeros,
            )
        }
    };
    (0..count).map(&mut value).collect()
}

#[test]
fn a_body_has_its_scales_and_then_its_codes() {
    let mut values = [0.0; 34];
    (values[0], values[1], values[32], values[33]) = (448.0, -1.0 / 512.0, 1.0, f32::INFINITY);
    let mut expected = [0; 66];
    expected[..4].copy_from_slice(&[127, 255, 0x7e, 0x81]);
    assert_eq!(body_of(&values), expected);
}

#[test]
fn values_of_every_size_round_as_in_the_reference_and_only_once() {
    let random = &mut Rng::with_seed(1);
    for top in (0..255).flat_map(|top| [top; 4]) {
        let values = random_values(random.usize(..200), top, random);
        let rounded = values_of(&body_of(&values), values.len());
        assert!(exact::is_same(&rounded, &exact::round(&values)), "{values:?}");
        assert!(exact::is_same(&rounded, &values_of(&body_of(&rounded), values.len())));
    }
}

#[test]
fn bf16_is_encoded_as_the_same_f32_is() {
    let short: Vec<_> = (0..=u16::MAX).map(u16::to_le_bytes).collect();
    let wide: Vec<_> = short.iter().map(to_f32).collect();
    let mut body = vec![0; ValueType::Bf16AsMxfp8.wire_len(short.len())];
    encode_bf16(&short, &mut body);
    assert!(body == body_of(&wide));
}

#[test]
fn a_sum_is_the_references_on_every_instruction_set_and_within_the_bound() {
    let random = &mut Rng::with_seed(2);
    for top in (0..255).step_by(6).chain([253, 254]) {
        for (ranks, op) in [(1, Op::Sum), (2, Op::Avg), (3, Op::Sum), (7, Op::Avg), (128, Op::Sum)]
        {
            let count = random.usize(1..100);
            let inputs: Vec<_> = (0..ranks).map(|_| random_values(count, top, random)).collect();
            let bodies: Vec<_> = inputs.iter().map(|input| body_of(input)).collect();
            let bodies: Vec<_> = bodies.iter().map(Vec::as_slice).collect();
            let result = values_of(&on_every_cpu(ValueType::F32AsMxfp8, op, &bodies, 1), count);
            let divisor = if op == Op::Avg { ranks as f32 } else { 1.0 };
            assert!(exact::is_same(&result, &exact::reduce(&inputs, divisor)), "{inputs:?}");
            exact::check_bound(&inputs, divisor, &result);
        }
    }
}
