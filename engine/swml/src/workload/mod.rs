//! Calls with known results, which `swml allreduce` and `swml demo` time and check.

mod case;

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use case::{Case, Pattern, check};
use clap::ValueEnum;
use serde::Serialize;
use swml_worker::{Number, Op, Reduction, Worker, bf16, f16, float_error_bound};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum ElementType {
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
    /// f32 that travels as bf16
    F32AsBf16,
    /// f32 that travels as 8-bit floats
    F32AsMxfp8,
    /// bf16 that travels as 8-bit floats
    Bf16AsMxfp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    Allreduce,
    ReduceScatter,
    AllGather,
}

/// A call to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Task {
    pub call: Collective,
    pub r#type: ElementType,
    /// An all-gather has none.
    pub op: Option<Op>,
    /// This counts all segments.
    pub elements: usize,
}

impl Task {
    pub fn allreduce(r#type: ElementType, op: Op, elements: usize) -> Self {
        Self { call: Collective::Allreduce, r#type, op: Some(op), elements }
    }

    /// Turns an allreduce into the nearest call of that kind that so many ranks can make.
    pub fn into_call(self, call: Collective, workers: usize) -> Self {
        let elements = self.elements.div_ceil(workers).saturating_mul(workers);
        let in_memory = match self.r#type {
            ElementType::F32AsBf16 | ElementType::F32AsMxfp8 => ElementType::F32,
            ElementType::Bf16AsMxfp8 => ElementType::Bf16,
            exact => exact,
        };
        match call {
            Collective::Allreduce => self,
            Collective::ReduceScatter => Self { call, elements, ..self },
            Collective::AllGather => Self { call, r#type: in_memory, op: None, elements },
        }
    }
}

/// A rank that makes up its own values.
pub struct Workload {
    pub worker: Worker,
    rank: i32,
    workers: i32,
    embeds: bool,
    calls: u32,
    /// Every type's values lie here, so that calls do not fault pages in.
    memory: Vec<u64>,
}

impl Workload {
    pub fn join(options: &swml_worker::Options) -> Result<Self> {
        let (rank, workers) = (options.rank as i32, options.workers as i32);
        Ok(Self {
            worker: Worker::join(options)?,
            rank,
            workers,
            embeds: options.embed,
            calls: 0,
            memory: Vec::new(),
        })
    }

    /// Makes one call, checks every result, and returns how long the call alone took.
    pub fn call(&mut self, task: Task) -> Result<Duration> {
        let op = task.op.unwrap_or_default();
        self.calls = self.calls.wrapping_add(1);
        let case = Case {
            call: self.calls,
            op,
            rank: self.rank,
            workers: self.workers,
            embeds: self.embeds,
            gathered: (task.call == Collective::AllGather).then(|| self.segment_len(task)),
        };
        let plain = Reduction::from(op);
        let widened = |value| bf16::from_f64(value).to_f32();
        match task.r#type {
            ElementType::I32 => self.run(task, plain, case.integers(|value| value as i32, 0)),
            ElementType::I64 => self.run(task, plain, case.integers(|value| value, 29)),
            ElementType::F16 => {
                self.run(task, plain, case.floats(Pattern::short, 11, f16::from_f64))
            }
            ElementType::Bf16 => {
                self.run(task, plain, case.floats(Pattern::short, 8, bf16::from_f64))
            }
            ElementType::F64 => {
                self.run(task, plain, case.floats(Pattern::float, 53, |value| value))
            }
            ElementType::F32AsBf16 => {
                self.run(task, Reduction::bf16_on_wire(op), case.floats(Pattern::short, 8, widened))
            }
            ElementType::F32AsMxfp8 => self.run_mxfp8(task, case, |value| value as f32),
            ElementType::Bf16AsMxfp8 => self.run_mxfp8(task, case, bf16::from_f64),
            ElementType::F32 => {
                let (own, rounded, is_near) = case.floats(Pattern::float, 24, |value| value as f32);
                // The Tofino's format sums in fixed point.
                let is_close = |index, sum: f32| {
                    let exact = case.total().float(index);
                    let bound =
                        float_error_bound(case.workers as usize, case.largest_float(), exact);
                    is_near(index, sum) || op == Op::Sum && (f64::from(sum) - exact).abs() <= bound
                };
                self.run(task, plain, (own, rounded, is_close))
            }
        }
    }

    fn run_mxfp8<T: Number + PartialEq + fmt::Debug + Into<f64>>(
        &mut self,
        task: Task,
        case: Case,
        round: impl Fn(f64) -> T + Copy,
    ) -> Result<Duration> {
        let (own, expected, _) = case.floats(Pattern::short, 8, round);
        let is_close = |index, result: T| case.is_within_mxfp8(index, result.into());
        self.run(task, Reduction::mxfp8_on_wire(case.op), (own, expected, is_close))
    }

    /// An allreduce works in place, and has no segments.
    fn segment_len(&self, task: Task) -> usize {
        if task.call == Collective::Allreduce { 0 } else { task.elements / self.workers as usize }
    }

    /// The functions give this rank's value and the expected result, and say if another will do.
    fn run<T: Number + PartialEq + fmt::Debug>(
        &mut self,
        task: Task,
        reduction: Reduction,
        (own, expected, is_close): (
            impl Fn(usize) -> T,
            impl Fn(usize) -> T,
            impl Fn(usize, T) -> bool,
        ),
    ) -> Result<Duration> {
        let (len, segment_len) = (task.elements, self.segment_len(task));
        let words = len.saturating_add(segment_len).div_ceil(size_of::<u64>() / size_of::<T>());
        let more = words.saturating_sub(self.memory.len());
        self.memory
            .try_reserve_exact(more)
            .with_context(|| format!("no room for {len} elements"))?;
        self.memory.resize(self.memory.len() + more, 0);
        let memory = &mut bytemuck::cast_slice_mut(&mut self.memory)[..len + segment_len];
        let (whole, segment) = memory.split_at_mut(len);
        let first = self.rank as usize * segment_len;
        let (input, from) = match task.call {
            Collective::AllGather => (&mut *segment, first),
            _ => (&mut *whole, 0),
        };
        input.iter_mut().enumerate().for_each(|(index, value)| *value = own(from + index));

        let started = Instant::now();
        match task.call {
            Collective::Allreduce => self.worker.allreduce_with(whole, reduction),
            Collective::ReduceScatter => self.worker.reduce_scatter(whole, segment, reduction),
            Collective::AllGather => self.worker.all_gather(segment, whole),
        }?;
        let time = started.elapsed();
        match task.call {
            Collective::Allreduce => check(whole, 0, expected, is_close),
            Collective::ReduceScatter => check(segment, first, expected, is_close),
            Collective::AllGather => check(whole, 0, expected, |_, _| false),
        }?;
        Ok(time)
    }
}
