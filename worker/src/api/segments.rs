//! A worker's calls in which each rank has a segment: reduce-scatter and all-gather.

// Slices become pointers here, since a started call outlives its borrow.
#![allow(unsafe_code)]

use swml_worker_core::{Collective, Error, Place};

use super::{Call, Gatherable, Number, Reduction, Worker};

impl Worker {
    /// Reduces `input` over all ranks, and gives each rank one segment of the result. `input` has
    /// a segment as long as `output` for each rank, in rank order.
    pub fn reduce_scatter<T: Number>(
        &mut self,
        input: &[T],
        output: &mut [T],
        reduction: impl Into<Reduction>,
    ) -> Result<(), Error> {
        // SAFETY: `run` returns or unwinds only once the call has ended.
        let collective = unsafe { reduce_scatter(input, output, reduction.into(), self.place()) };
        self.run(collective.inspect_err(|_| self.refuse())?, || false)
    }

    /// Fills `output` with every rank's `input`, in rank order.
    pub fn all_gather<T: Gatherable>(
        &mut self,
        input: &[T],
        output: &mut [T],
    ) -> Result<(), Error> {
        // SAFETY: `run` returns or unwinds only once the call has ended.
        let collective = unsafe { all_gather(input, output, self.place()) };
        self.run(collective.inspect_err(|_| self.refuse())?, || false)
    }

    /// Begins a [reduce-scatter](Worker::reduce_scatter), as [`Worker::start`] does an allreduce.
    pub fn start_reduce_scatter<T, I, O>(
        &mut self,
        input: I,
        output: O,
        reduction: impl Into<Reduction>,
    ) -> Call<(I, O)>
    where
        T: Number,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.start_with((input, output), |(input, output)| {
            // SAFETY: the buffers stay in place, and nothing reaches them until the call has ended.
            unsafe {
                reduce_scatter((*input).as_ref(), output.as_mut(), reduction.into(), self.place())
            }
        })
    }

    /// Begins an [all-gather](Worker::all_gather), as [`Worker::start`] does an allreduce.
    pub fn start_all_gather<T, I, O>(&mut self, input: I, output: O) -> Call<(I, O)>
    where
        T: Gatherable,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        self.start_with((input, output), |(input, output)| {
            // SAFETY: the buffers stay in place, and nothing reaches them until the call has ended.
            unsafe { all_gather((*input).as_ref(), output.as_mut(), self.place()) }
        })
    }
}

/// # Safety
///
/// The slices must stay valid, and unused, until the call has ended.
unsafe fn reduce_scatter<T: Number>(
    input: &[T],
    output: &mut [T],
    reduction: Reduction,
    place: Place,
) -> Result<Collective, Error> {
    check_lengths(("input", input.len()), ("output", output.len()), place)?;
    let (count, value_type) = (output.len(), reduction.value_type(T::TYPE)?);
    let (input, output) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
    // SAFETY: the lengths have been checked, and the rest is this function's condition.
    unsafe { Collective::reduce_scatter(input, output, count, value_type, reduction.op(), place) }
}

/// # Safety
///
/// The slices must stay valid, and unused, until the call has ended.
unsafe fn all_gather<T: Gatherable>(
    input: &[T],
    output: &mut [T],
    place: Place,
) -> Result<Collective, Error> {
    check_lengths(("output", output.len()), ("input", input.len()), place)?;
    let (from, to) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
    // SAFETY: the lengths have been checked, and the rest is this function's condition.
    unsafe { Collective::all_gather(from, to, input.len(), T::TYPE, place) }
}

fn check_lengths(
    (whole, all): (&str, usize),
    (segment, count): (&str, usize),
    Place { ranks, .. }: Place,
) -> Result<(), Error> {
    if count.checked_mul(ranks.into()) == Some(all) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the {whole} has {all} elements and the {segment} {count}: make the {whole} {ranks} times \
         as long, with a segment for each rank"
    )))
}
