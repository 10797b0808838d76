//! The types of values, and how a call combines them.

// A descriptor of a call keeps pointers to its slices.
#![allow(unsafe_code)]

use half::{bf16, f16};
use swml_wire::native::{Op, ValueType};
use swml_worker_core::{Collective, Error};

/// A type that can be reduced: `i32`, `i64`, [`f16`], [`bf16`], `f32` or `f64`.
pub trait Number: bytemuck::Pod + Send + sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        const TYPE: super::ValueType;
    }
}

macro_rules! numbers {
    ($($number:ty: $name:ident),+) => {$(
        impl sealed::Sealed for $number {
            const TYPE: ValueType = ValueType::$name;
        }
        impl Number for $number {}
    )+};
}

numbers!(i32: I32, i64: I64, f16: F16, bf16: Bf16, f32: F32, f64: F64);

/// A type that every switch can sum: `i32` or `f32`.
pub trait Element: Number {}

impl Element for i32 {}
impl Element for f32 {}

/// An operator, and the form in which values travel. An [`Op`] converts into one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reduction {
    op: Op,
    is_bf16_on_wire: bool,
}

impl From<Op> for Reduction {
    fn from(op: Op) -> Self {
        Self { op, is_bf16_on_wire: false }
    }
}

impl Reduction {
    /// Halves an `f32` call's traffic. Its inputs and its results are rounded to `bf16`.
    pub fn bf16_on_wire(op: Op) -> Self {
        Self { op, is_bf16_on_wire: true }
    }

    /// The type of a call whose values have `in_memory`.
    pub fn value_type(self, in_memory: ValueType) -> Result<ValueType, Error> {
        match (in_memory, self.is_bf16_on_wire) {
            (own, false) => Ok(own),
            (ValueType::F32, true) => Ok(ValueType::F32AsBf16),
            (own, true) => Err(Error::Invalid(format!("only f32 can travel as bf16, not {own}"))),
        }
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
