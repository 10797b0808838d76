//! The switch's end of the InfiniBand Connection Manager, by which a librdmacm program joins a job.
//!
//! [`ConnectionManager`] has no sockets and reads no clock. It is given frames and the time, asks
//! [`Jobs`] to add and remove queue pairs, and returns the frames to send.

mod admission;
mod connection;
mod jobs;
mod manager;

pub use connection::HALF_OPEN_LIFETIME;
pub use jobs::{Departure, Jobs, QueuePair};
pub use manager::{ConnectionManager, MAX_HALF_OPEN, Outgoing};
pub use swml_limits::{Refusal, RefusalKind};
