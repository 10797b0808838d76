//! The values of a call, in memory that a Python object owns.

// Python gives the memory by its address.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use swml_worker::Number;

/// The tuple `(owner, address, count, type)`, as `_native.pyi` describes it.
#[derive(FromPyObject)]
pub struct Memory(
    #[expect(dead_code, reason = "it keeps the memory")] Py<PyAny>,
    usize,
    usize,
    String,
);

impl Memory {
    pub fn type_name(&self) -> &str {
        &self.3
    }
}

impl<T: Number> AsMut<[T]> for Memory {
    fn as_mut(&mut self) -> &mut [T] {
        let Self(_, address, count, _) = *self;
        if count == 0 {
            return &mut [];
        }
        // SAFETY: the package passes only aligned, writable memory with `count` values of the type
        // that `with_type` chose, which the owner keeps, and which no other unfinished call uses.
        unsafe { std::slice::from_raw_parts_mut(address as *mut T, count) }
    }
}

/// Evaluates `$body` with `$number` as the type of the values in `$memory`.
macro_rules! with_type {
    ($memory:expr, $number:ident => $body:expr) => {
        with_type!($memory, $number, $body, "i32" i32, "i64" i64, "f16" swml_worker::f16,
            "bf16" swml_worker::bf16, "f32" f32, "f64" f64)
    };
    ($memory:expr, $number:ident, $body:expr, $($name:literal $type:ty),+) => {
        match $memory.type_name() {
            $($name => {
                type $number = $type;
                Ok($body)
            })+
            other => Err(swml_worker::Error::Invalid(format!("there is no type {other:?}"))),
        }
    };
}

pub(crate) use with_type;
