//! The handle to a call in progress, for which any number of threads can wait.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use pyo3::prelude::*;

use crate::errors::exception;

const CHECK_SIGNALS_EVERY: Duration = Duration::from_millis(100);

/// The object that keeps a call's memory. The handle lets go of it once the call has ended.
pub type Owner = Arc<Mutex<Option<Py<PyAny>>>>;

#[pyclass(frozen, module = "swml._native")]
pub struct Call(pub swml_worker::Call<Owner>, pub Owner);

#[pymethods]
impl Call {
    fn is_done(&self) -> bool {
        self.0.is_done()
    }

    fn wait_for_end(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let timeout = Duration::try_from_secs_f64(timeout.max(0.0)).unwrap_or(Duration::MAX);
        let began = Instant::now();
        while !self.is_done() {
            let left = timeout.saturating_sub(began.elapsed());
            if left.is_zero() {
                return Ok(false);
            }
            py.detach(|| self.0.wait_for(left.min(CHECK_SIGNALS_EVERY)));
            py.check_signals()?;
        }
        Ok(true)
    }

    /// Raises the error of a call that has ended.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        let Some(outcome) = self.0.outcome(Duration::ZERO) else { return Ok(()) };
        // Releasing the memory can run Python code, so that happens once the lock is free.
        let owner = self.1.lock().expect("no holder panics").take();
        drop(owner);
        outcome.map_err(|error| exception(py, &error))
    }
}
