//! Runs Python's signal handlers during a wait that has released the GIL.

use std::cell::Cell;

use pyo3::prelude::*;
use swml_worker::Error;

use crate::errors::exception;

thread_local! {
    static IS_IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// Runs `wait` without the GIL. The function that it gets says whether a handler has raised an
/// exception, which then takes the place of the outcome.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    wait: impl FnOnce(&mut dyn FnMut() -> bool) -> Result<T, Error> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let outcome = py.detach(|| {
        wait(&mut || {
            let was_in_handler = IS_IN_HANDLER.replace(true);
            raised = raised.take().or_else(|| Python::attach(|py| py.check_signals().err()));
            IS_IN_HANDLER.set(was_in_handler);
            raised.is_some()
        })
    });
    raised.map_or_else(|| outcome.map_err(|error| exception(py, &error)), Err)
}

/// Whether this thread runs a handler in the middle of such a wait, whose locks it still holds.
pub fn is_in_handler() -> bool {
    IS_IN_HANDLER.get()
}
