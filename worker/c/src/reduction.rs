//! The meaning of `swml_type` and `swml_op`.

use std::ffi::c_uint;

use swml_worker::{Op, Reduction};

use crate::status::{Failure, choose};

/// The type of the values in memory.
#[derive(Clone, Copy)]
pub enum Kind {
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

/// Evaluates `$body` with `$number` as the Rust type of a [`Kind`].
macro_rules! with_number {
    ($kind:expr, $number:ident => $body:expr) => {
        with_number!($kind, $number, $body,
            I32: i32, I64: i64, F16: swml_worker::f16, Bf16: swml_worker::bf16, F32: f32, F64: f64)
    };
    ($kind:expr, $number:ident, $body:expr, $($name:ident: $rust:ty),+) => {
        match $kind {$(
            Kind::$name => {
                type $number = $rust;
                $body
            }
        )+}
    };
}
pub(crate) use with_number;

const F32_AS_BF16: c_uint = 6;

impl Kind {
    pub fn with_reduction(value_type: c_uint, op: c_uint) -> Result<(Self, Reduction), Failure> {
        let op = choose(&[Op::Sum, Op::Min, Op::Max, Op::Avg], op, "swml_op")?;
        if value_type == F32_AS_BF16 {
            return Ok((Self::F32, Reduction::bf16_on_wire(op)));
        }
        let kinds = [Self::I32, Self::I64, Self::F16, Self::Bf16, Self::F32, Self::F64];
        Ok((choose(&kinds, value_type, "swml_type")?, op.into()))
    }

    pub fn size(self) -> usize {
        with_number!(self, T => size_of::<T>())
    }
}
