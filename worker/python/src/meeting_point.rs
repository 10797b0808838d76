//! Where the ranks of a job without a daemon meet.

use pyo3::prelude::*;

use crate::errors::exception;

/// It closes when its last reference goes.
#[pyclass(frozen, module = "swml._native")]
pub struct MeetingPoint(swml_worker::MeetingPoint);

#[pymethods]
impl MeetingPoint {
    #[new]
    fn new(py: Python<'_>, job: &str) -> PyResult<Self> {
        swml_worker::MeetingPoint::open(job).map(Self).map_err(|error| exception(py, &error))
    }

    #[getter]
    fn controller(&self) -> &str {
        self.0.controller()
    }
}
