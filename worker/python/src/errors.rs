//! Turns the worker's errors into the exceptions of `swml/_errors.py`.

use pyo3::{exceptions::PyValueError, prelude::*, types::PyType};
use swml_worker::Error;

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let name = match error {
        Error::Invalid(text) => return PyValueError::new_err(text.clone()),
        Error::Unreachable { .. } | Error::PathBlocked(_) => "UnreachableError",
        Error::Refused(_) => "RefusedError",
        Error::RanksMissing { .. } | Error::Stalled { .. } => "StalledError",
        // A host's leader tells its followers of a mismatch only by leaving.
        Error::RankLeft { reason, .. } if reason.contains(&Error::Mismatch.to_string()) => {
            "MismatchError"
        }
        Error::RankLeft { .. } | Error::JobEnded(_) | Error::SwitchStopped { .. } => {
            "JobEndedError"
        }
        Error::Mismatch => "MismatchError",
        Error::Cancelled => "CancelledError",
        _ => "Error",
    };
    let class = || Ok(py.import("swml._errors")?.getattr(name)?.cast_into::<PyType>()?);
    class().map_or_else(|failure| failure, |class| PyErr::from_type(class, error.to_string()))
}
