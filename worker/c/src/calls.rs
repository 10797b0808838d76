//! The functions of `swml.h` that make collective calls.

use std::ffi::{c_uint, c_void};

use swml_worker::{Call, Collective, Error, Op, ValueType};

use crate::{
    Handle, Place, Rank, hand_out, memory,
    status::{Status, choose, guard, required},
};

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_allreduce(
    worker: Option<&Rank>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    value_type: c_uint,
    op: c_uint,
) -> Status {
    // SAFETY: The caller lends the buffers until this function returns.
    unsafe { Arguments { kind: Kind::Allreduce, input, output, count, value_type, op }.run(worker) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_allreduce_start(
    worker: Option<&Rank>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    value_type: c_uint,
    op: c_uint,
    call: Place<Handle<Call<()>>>,
) -> Status {
    // SAFETY: The caller lends the buffers until `swml_wait` has seen the call end.
    unsafe {
        Arguments { kind: Kind::Allreduce, input, output, count, value_type, op }
            .start(worker, call)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_reduce_scatter(
    worker: Option<&Rank>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    value_type: c_uint,
    op: c_uint,
) -> Status {
    // SAFETY: The caller lends the buffers until this function returns.
    unsafe {
        Arguments { kind: Kind::ReduceScatter, input, output, count, value_type, op }.run(worker)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_reduce_scatter_start(
    worker: Option<&Rank>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    value_type: c_uint,
    op: c_uint,
    call: Place<Handle<Call<()>>>,
) -> Status {
    // SAFETY: The caller lends the buffers until `swml_wait` has seen the call end.
    unsafe {
        Arguments { kind: Kind::ReduceScatter, input, output, count, value_type, op }
            .start(worker, call)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_allgather(
    worker: Option<&Rank>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    value_type: c_uint,
) -> Status {
    // SAFETY: The caller lends the buffers until this function returns.
    unsafe {
        Arguments { kind: Kind::AllGather, input, output, count, value_type, op: 0 }.run(worker)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_allgather_start(
    worker: Option<&Rank>,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    value_type: c_uint,
    call: Place<Handle<Call<()>>>,
) -> Status {
    // SAFETY: The caller lends the buffers until `swml_wait` has seen the call end.
    unsafe {
        Arguments { kind: Kind::AllGather, input, output, count, value_type, op: 0 }
            .start(worker, call)
    }
}

enum Kind {
    Allreduce,
    ReduceScatter,
    AllGather,
}

struct Arguments {
    kind: Kind,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    value_type: c_uint,
    op: c_uint,
}

impl Arguments {
    /// # Safety
    ///
    /// The conditions are those of [`Arguments::describe`].
    unsafe fn run(self, worker: Option<&Rank>) -> Status {
        guard(|| {
            let worker = required(worker, "worker")?;
            // SAFETY: That is this function's condition.
            let collective = unsafe { self.describe(worker) };
            worker.run(collective.inspect_err(|_| worker.refuse())?, || worker.should_stop.ask())
        })
    }

    /// # Safety
    ///
    /// The conditions are those of [`Arguments::describe`].
    unsafe fn start(self, worker: Option<&Rank>, call: Place<Handle<Call<()>>>) -> Status {
        let status = hand_out(call, "call", || {
            let worker = required(worker, "worker")?;
            // SAFETY: That is this function's condition.
            worker.submit(unsafe { self.describe(worker) }?, ())
        });
        if let Some(worker) = worker.filter(|_| status != Status::Ok) {
            worker.refuse();
        }
        status
    }

    /// # Safety
    ///
    /// The conditions are those of the function of [`Collective`] for this kind of call.
    unsafe fn describe(self, worker: &Rank) -> Result<Collective, Error> {
        let Self { kind, input, output, count, .. } = self;
        let value_type = choose(&ValueType::ALL, self.value_type, "swml_type")?;
        let op = choose(&Op::ALL, self.op, "swml_op")?;
        let (from, to, place) = (input.cast(), output.cast(), worker.place());
        // SAFETY: That is this function's condition.
        let collective = unsafe {
            match kind {
                Kind::Allreduce => Collective::allreduce(from, to, count, value_type, op),
                Kind::ReduceScatter => {
                    Collective::reduce_scatter(from, to, count, value_type, op, place)
                }
                Kind::AllGather => Collective::all_gather(from, to, count, value_type, place),
            }
        }?;
        let [input_bytes, output_bytes] = collective.lens();
        memory::check(input, input_bytes, "input")?;
        if (input, input_bytes) != (output, output_bytes) {
            memory::check(output, output_bytes, "output")?;
        }
        Ok(collective)
    }
}
