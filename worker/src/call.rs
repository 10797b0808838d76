//! [`Call`], the handle to an allreduce in progress, and the buffers that such a call holds.

use std::{
    fmt,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use bytemuck::{cast_slice, cast_slice_mut};
use swml_wire::native::Operation;

use crate::{
    Error, Number, Reduction,
    fork::{self, ProcessLocal},
    tensor::Tensor,
};

/// An allreduce that has been started. It holds the buffers `B` until it ends.
///
/// A worker's calls end in the order in which they began. Dropping the handle does not stop one.
#[must_use = "only the handle says whether the call succeeded"]
pub struct Call<B>(ProcessLocal<Arc<Completion<B>>>);

struct Completion<B> {
    outcome: Mutex<Option<Result<B, Error>>>,
    has_ended: Condvar,
}

impl<B> Completion<B> {
    fn outcome(&self) -> MutexGuard<'_, Option<Result<B, Error>>> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<B> Call<B> {
    /// Waits up to `timeout` for the call to end, and returns whether it has.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        if self.0.is_inherited() {
            return true;
        }
        let waited =
            self.0.has_ended.wait_timeout_while(self.0.outcome(), timeout, |it| it.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.is_some()
    }

    /// Whether the call has ended, well or not.
    pub fn is_done(&self) -> bool {
        self.0.is_inherited() || self.0.outcome().is_some()
    }

    /// Waits for the call to end, and gives its buffers back.
    pub fn wait(self) -> Result<B, Error> {
        if self.0.is_inherited() {
            return Err(fork::refusal());
        }
        let waited = self.0.has_ended.wait_while(self.0.outcome(), |outcome| outcome.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).take().expect("the wait has seen it")
    }
}

impl<B> fmt::Debug for Call<B> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Call").field("is_done", &self.is_done()).finish()
    }
}

/// Finds the input, unless the call is in place, and the output in a call's buffers.
pub(crate) type View<T, B> = fn(&mut B) -> (Option<&[T]>, &mut [T]);

/// The worker's end of a [`Call`].
pub(crate) struct Pending<T, B> {
    /// They are there until the call ends.
    buffers: Option<B>,
    view: View<T, B>,
    reduction: Reduction,
    completion: Arc<Completion<B>>,
}

impl<T: Number, B> Pending<T, B> {
    pub fn new(buffers: B, view: View<T, B>, reduction: Reduction) -> (Box<Self>, Call<B>) {
        let completion =
            Arc::new(Completion { outcome: Mutex::new(None), has_ended: Condvar::new() });
        let (call, buffers) = (Call(ProcessLocal::new(completion.clone())), Some(buffers));
        (Box::new(Self { buffers, view, reduction, completion }), call)
    }

    fn view(&mut self) -> (Option<&[T]>, &mut [T]) {
        (self.view)(self.buffers.as_mut().expect("the call has not ended"))
    }
}

impl<T, B> Pending<T, B> {
    fn end(&mut self, outcome: Result<(), Error>) {
        if let Some(buffers) = self.buffers.take() {
            *self.completion.outcome() = Some(outcome.map(|()| buffers));
            self.completion.has_ended.notify_all();
        }
    }
}

impl<T: Number, B: Send> Tensor for Pending<T, B> {
    fn operation(&mut self) -> Result<Operation, Error> {
        let (input, output) = self.view();
        match (input.map(<[T]>::len), output.len()) {
            (Some(input), output) if input != output => Err(Error::Invalid(format!(
                "the input has {input} elements and the output {output}: give both the same length"
            ))),
            (_, len) => self.reduction.of::<T>(len),
        }
    }

    #[inline]
    fn buffers(&mut self) -> (Option<&[u8]>, &mut [u8]) {
        let (input, output) = self.view();
        (input.map(cast_slice), cast_slice_mut(output))
    }

    fn finish(mut self: Box<Self>, outcome: Result<(), Error>) {
        self.end(outcome);
    }
}

/// A call that the worker gives up, even by a panic, must not leave its caller waiting.
impl<T, B> Drop for Pending<T, B> {
    fn drop(&mut self) {
        self.end(Err(Error::Poisoned));
    }
}
