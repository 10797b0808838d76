//! Allreduce through SwitchML switches: every rank passes a slice and gets the sum of all of them.
//!
//! ```no_run
//! use swml_worker::{Options, Worker};
//!
//! // torchrun, srun or mpirun gives the rank, the number of ranks and the job's name.
//! let mut worker = Worker::join(&Options::from_launcher("198.18.0.254")?)?;
//! let mut gradients = vec![0.25_f32; 1 << 20];
//! worker.allreduce(&mut gradients)?;
//! # Ok::<(), swml_worker::Error>(())
//! ```
//!
//! [`Worker::join`] meets the other ranks at the daemon's controller, over gRPC. After that,
//! [`Worker::allreduce`] exchanges packets on the calling thread, and [`Worker::start`] on a thread
//! of the worker's own. What a rank waits for is logged through `tracing`. `docs/reference/rust.md`
//! has the defaults and the errors.

#![warn(missing_docs)]

// This crate gives the state machines of `swml-worker-core` their sockets, threads and clock. A
// module imports only from those that are declared after it.
mod api;

mod control;

mod tofino;

mod transport;

mod host;
mod run;

mod options;

mod sys;

pub use api::{
    Call, Canceller, Element, Gatherable, Introduction, Number, Reduction, Share, Worker,
};
pub use control::MeetingPoint;
pub use half::{bf16, f16};
pub use options::Options;
pub use swml_wire::{
    Transport,
    native::{Op, ValueType},
};
pub use swml_worker_core::{Collective, Error, Place, Statistics, tofino::float_error_bound};
pub use sys::Environment;
// These are for the front ends.
#[doc(hidden)]
pub use swml_limits::parse_ip;
#[doc(hidden)]
pub use {
    swml_worker_core::printable,
    sys::{fork::close_in_children, networks, spawn},
};
