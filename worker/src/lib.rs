//! Allreduce through a SwitchML switch: every rank passes a slice and gets the sum of all of them.
//!
//! ```no_run
//! use swml_worker::{Options, Worker};
//!
//! let (rank, workers) = (0, 4);
//! let mut worker = Worker::join(&Options::new("198.18.0.254", rank, workers))?;
//! let mut gradients = vec![0.25_f32; 1 << 20];
//! worker.allreduce(&mut gradients)?;
//! # Ok::<(), swml_worker::Error>(())
//! ```
//!
//! [`Worker::join`] meets the other ranks at the switch's controller, over gRPC. After that,
//! [`Worker::allreduce`] exchanges packets with the switch on the calling thread. `docs/worker.md`
//! has the defaults, the errors and the architecture.

#![warn(missing_docs)]

mod controller;
mod datapath;
mod error;
mod host;
mod join;
mod offer;
mod options;
#[doc(hidden)]
pub mod protocol;
mod worker;

pub use error::Error;
pub use options::Options;
pub use protocol::{Element, Statistics, float_error_bound};
pub use swml_wire::Transport;
pub use worker::Worker;
