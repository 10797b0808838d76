//! The values of a call, in memory that a Python object owns.

use pyo3::prelude::*;
use swml_worker::{Collective, Error, Op, Reduction, ValueType};

/// The tuple `(owner, address, count, type)`, as `_native.pyi` describes it.
#[derive(FromPyObject)]
pub struct Memory(pub Py<PyAny>, usize, usize, String);

impl Memory {
    /// # Safety
    ///
    /// The address must have that many writable values until the call has ended, and nothing but
    /// the same worker's calls may use them meanwhile.
    pub unsafe fn allreduce(&self, op: &str, bf16_on_wire: bool) -> Result<Collective, Error> {
        use ValueType::{Bf16, F16, F32, F64, I32, I64};
        let (values, count) = (self.1 as *mut u8, self.2);
        let op = named([Op::Sum, Op::Avg, Op::Min, Op::Max], op, "operator")?;
        let reduction = if bf16_on_wire { Reduction::bf16_on_wire(op) } else { op.into() };
        let in_memory = named([I32, I64, F16, Bf16, F32, F64], &self.3, "type")?;
        // SAFETY: that is this function's condition.
        unsafe {
            Collective::allreduce(values, values, count, reduction.value_type(in_memory)?, op)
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
