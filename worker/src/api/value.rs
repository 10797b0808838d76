//! The types of values, and how a call combines them.

// A descriptor of a call keeps pointers to its slices.
#![allow(unsafe_code)]

use half::{bf16, f16};
use swml_wire::native::{Op, ValueType};
use swml_worker_core::{Collective, Error};

/// A type that can be reduced: `i32`, `i64`, [`f16`], [`bf16`], `f32` or `f64`.
pub trait Number: Gatherable {}

/// A type that can be gathered: a [`Number`], or `u8` for the bytes of any other.
pub trait Gatherable: bytemuck::Pod + Send + sealed::Sealed {}

pub(super) mod sealed {
    pub trait Sealed {
        const TYPE: super::ValueType;
    }
}

macro_rules! types {
    ($($number:ty: $name:ident),+) => {$(
        impl sealed::Sealed for $number {
            const TYPE: ValueType = ValueType::$name;
        }
        impl Gatherable for $number {}
    )+};
}

types!(i32: I32, i64: I64, f16: F16, bf16: Bf16, f32: F32, f64: F64, u8: Byte);

impl Number for i32 {}
impl Number for i64 {}
impl Number for f16 {}
impl Number for bf16 {}
impl Number for f32 {}
impl Number for f64 {}

/// A type that every switch can sum: `i32` or `f32`.
pub trait Element: Number {}

impl Element for i32 {}
impl Element for f32 {}

/// An operator, and the form in which values travel. An [`Op`] converts into one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reduction {
    op: Op,
    wire: Wire,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Wire {
    #[default]
    Exact,
    Bf16,
    Mxfp8,
}

impl From<Op> for Reduction {
    fn from(op: Op) -> Self {
        Self { op, wire: Wire::Exact }
    }
}

impl Reduction {
    /// Halves an `f32` call's traffic. Its inputs and its results are rounded to `bf16`.
    pub fn bf16_on_wire(op: Op) -> Self {
        Self { op, wire: Wire::Bf16 }
    }

    /// Sends a sum or an average of `f32` or `bf16` as 8-bit floats, whose error is a few percent.
    /// `docs/concepts/floats.md` has the bound.
    pub fn mxfp8_on_wire(op: Op) -> Self {
        Self { op, wire: Wire::Mxfp8 }
    }

    /// The operator.
    pub fn op(self) -> Op {
        self.op
    }

    /// The type of a call whose values have `in_memory`.
    pub fn value_type(self, in_memory: ValueType) -> Result<ValueType, Error> {
        let problem = match (in_memory, self.wire) {
            (own, Wire::Exact) => return Ok(own),
            (ValueType::F32, Wire::Bf16) => return Ok(ValueType::F32AsBf16),
            (ValueType::F32, Wire::Mxfp8) => return Ok(ValueType::F32AsMxfp8),
            (ValueType::Bf16, Wire::Mxfp8) => return Ok(ValueType::Bf16AsMxfp8),
            (own, Wire::Bf16) => format!("only f32 can travel as bf16, not {own}"),
            (own, Wire::Mxfp8) => format!("only f32 and bf16 can travel as mxfp8, not {own}"),
        };
        Err(Error::Invalid(problem))
    }

    /// Without an `input`, the call is in place.
    ///
    /// # Safety
    ///
    /// The slices must stay valid, and unused, until the call has ended.
    pub(super) unsafe fn of<T: Number>(
        self,
        input: Option<&[T]>,
        output: &mut [T],
    ) -> Result<Collective, Error> {
        let (count, output) = (output.len(), output.as_mut_ptr());
        if let Some(input) = input.map(<[T]>::len).filter(|&len| len != count) {
            return Err(Error::Invalid(format!(
                "the input has {input} elements and the output {count}: give both the same length"
            )));
        }
        let (input, value_type) =
            (input.map_or(output.cast_const(), <[T]>::as_ptr), self.value_type(T::TYPE)?);
        // SAFETY: both have `count` elements of that type, and the rest is this function's condition.
        unsafe { Collective::allreduce(input.cast(), output.cast(), count, value_type, self.op) }
    }
}
