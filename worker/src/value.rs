//! The types of values, and how a call combines them.

use half::{bf16, f16};
use swml_wire::native::{Op, Operation, ValueType};

use crate::Error;

/// Values are copied into packets as they are.
const _: () = assert!(cfg!(target_endian = "little"));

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

    pub(crate) fn of<T: Number>(self, len: usize) -> Result<Operation, Error> {
        let value_type = match (T::TYPE, self.is_bf16_on_wire) {
            (own, false) => own,
            (ValueType::F32, true) => ValueType::F32AsBf16,
            (own, true) => {
                return Err(Error::Invalid(format!("only f32 can travel as bf16, not {own}")));
            }
        };
        let operation = Operation { value_type, op: self.op, len: len as u64 };
        operation.is_defined().then_some(operation).ok_or_else(|| {
            Error::Invalid(format!("avg is for floats, not {value_type}: take the sum, and divide"))
        })
    }
}
