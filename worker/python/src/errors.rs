//! Turns the worker's errors into the exceptions of `swml/_errors.py`, and lets signals end a wait.

use pyo3::{exceptions::PyValueError, prelude::*, types::PyType};
use swml_worker::Error;

/// Runs `wait` without the GIL. The function that it gets runs Python's signal handlers, and says
/// whether one has raised an exception, which then takes the place of the outcome.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    wait: impl FnOnce(&mut dyn FnMut() -> bool) -> Result<T, Error> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let outcome = py.detach(|| {
        wait(&mut || {
            raised = raised.take().or_else(|| Python::attach(|py| py.check_signals().err()));
            raised.is_some()
        })
    });
    raised.map_or_else(|| outcome.map_err(|error| exception(py, &error)), Err)
}

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let name = match error {
        Error::Invalid(text) => return PyValueError::new_err(text.clone()),
        Error::Unreachable { .. } | Error::PathBlocked(_) => "UnreachableError",
        Error::Refused(_) | Error::OverLimit(_) => "RefusedError",
        Error::RanksMissing { .. } | Error::Stalled { .. } => "StalledError",
        Error::Mismatch | Error::RankLeft { is_mismatch: true, .. } => "MismatchError",
        Error::RankLeft { .. } | Error::JobEnded(_) | Error::SwitchStopped { .. } => {
            "JobEndedError"
        }
        Error::Cancelled => "CancelledError",
        _ => "Error",
    };
    let class = || Ok(py.import("swml._errors")?.getattr(name)?.cast_into::<PyType>()?);
    class().map_or_else(|failure| failure, |class| PyErr::from_type(class, error.to_string()))
}
