//! What an operator sees of the daemon: the admin socket, diagnosis, events and metrics.
//!
//! Everything comes from one [`report::Status`], made from a snapshot of the switch. A poll core
//! only copies counters and frames for it.

mod accept;
mod capture;
mod client;
mod connection;
mod daemon;
mod drops;
mod http;
mod metrics;
mod monitor;
mod profile;
mod protocol;
pub mod report;
mod server;
mod socket;
mod status;
mod tables;
pub mod text;
mod waiting;
mod watch;

pub use client::{ClientError, Replies};
pub use daemon::{Admin, Endpoints, StartError};
pub use protocol::Request;

fn seconds(time: swml_switch::Nanos) -> f64 {
    time as f64 / 1e9
}
