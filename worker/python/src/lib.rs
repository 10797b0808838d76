//! `swml._native`, the private half of the Python package. `swml/_native.pyi` has its interface.
//!
//! It takes memory by its address, so that neither NumPy nor PyTorch is needed to build it. Every
//! wait releases the GIL and runs Python's signal handlers.

mod call;
mod errors;
mod meeting_point;
mod memory;
mod signals;
mod worker;

use pyo3::prelude::*;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    // Python's logging would need the GIL on the worker's threads, so this writes the lines itself.
    let lines = fmt::layer().with_writer(std::io::stderr).with_ansi(false).without_time();
    let level = std::env::var("SWML_LOG").ok().and_then(|level| level.parse().ok());
    let filter = Targets::new().with_target("swml_worker", level.unwrap_or(LevelFilter::INFO));
    tracing_subscriber::registry().with(filter).with(lines).try_init().ok();

    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<call::Call>()?;
    module.add_class::<meeting_point::MeetingPoint>()?;
    module.add_class::<worker::Worker>()
}
