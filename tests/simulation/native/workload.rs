//! The calls of a launch, and what their results must be.

use std::{ops::Range, rc::Rc};

use fastrand::Rng;
use swml_wire::native::{Op, Operation, ValueType};
use swml_worker_core::tofino::float_error_bound;

use super::{
    bound,
    chain::Chain,
    exact::{self, Format},
    scenario::{Launch, Trouble},
};
use crate::scenario::pick;

/// A longer input repeats this many values, since the exact reference is slow. It is a prime, so
/// that a block in the wrong place shows.
const PERIOD: usize = 251;
/// A call of this many blocks is large in any scenario that has such calls.
pub const LARGE_BLOCKS: Range<usize> = 64..90;

/// One rank's part in a call, with its values as they are in memory.
#[derive(Clone)]
pub struct Input {
    pub operation: Operation,
    pub bytes: Rc<[u8]>,
}

pub struct Workload {
    /// Each rank's calls.
    pub inputs: Vec<Vec<Input>>,
    /// What the first rank to finish each call got, unless that was known beforehand.
    pub results: Vec<Rc<[u8]>>,
    /// If there is one, it has the values and the results.
    pub chain: Option<Chain>,
}

impl Workload {
    pub fn new(launch: &Launch) -> Self {
        match launch {
            Launch { has_plain_calls: true, .. } => Self::of_ones(launch),
            Launch { is_chained: true, .. } => Self::chained(launch),
            _ => Self::random(launch),
        }
    }

    fn random(launch: &Launch) -> Self {
        let rng = &mut Rng::with_seed(launch.input_seed).fork();
        let mut inputs = vec![Vec::new(); launch.workers];
        for _ in 0..launch.calls {
            // Ranks share the scale, so that their floats cancel, tie, underflow and overflow.
            let (operation, scale) = (random_operation(launch, rng), rng.u64(..));
            inputs.iter_mut().for_each(|calls| calls.push(random_input(operation, scale, rng)));
        }
        if launch.trouble == Some(Trouble::Disagrees) {
            make_disagree(&mut inputs[launch.victim], launch, rng);
        }
        if launch.trouble == Some(Trouble::FinishesEarly) {
            inputs[launch.victim].truncate(rng.usize(..launch.calls));
        }
        Self { inputs, results: Vec::new(), chain: None }
    }

    fn chained(launch: &Launch) -> Self {
        let chain = Chain::random(launch, &mut Rng::with_seed(launch.input_seed).fork());
        let input = |&(_, len): &(_, usize)| Input { operation: sum_of(len), bytes: Rc::default() };
        let inputs = vec![chain.calls.iter().map(input).collect(); launch.workers];
        Self { inputs, results: Vec::new(), chain: Some(chain) }
    }

    /// Calls of the full length, which are too long for the exact reference.
    fn of_ones(launch: &Launch) -> Self {
        let [lone, full] = [32 << 10, launch.call_len].map(|bytes| {
            let all = |value: usize| Rc::from((value as i32).to_le_bytes().repeat(bytes / 4));
            (Input { operation: sum_of(bytes / 4), bytes: all(1) }, all(launch.workers))
        });
        let is_lone = |call| launch.bursts.is_some_and(|bursts| call % bursts.calls == 0);
        let (calls, results): (Vec<_>, _) =
            (0..launch.calls).map(|call| if is_lone(call) { &lone } else { &full }.clone()).unzip();
        Self { inputs: vec![calls; launch.workers], results, chain: None }
    }

    /// Panics unless all ranks asked for the same in this call, and `result` is right. If hosts send
    /// parts, each of those is rounded too.
    pub fn check(&mut self, call: usize, result: &[u8], is_in_parts: bool) {
        if let Some(first) = self.results.get(call) {
            return assert!(**first == *result, "ranks got different results of call {call}");
        }
        let inputs = self.inputs.iter().map(|calls| calls.get(call).expect("a rank made no call"));
        let (operations, inputs): (Vec<_>, Vec<_>) =
            inputs.map(|input| (input.operation, &*input.bytes)).unzip();
        assert!(operations.iter().all(|it| *it == operations[0]), "{operations:?} were mixed");
        let Operation { value_type, op, .. } = operations[0];
        let is_wide = value_type == ValueType::F32AsBf16;
        let head = result.len().min(PERIOD * if is_wide { 4 } else { value_type.wire_size() });
        let on_wire = |bytes: &[u8]| match is_wide {
            true => bytes[..head].chunks(4).flat_map(|value| [value[2], value[3]]).collect(),
            false => bytes[..head].to_vec(),
        };
        let (inputs, values): (Vec<_>, _) =
            (inputs.into_iter().map(on_wire).collect(), on_wire(result));
        let inputs: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
        assert!(!is_wide || result[..head].chunks(4).all(|value| value[..2] == [0, 0]));
        if is_in_parts {
            bound::check(value_type, op, &inputs, &values);
        } else {
            exact::check(value_type, op, &inputs, &values);
            if (value_type, op) == (ValueType::F32, Op::Sum) {
                check_tofino_bound(&inputs, &values);
            }
        }
        assert!(result[head..] == result[..result.len() - head], "call {call} has a wrong block");
        self.results.push(result.into());
    }
}

fn sum_of(len: usize) -> Operation {
    Operation { value_type: ValueType::I32, op: Op::Sum, len: len as u64 }
}

/// The native protocol is never less exact than the Tofino's format.
fn check_tofino_bound(inputs: &[&[u8]], sums: &[u8]) {
    let read = |bytes: &[u8], index: usize| f32::from_le_bytes(bytes.as_chunks().0[index]);
    for index in 0..sums.len() / 4 {
        let values = inputs.iter().map(|input| read(input, index));
        let largest = values.clone().map(f32::abs).fold(0.0, f32::max);
        let (exact, sum) = (values.map(f64::from).sum(), f64::from(read(sums, index)));
        // The exact reference has judged NaN and the infinities.
        let bound = float_error_bound(inputs.len(), largest, exact);
        assert!(!sum.is_finite() || (sum - exact).abs() <= bound, "{sum:e} for {exact:e}");
    }
}

fn random_operation(launch: &Launch, rng: &mut Rng) -> Operation {
    let value_type = pick(rng, ValueType::ALL);
    let any = rng.usize(1..=launch.call_len);
    let bytes = pick(rng, [0, any - any % launch.payload, any, any, any, any]);
    let is_large = launch.large_calls > 0.0 && rng.f64() < launch.large_calls;
    let bytes = if is_large { large_len(launch, rng) } else { bytes };
    let len = bytes.div_ceil(value_type.wire_size()) as u64;
    let operation = Operation { value_type, op: pick(rng, Op::ALL), len };
    if operation.is_defined() { operation } else { Operation { op: Op::Sum, ..operation } }
}

fn large_len(launch: &Launch, rng: &mut Rng) -> usize {
    // Some are just too short for all threads to take part.
    let threads = 1 + launch.more_threads;
    match threads {
        1 => rng.usize(LARGE_BLOCKS.start * launch.payload..LARGE_BLOCKS.end * launch.payload),
        _ => rng.usize(threads * (62 << 10)..threads * (76 << 10)),
    }
}

fn random_input(operation: Operation, scale: u64, rng: &mut Rng) -> Input {
    let (size, is_wide) =
        (operation.value_type.wire_size(), operation.value_type == ValueType::F32AsBf16);
    let mut bytes = Vec::new();
    for _ in 0..operation.len.min(PERIOD as u64) {
        let bits = match Format::of(operation.value_type) {
            Some(format) => random_float(format, scale, rng),
            None => rng.u64(..),
        };
        if is_wide {
            // These lower bits are rounded away. They would turn an infinity into NaN.
            let is_finite = bits & 0x7f80 != 0x7f80;
            bytes.extend((u16::from(is_finite) * rng.u16(..0x8000)).to_le_bytes());
        }
        bytes.extend_from_slice(&bits.to_le_bytes()[..size]);
    }
    let (len, size) = (operation.len as usize, size << u8::from(is_wide));
    Input { operation, bytes: bytes.repeat(len.div_ceil(PERIOD))[..len * size].into() }
}

fn random_float(format: Format, scale: u64, rng: &mut Rng) -> u64 {
    let (infinity, greatest) = (format.infinity(), (1 << format.exponent_bits) - 2);
    let top = [2, greatest / 2, greatest, scale / 4 % greatest][scale as usize % 4];
    let magnitude = match rng.u8(..64) {
        0 => pick(rng, [0, infinity - 1, infinity, infinity + 1]),
        // Large values that cancel leave small ones, of which another order would keep other bits.
        1..32 => top << format.fraction_bits,
        _ => {
            let spread = pick(rng, [3, 60]);
            let exponent = top.saturating_sub(rng.u64(..spread));
            exponent << format.fraction_bits | rng.u64(..1 << format.fraction_bits)
        }
    };
    rng.u64(..2) * format.sign() + magnitude
}

fn make_disagree(calls: &mut Vec<Input>, launch: &Launch, rng: &mut Rng) {
    let at = rng.usize(..calls.len());
    let agreed = calls[at].operation;
    match rng.u8(..6) {
        0 => drop(calls.remove(at)),
        1 => calls.insert(at, random_input(Operation { len: 0, ..agreed }, 0, rng)),
        2 | 3 if launch.large_calls > 0.0 => {
            let len = (large_len(launch, rng) / agreed.value_type.wire_size()) as u64;
            let len = pick(rng, [1, len, len]);
            let other = Operation { len: len + u64::from(len == agreed.len), ..agreed };
            calls[at] = random_input(other, 0, rng);
        }
        _ => loop {
            let block = (launch.payload / agreed.value_type.wire_size()) as u64;
            let change = pick(rng, [1, block, block * launch.window as u64]);
            let lens = [0, agreed.len + change, agreed.len.saturating_sub(change)];
            let other = match rng.u8(..3) {
                0 => Operation { value_type: pick(rng, ValueType::ALL), ..agreed },
                1 => Operation { op: pick(rng, Op::ALL), ..agreed },
                _ => Operation { len: pick(rng, lens), ..agreed },
            };
            if other != agreed && other.is_defined() {
                return calls[at] = random_input(other, 0, rng);
            }
        },
    }
}
