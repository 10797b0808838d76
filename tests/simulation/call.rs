//! The values of a call, and what their sums must be.

use fastrand::Rng;
use swml_worker_core::tofino::{Values, float_error_bound};

use crate::scenario::{Scenario, pick};

#[derive(Clone, Debug)]
pub enum Slice {
    Integers(Vec<i32>),
    Floats(Vec<f32>),
}

impl Slice {
    pub fn values(&mut self) -> Values<'_> {
        match self {
            Self::Integers(values) => Values::Integers(values),
            Self::Floats(values) => Values::Floats(values),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Integers(values) => values.len(),
            Self::Floats(values) => values.len(),
        }
    }

    fn bits(&self) -> &[u32] {
        match self {
            Self::Integers(values) => bytemuck::cast_slice(values),
            Self::Floats(values) => bytemuck::cast_slice(values),
        }
    }
}

pub struct Call {
    /// One for each rank.
    pub inputs: Vec<Slice>,
    block_len: usize,
    /// What the first rank to finish got.
    result: Option<Vec<u32>>,
}

impl Call {
    /// A call of the scenario's full length in which every value is 1.
    pub fn of_ones(scenario: &Scenario) -> Self {
        let ones = Slice::Integers(vec![1; scenario.call_len * scenario.payload / 4]);
        let block_len = scenario.plan().block_bytes() / 4;
        Self { inputs: vec![ones; scenario.hosts.len()], block_len, result: None }
    }

    pub fn random(scenario: &Scenario, rng: &mut Rng) -> Self {
        let block_len = scenario.plan().block_bytes() / 4;
        let whole = rng.usize(1..=scenario.call_len / scenario.packets_per_message) * block_len;
        let len = match rng.u8(..10) {
            0 => 0,
            1..4 => whole,
            _ => whole - rng.usize(..block_len),
        };
        let is_float = rng.bool();
        // Ranks share this seed, so that a block is often of one kind on all of them.
        let kinds = rng.u64(..);
        let input = |_| random_slice(is_float, len, block_len, &mut Rng::with_seed(kinds), rng);
        Self { inputs: (0..scenario.hosts.len()).map(input).collect(), block_len, result: None }
    }

    /// Gives `rank` another type or length.
    pub fn make_disagree(&mut self, rank: usize, rng: &mut Rng) {
        let (len, block) = (self.inputs[rank].len(), self.block_len);
        let is_float = matches!(self.inputs[rank], Slice::Floats(_));
        let change = pick(rng, [1, 7, block, 5 * block]);
        let (is_float, len) = match rng.u8(..4) {
            0 => (!is_float, len),
            1 if len > change => (is_float, len - change),
            2 if len > 0 => (is_float, 0),
            _ => (is_float, len + change),
        };
        self.inputs[rank] = random_slice(is_float, len, block, &mut rng.fork(), rng);
    }

    /// Panics unless each value of `result` is the sum of a value from every rank.
    pub fn check(&mut self, result: &Slice) {
        if let Some(first) = &self.result {
            return assert_eq!(result.bits(), first, "ranks got different results");
        }
        match result {
            Slice::Integers(sums) => self.check_integers(sums),
            Slice::Floats(sums) => self.check_floats(sums),
        }
        self.result = Some(result.bits().to_vec());
    }

    fn check_integers(&self, sums: &[i32]) {
        let mut expected = vec![0_i32; sums.len()];
        for input in &self.inputs {
            let Slice::Integers(input) = input else { panic!("types were mixed") };
            for (sum, value) in expected.iter_mut().zip(&input[..sums.len()]) {
                *sum = sum.wrapping_add(*value);
            }
        }
        assert_eq!(sums, expected);
    }

    fn check_floats(&self, sums: &[f32]) {
        for (block, sums) in sums.chunks(self.block_len).enumerate() {
            let (mut exact, mut largest) = (vec![0.0; sums.len()], 0.0_f32);
            for input in &self.inputs {
                let Slice::Floats(input) = input else { panic!("types were mixed") };
                let input = &input[block * self.block_len..][..sums.len()];
                for (sum, &value) in exact.iter_mut().zip(input) {
                    *sum += f64::from(value);
                    largest = if value.is_finite() { largest.max(value.abs()) } else { largest };
                }
            }
            for (&sum, exact) in sums.iter().zip(exact) {
                let is_right = if exact.is_nan() {
                    sum.is_nan()
                } else if exact.is_infinite() {
                    f64::from(sum) == exact
                } else {
                    let bound = float_error_bound(self.inputs.len(), largest, exact);
                    let overflows = ((exact + bound.copysign(exact)) as f32).is_infinite();
                    (f64::from(sum) - exact).abs() <= bound
                        || (overflows && f64::from(sum) == f64::INFINITY.copysign(exact))
                };
                assert!(is_right, "{sum:e} for {exact:e} in block {block}, up to {largest:e}");
            }
        }
    }
}

fn random_slice(is_float: bool, len: usize, block: usize, kinds: &mut Rng, rng: &mut Rng) -> Slice {
    if !is_float {
        return Slice::Integers((0..len).map(|_| rng.i32(..)).collect());
    }
    let mut values = vec![0.0; len];
    for block in values.chunks_mut(block) {
        // The IEEE exponent is denormal, ordinary, random, or near the largest that the wire carries.
        // Without one, the block stays zero.
        let any = kinds.u32(..255);
        let Some(field) = pick(kinds, [Some(0), Some(127), Some(any), Some(252), Some(254), None])
        else {
            continue;
        };
        for value in block.iter_mut() {
            let field = field.saturating_sub(rng.u32(..3));
            *value = f32::from_bits(rng.u32(..) & 0x807f_ffff | field << 23);
        }
        while rng.u8(..6) == 0 {
            let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX];
            block[rng.usize(..block.len().min(3))] = pick(rng, special);
        }
    }
    Slice::Floats(values)
}
