//! Events, after OpenSM's event plugins, and the sinks that they go to.
//!
//! A sink is a file of JSON lines or a plugin. The daemon opens its [`Sinks`], and starts them to
//! get a [`Publisher`]. Each sink has a thread and a bounded queue, so publishing never waits.

mod event;
mod job_label;
mod json_lines;
#[allow(unsafe_code)]
mod plugin;
mod publisher;
mod sink;

pub use event::{Event, Reading, Trap};
pub use job_label::JobLabel;
pub use publisher::{Publisher, Sinks};
pub use sink::SinkError;
