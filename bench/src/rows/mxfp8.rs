//! How fast one thread encodes and decodes MXFP8, in blocks of a 1500 B MTU.

use std::hint::black_box;

use anyhow::{Result, ensure};
use swml_cores::BURST;
use swml_switch::reduce::mxfp8::{decode_f32, encode_f32};
use swml_wire::native::{ValueType, payload_within};

use super::{
    Testbed,
    memory::{TURN, TURNS, rate_of},
    on_cpu,
};
use crate::{
    report::{Figure, Target},
    turns::Spread,
};

const COUNT: usize = ValueType::F32AsMxfp8.count_within(payload_within(1500));
/// In G values a second, for a CPU with AVX-512.
const TARGET: f64 = 4.0;

pub fn run(testbed: &Testbed) -> Result<Vec<Figure>> {
    on_cpu(testbed.cpus[1], || {
        let input: Vec<_> = (0..BURST * COUNT).map(|index| (index % 15) as f32 - 7.0).collect();
        let mut bodies = vec![[0; ValueType::F32AsMxfp8.wire_len(COUNT)]; BURST];
        let mut output = vec![0.0; input.len()];
        let encoding = figure("mxfp8_encode", testbed, || {
            let blocks = black_box(&input).chunks(COUNT).zip(&mut bodies);
            blocks.for_each(|(values, body)| encode_f32(values, body));
        });
        let decoding = figure("mxfp8_decode", testbed, || {
            let blocks = black_box(&bodies).iter().zip(output.chunks_mut(COUNT));
            blocks.for_each(|(body, values)| decode_f32(body, values));
        });
        ensure!(input == output, "small whole numbers have changed");
        Ok(vec![encoding, decoding])
    })
}

fn figure(name: &str, testbed: &Testbed, mut burst: impl FnMut()) -> Figure {
    let rates = (0..testbed.turns(TURNS)).map(|_| rate_of(TURN, &mut burst) * COUNT as f64 / 1e9);
    let target = has_avx512().then_some(Target::AtLeast(TARGET));
    Figure { name: name.into(), value: Spread::of(rates).median, target, unit: "G values a second" }
}

fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return !cfg!(no_avx512) && is_x86_feature_detected!("avx512bw");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
