//! A call, on memory that Python objects own.

use pyo3::prelude::*;
use swml_worker::{Collective, Error, Op, Place, Reduction, ValueType};

/// The tuple of that name in `_native.pyi`.
#[derive(FromPyObject)]
pub struct Description(pub Py<PyAny>, String, usize, usize, usize, String, String, String);

impl Description {
    /// # Safety
    ///
    /// The addresses must have the values that the pattern needs until the call has ended, and the
    /// output's must be writable. Nothing but the same worker's calls may use them meanwhile.
    pub unsafe fn collective(&self, place: Place) -> Result<Collective, Error> {
        use ValueType::{Bf16, Byte, F16, F32, F64, I32, I64};
        let Self(_, pattern, input, output, count, value_type, op, wire) = self;
        let (input, output, count) = (*input as *const u8, *output as *mut u8, *count);
        let op = named([Op::Sum, Op::Avg, Op::Min, Op::Max], op, "operator")?;
        let reduction = match wire.as_str() {
            "bf16" => Reduction::bf16_on_wire(op),
            "mxfp8" => Reduction::mxfp8_on_wire(op),
            _ => op.into(),
        };
        let in_memory = named([I32, I64, F16, Bf16, F32, F64, Byte], value_type, "type")?;
        let value_type = reduction.value_type(in_memory)?;
        // SAFETY: that is this function's condition.
        unsafe {
            match pattern.as_str() {
                "reduce_scatter" => {
                    Collective::reduce_scatter(input, output, count, value_type, op, place)
                }
                "all_gather" => Collective::all_gather(input, output, count, value_type, place),
                _ => Collective::allreduce(input, output, count, value_type, op),
            }
        }
    }
}

fn named<T: ToString + Copy, const N: usize>(
    all: [T; N],
    name: &str,
    what: &str,
) -> Result<T, Error> {
    all.into_iter().find(|it| it.to_string() == name).ok_or_else(|| {
        let names = all.map(|it| it.to_string()).join(", ");
        Error::Invalid(format!("the {what} is one of {names}, not {name:?}"))
    })
}
