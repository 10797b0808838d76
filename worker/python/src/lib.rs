//! `swml._native`, the private half of the Python package. `swml/_native.pyi` has its interface.
//!
//! It takes memory by its address, so that NumPy is not needed to build it. Every
//! wait releases the GIL and runs Python's signal handlers.

#![allow(unsafe_code, reason = "Python gives memory by its address")]

mod call;
mod description;
mod errors;
mod worker;

use pyo3::prelude::*;
use swml_worker::Environment;
use tracing::level_filters::LevelFilter;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // Python's logging would need the GIL on the worker's threads, so this writes the lines itself.
    Environment::read().start_log(LevelFilter::INFO);

    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<call::Call>()?;
    module.add_class::<worker::Worker>()
}
