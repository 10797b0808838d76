//! The one descriptor of a call.

// A call outlives the function that starts it, so the compiler cannot check its borrows.
#![allow(unsafe_code)]

use std::{ops::Range, ptr::NonNull, time::Duration};

use swml_wire::native::{Op, Operation, Pattern, ValueType};

use crate::{Error, Piece, tofino};

/// Values are copied into packets as they are.
const _: () = assert!(cfg!(target_endian = "little"));

/// MXFP8 would save a call of this many values no time, and such calls carry losses and norms.
const MOST_EXACT_VALUES: usize = 256;

/// A rank's place in its job, which says how many segments a call has and which is the rank's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// From 0.
    pub rank: u16,
    /// The number of ranks.
    pub ranks: u16,
}

/// What a call does, and to which memory. Whatever exists of this type has been checked.
#[derive(Debug)]
pub struct Collective {
    operation: Operation,
    rank: u16,
    input: *const u8,
    output: *mut u8,
    lens: [usize; 2],
}

// SAFETY: its maker has lent the memory to the call, whichever threads run that.
unsafe impl Send for Collective {}

impl Collective {
    /// Describes an allreduce of `count` elements, which is in place if the pointers are equal.
    ///
    /// # Safety
    ///
    /// Each pointer must be null, or have `count` elements until the call has ended. Meanwhile,
    /// nothing but the same worker's calls may write either buffer or read the output.
    pub unsafe fn allreduce(
        input: *const u8,
        output: *mut u8,
        count: usize,
        value_type: ValueType,
        op: Op,
    ) -> Result<Self, Error> {
        Self::new(Operation::allreduce(value_type, op, count as u64), 0, input, output)
    }

    /// Describes a reduce-scatter, whose `output` may be the rank's own segment of `input`.
    ///
    /// # Safety
    ///
    /// As for [`Collective::allreduce`], but `input` has `count` elements for each rank.
    pub unsafe fn reduce_scatter(
        input: *const u8,
        output: *mut u8,
        count: usize,
        value_type: ValueType,
        op: Op,
        Place { rank, ranks }: Place,
    ) -> Result<Self, Error> {
        let (pattern, len) = (Pattern::ReduceScatter(ranks), count as u64);
        Self::new(Operation { pattern, value_type, op, len }, rank, input, output)
    }

    /// Describes an all-gather, whose `input` may be the rank's own segment of `output`.
    ///
    /// # Safety
    ///
    /// As for [`Collective::allreduce`], but `output` has `count` elements for each rank.
    pub unsafe fn all_gather(
        input: *const u8,
        output: *mut u8,
        count: usize,
        value_type: ValueType,
        Place { rank, ranks }: Place,
    ) -> Result<Self, Error> {
        let (pattern, op, len) = (Pattern::AllGather(ranks), Op::default(), count as u64);
        Self::new(Operation { pattern, value_type, op, len }, rank, input, output)
    }

    fn new(
        mut operation: Operation,
        rank: u16,
        input: *const u8,
        output: *mut u8,
    ) -> Result<Self, Error> {
        let Operation { pattern, value_type, len, .. } = operation;
        let (count, size) = (len as usize, value_type.in_memory().wire_size());
        let nothing = NonNull::<u64>::dangling().as_ptr().cast::<u8>();
        let (input, output) =
            if count == 0 { (nothing.cast_const(), nothing) } else { (input, output) };
        let all = count.saturating_mul(pattern.segments() as usize);
        let counts = if pattern.is_gather() { [count, all] } else { [all, count] };
        let lens = counts.map(|count| count.saturating_mul(size));
        for (at, (name, start)) in [("input", input), ("output", output)].into_iter().enumerate() {
            let problem = if start.is_null() {
                "must not be NULL".into()
            } else if !start.addr().is_multiple_of(size) {
                format!("must be aligned to {size} bytes")
            } else if start.addr().saturating_add(lens[at]) > isize::MAX as usize {
                format!("cannot have {} elements: check the count", counts[at])
            } else {
                continue;
            };
            return Err(Error::Invalid(format!("`{name}` {problem}")));
        }
        if !operation.is_defined() {
            return Err(Error::Invalid(explain_undefined(operation)));
        }
        if value_type.is_mxfp8() && all <= MOST_EXACT_VALUES {
            operation.value_type = value_type.in_memory();
        }
        let collective = Self { operation, rank, input, output, lens };
        collective.check_overlap().map(|()| collective)
    }

    fn check_overlap(&self) -> Result<(), Error> {
        let ([input, output], pattern) = (self.addresses(), self.operation.pattern);
        let (whole, own) = if pattern.is_gather() { (&output, &input) } else { (&input, &output) };
        if !overlap(whole, own)
            || own.start.checked_sub(whole.start) == own.len().checked_mul(self.rank.into())
        {
            return Ok(());
        }
        let in_place = match pattern {
            Pattern::Allreduce => "the same buffer",
            Pattern::ReduceScatter(_) => "this rank's segment of the input as the output",
            Pattern::AllGather(_) => "this rank's segment of the output as the input",
        };
        Err(Error::Invalid(format!(
            "`input` and `output` overlap: pass {in_place}, or separate ones"
        )))
    }

    /// The length of the longer buffer.
    pub fn bytes(&self) -> usize {
        self.lens[0].max(self.lens[1])
    }

    /// The bytes of the input and of the output.
    pub fn lens(&self) -> [usize; 2] {
        self.lens
    }

    pub(crate) fn operation(&self) -> Operation {
        self.operation
    }

    #[inline]
    fn addresses(&self) -> [Range<usize>; 2] {
        let [input, output] = [self.input.addr(), self.output.addr()];
        [input..input + self.lens[0], output..output + self.lens[1]]
    }

    /// Whether either call writes what the other reads or writes.
    #[inline]
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        let ([input, output], [its_input, its_output]) = (self.addresses(), other.addresses());
        overlap(&output, &its_output) | overlap(&output, &its_input) | overlap(&input, &its_output)
    }

    /// # Safety
    ///
    /// The piece must be dropped before the call ends, and no other piece that exists may write
    /// its memory or read its output.
    pub(crate) unsafe fn piece(
        &self,
        call: u64,
        (blocks, payload): (Range<u32>, usize),
        timeout: Option<Duration>,
    ) -> Piece {
        let Self { operation, rank, input, output, .. } = *self;
        Piece { call, timeout, operation, rank: rank.into(), payload, blocks, input, output }
    }
}

#[inline]
fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

fn explain_undefined(Operation { pattern, value_type, op, .. }: Operation) -> String {
    match value_type {
        _ if pattern.is_gather() => {
            format!(
                "an all-gather does not round: pass {}, not {value_type}",
                value_type.in_memory()
            )
        }
        ValueType::Byte => "bytes can only be gathered: pass the values' own type".into(),
        _ if value_type.is_mxfp8() => {
            format!("mxfp8 is for sums and averages, not the {op}: send the values as they are")
        }
        _ => format!("avg is for floats, not {value_type}: take the sum, and divide"),
    }
}

/// How a job's calls travel, which decides what they can be.
#[derive(Clone, Copy, Debug, Default)]
pub struct Format {
    /// The bytes of values in a block.
    pub block: usize,
    /// For the Tofino's format, it says why that is in use, and so what to change.
    pub tofino: Option<&'static str>,
    pub place: Place,
}

impl Format {
    pub(crate) fn check(
        self,
        &Collective { operation, rank, .. }: &Collective,
    ) -> Result<(), Error> {
        let Operation { pattern, value_type, op, len } = operation;
        let is_plain = op == Op::Sum && matches!(value_type, ValueType::I32 | ValueType::F32);
        let most = self.tofino.map_or(u32::MAX.into(), |_| tofino::MAX_BLOCKS);
        let place = Place { rank, ranks: pattern.segments() as u16 };
        Err(Error::Invalid(match self.tofino {
            Some(why) if pattern.has_owners() => {
                format!("the Tofino's format has no reduce-scatter or all-gather; {why}")
            }
            Some(why) if !is_plain => format!(
                "the Tofino's format has only the sum of i32 and f32, not the {op} of {value_type}; {why}"
            ),
            _ if pattern.has_owners() && place != self.place => {
                "the call was described for another rank or job: pass this worker's place".into()
            }
            _ if len > Operation::MAX_LEN || operation.blocks(self.block) > most => {
                format!("a call has at most {most} packets and 2^40 − 1 elements: split the slice")
            }
            _ => return Ok(()),
        }))
    }
}
