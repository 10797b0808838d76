//! The handle to a call in progress, for which any number of threads can wait.

use std::{
    sync::{OnceLock, PoisonError, RwLock},
    time::{Duration, Instant},
};

use pyo3::prelude::*;
use swml_worker::Error;

use crate::{errors::exception, memory::Memory};

const CHECK_SIGNALS_EVERY: Duration = Duration::from_millis(100);

#[pyclass(frozen, module = "swml._native")]
pub struct Call {
    /// It is there until somebody has seen it end.
    running: RwLock<Option<swml_worker::Call<Memory>>>,
    outcome: OnceLock<Result<(), Error>>,
}

impl Call {
    pub fn new(call: swml_worker::Call<Memory>) -> Self {
        Self { running: RwLock::new(Some(call)), outcome: OnceLock::new() }
    }

    fn wait_for(&self, timeout: Duration) -> bool {
        let running = self.running.read().unwrap_or_else(PoisonError::into_inner);
        running.as_ref().is_none_or(|call| call.wait_for(timeout))
    }
}

#[pymethods]
impl Call {
    fn is_done(&self) -> bool {
        self.wait_for(Duration::ZERO)
    }

    fn wait_for_end(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let timeout = Duration::try_from_secs_f64(timeout.max(0.0)).unwrap_or(Duration::MAX);
        let began = Instant::now();
        while !self.is_done() {
            let left = timeout.saturating_sub(began.elapsed());
            if left.is_zero() {
                return Ok(false);
            }
            py.detach(|| self.wait_for(left.min(CHECK_SIGNALS_EVERY)));
            py.check_signals()?;
        }
        Ok(true)
    }

    /// Raises the error of a call that has ended.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        // Releasing the memory can run Python code, so that happens once no lock is held.
        let mut memory = None;
        let outcome = self.outcome.get_or_init(|| {
            let call = self.running.write().unwrap_or_else(PoisonError::into_inner).take();
            call.expect("only this takes it").wait().map(|ended| memory = Some(ended))
        });
        outcome.as_ref().copied().map_err(|error| exception(py, error))
    }
}
