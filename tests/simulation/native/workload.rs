//! The calls of a launch, and what their results must be.

use std::{collections::BTreeMap, ops::Range, rc::Rc};

use fastrand::Rng;
use swml_wire::native::{Op, Operation, Pattern, ValueType};
use swml_worker_core::tofino::float_error_bound;

use super::{
    bound,
    chain::Chain,
    exact::{self, Format},
    mxfp8,
    scenario::{Launch, Trouble},
};
use crate::scenario::pick;

/// A longer input repeats this many values, since the exact reference is slow. It is a prime, so
/// that a block in the wrong place shows.
const PERIOD: usize = 251;
/// A call of this many blocks is large in any scenario that has such calls.
pub const LARGE_BLOCKS: Range<usize> = 64..90;

/// These are the types that every allreduce has, and the next are MXFP8's.
const PLAIN_TYPES: usize = 7;

/// One rank's part in a call, with its values as they are in memory.
#[derive(Clone)]
pub struct Input {
    pub operation: Operation,
    pub bytes: Rc<[u8]>,
}

impl Input {
    pub fn output_len(&self) -> usize {
        match self.operation.pattern {
            Pattern::Allreduce => self.bytes.len(),
            Pattern::ReduceScatter(ranks) => self.bytes.len() / usize::from(ranks),
            Pattern::AllGather(ranks) => self.bytes.len() * usize::from(ranks),
        }
    }
}

pub struct Workload {
    /// Each rank's calls.
    pub inputs: Vec<Vec<Input>>,
    /// What the first rank to finish each call got, unless that was known beforehand.
    pub results: Vec<Rc<[u8]>>,
    /// What each rank got of each reduce-scatter, whose entry above is then empty.
    segments: BTreeMap<(usize, usize), Rc<[u8]>>,
    /// If there is one, it has the values and the results.
    pub chain: Option<Chain>,
    has_followers: bool,
}

impl Workload {
    pub fn new(launch: &Launch) -> Self {
        let is_follower = |rank| (0..rank).any(|it| launch.host_of(it) == launch.host_of(rank));
        let (inputs, results, segments, chain) = Default::default();
        let has_followers = (0..launch.workers).any(is_follower);
        let none = Self { inputs, results, segments, chain, has_followers };
        match launch {
            Launch { has_plain_calls: true, .. } => none.with_ones(launch),
            Launch { is_chained: true, .. } => none.with_chain(launch),
            _ => none.with_random_calls(launch),
        }
    }

    fn with_random_calls(self, launch: &Launch) -> Self {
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
        Self { inputs, ..self }
    }

    fn with_chain(self, launch: &Launch) -> Self {
        let chain = Chain::random(launch, &mut Rng::with_seed(launch.input_seed).fork());
        let input = |&(_, len): &(_, usize)| Input { operation: sum_of(len), bytes: Rc::default() };
        let inputs = vec![chain.calls.iter().map(input).collect(); launch.workers];
        Self { inputs, chain: Some(chain), ..self }
    }

    /// Calls of the full length, which are too long for the exact reference.
    fn with_ones(self, launch: &Launch) -> Self {
        let all = |value: usize, count: usize| Rc::from((value as i32).to_le_bytes().repeat(count));
        let call_of = |bytes: usize, pattern| {
            let (ranks, len) = (launch.workers, bytes / 4 / launch.workers);
            let (pattern, len, input, result) = match pattern {
                'r' => (Pattern::ReduceScatter(ranks as u16), len, len * ranks, all(ranks, len)),
                'g' => (Pattern::AllGather(ranks as u16), len, len, all(1, len * ranks)),
                _ => (Pattern::Allreduce, bytes / 4, bytes / 4, all(ranks, bytes / 4)),
            };
            (
                Input { operation: Operation { pattern, ..sum_of(len) }, bytes: all(1, input) },
                result,
            )
        };
        let patterns = if launch.patterns.is_empty() { "a" } else { launch.patterns };
        let full: Vec<_> = patterns.chars().map(|it| call_of(launch.call_len, it)).collect();
        let lone = call_of(32 << 10, 'a');
        let is_lone = |call| launch.bursts.is_some_and(|bursts| call % bursts.calls == 0);
        let each = (0..launch.calls)
            .map(|call| if is_lone(call) { &lone } else { &full[call % full.len()] });
        let (calls, results): (Vec<_>, _) = each.cloned().unzip();
        Self { inputs: vec![calls; launch.workers], results, ..self }
    }

    pub fn all_results(&self) -> Vec<Rc<[u8]>> {
        self.results.iter().chain(self.segments.values()).cloned().collect()
    }

    /// Panics unless all ranks asked for the same in this call, and `result` is right. If hosts send
    /// parts, each of those is rounded too.
    pub fn check(&mut self, (call, rank): (usize, usize), result: &[u8], is_in_parts: bool) {
        if let Some(first) =
            self.results.get(call).filter(|it| it.len() == result.len() && !it.is_empty())
        {
            return assert!(**first == *result, "ranks got different results of call {call}");
        }
        let inputs = self.inputs.iter().map(|calls| calls.get(call).expect("a rank made no call"));
        let (operations, mut inputs): (Vec<_>, Vec<_>) =
            inputs.map(|input| (as_sent(input.operation), &*input.bytes)).unzip();
        assert!(operations.iter().all(|it| *it == operations[0]), "{operations:?} were mixed");
        let mut for_all = result;
        if let Pattern::ReduceScatter(_) = operations[0].pattern {
            inputs.iter_mut().for_each(|it| *it = &it[rank * result.len()..][..result.len()]);
            self.segments.insert((call, rank), result.into());
            for_all = &[];
        }
        match operations[0] {
            it if it.pattern.is_gather() => {
                assert!(result == inputs.concat(), "call {call} is wrong")
            }
            it if it.value_type.is_mxfp8() => check_mxfp8(it, &inputs, result, self.has_followers),
            it => check_reduction(it, &inputs, result, is_in_parts),
        }
        if call == self.results.len() {
            self.results.push(for_all.into());
        }
    }
}

/// A small call is kept exact.
pub fn as_sent(operation @ Operation { pattern, value_type, len, .. }: Operation) -> Operation {
    let is_exact = value_type.is_mxfp8() && len * u64::from(pattern.segments()) <= 256;
    Operation {
        value_type: if is_exact { value_type.in_memory() } else { value_type },
        ..operation
    }
}

fn check_reduction(
    Operation { value_type, op, .. }: Operation,
    inputs: &[&[u8]],
    result: &[u8],
    is_in_parts: bool,
) {
    let is_wide = value_type == ValueType::F32AsBf16;
    let head = result.len().min(PERIOD * value_type.in_memory().wire_size());
    let on_wire = |bytes: &&[u8]| match is_wide {
        true => bytes[..head].chunks(4).flat_map(|value| [value[2], value[3]]).collect(),
        false => bytes[..head].to_vec(),
    };
    let (inputs, values): (Vec<_>, _) = (inputs.iter().map(on_wire).collect(), on_wire(&result));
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
    assert!(result[head..] == result[..result.len() - head], "a block is wrong");
}

fn check_mxfp8(
    Operation { value_type, op, .. }: Operation,
    inputs: &[&[u8]],
    result: &[u8],
    has_followers: bool,
) {
    let size = value_type.in_memory().wire_size();
    let value = |bytes: &[u8]| {
        f32::from_bits(bytes.iter().fold(0, |bits, &it| bits >> 8 | u32::from(it) << 24))
    };
    let values = |bytes: &&[u8]| bytes.chunks(size).map(value).collect::<Vec<_>>();
    let (inputs, result): (Vec<_>, _) = (inputs.iter().map(values).collect(), values(&result));
    let divisor = if op == Op::Avg { inputs.len() as f32 } else { 1.0 };
    mxfp8::check_bound(&inputs, divisor, &result);
    assert!(has_followers || mxfp8::is_same(&result, &mxfp8::reduce(&inputs, divisor)));
}

fn sum_of(len: usize) -> Operation {
    Operation::allreduce(ValueType::I32, Op::Sum, len as u64)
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
    let value_type = random_type(launch, rng);
    let any = rng.usize(1..=launch.call_len);
    let bytes = pick(rng, [0, any - any % launch.payload, any, any, any, any]);
    let is_large = launch.large_calls > 0.0 && rng.f64() < launch.large_calls;
    let bytes = if is_large { large_len(launch, rng) } else { bytes };
    let pattern = random_pattern(launch, rng);
    let len = bytes.div_ceil(value_type.wire_size() * pattern.segments() as usize) as u64;
    let operation = Operation { pattern, value_type, op: pick(rng, Op::ALL), len };
    let plainer = match value_type {
        _ if pattern.is_gather() => value_type.in_memory(),
        ValueType::Byte => ValueType::F32AsMxfp8,
        _ => value_type,
    };
    if operation.is_defined() {
        operation
    } else {
        Operation { value_type: plainer, op: Op::Sum, ..operation }
    }
}

fn random_type(launch: &Launch, rng: &mut Rng) -> ValueType {
    ValueType::ALL
        [rng.usize(..if launch.has_every_call { ValueType::ALL.len() } else { PLAIN_TYPES })]
}

fn random_pattern(launch: &Launch, rng: &mut Rng) -> Pattern {
    let [scatter, gather] =
        [Pattern::ReduceScatter, Pattern::AllGather].map(|it| it(launch.workers as u16));
    match launch.has_every_call {
        true => pick(rng, [Pattern::Allreduce, scatter, scatter, gather, gather]),
        false => Pattern::Allreduce,
    }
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
    let Operation { pattern, value_type, len, .. } = operation;
    let len = len as usize * if pattern.is_gather() { 1 } else { pattern.segments() as usize };
    let is_wide = value_type == ValueType::F32AsBf16;
    let held = if is_wide { value_type } else { value_type.in_memory() };
    let (size, mut bytes) = (held.wire_size(), Vec::new());
    for _ in 0..len.min(PERIOD) {
        let mut bits = match Format::of(held) {
            Some(format) => random_float(format, scale, rng),
            None => rng.u64(..),
        };
        // One value that is not finite hides the rest of its group.
        while let Some(format) = Format::of(held).filter(|_| value_type.is_mxfp8())
            && bits % format.sign() >= format.infinity() - 1
            && rng.u8(..16) > 0
        {
            bits = random_float(format, scale, rng);
        }
        if is_wide {
            // These lower bits are rounded away. They would turn an infinity into NaN.
            let is_finite = bits & 0x7f80 != 0x7f80;
            bytes.extend((u16::from(is_finite) * rng.u16(..0x8000)).to_le_bytes());
        }
        bytes.extend_from_slice(&bits.to_le_bytes()[..size]);
    }
    let size = size << u8::from(is_wide);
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
            let len = (large_len(launch, rng) / agreed.value_type.wire_size()) as u64
                / u64::from(agreed.pattern.segments());
            let len = pick(rng, [1, len, len]);
            let other = Operation { len: len + u64::from(len == agreed.len), ..agreed };
            calls[at] = random_input(other, 0, rng);
        }
        _ => loop {
            let block = (launch.payload / agreed.value_type.wire_size()) as u64;
            let change = pick(rng, [1, block, block * launch.window as u64]);
            let lens = [0, agreed.len + change, agreed.len.saturating_sub(change)];
            let other = match rng.u8(..if launch.has_every_call { 6 } else { 3 }) {
                0 => Operation { value_type: random_type(launch, rng), ..agreed },
                1 => Operation { op: pick(rng, Op::ALL), ..agreed },
                2 => Operation { len: pick(rng, lens), ..agreed },
                _ => Operation { pattern: random_pattern(launch, rng), ..agreed },
            };
            if as_sent(other) != as_sent(agreed) && other.is_defined() {
                return calls[at] = random_input(other, 0, rng);
            }
        },
    }
}
