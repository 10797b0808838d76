//! What an operator sees of the daemon: the admin socket, diagnosis, events and metrics.
//!
//! The `reporter` turns a snapshot of the switch into a [`report::Status`]: `status` and `drops`
//! fill in the counts, and `waiting` the reasons why jobs wait. A poll core only copies its
//! counters for that. The status then goes out in three ways:
//!
//! - `server` answers each [`Request`] on the admin socket, and [`text`] lays the answers out.
//!   `capture` and `profile` stream frames and observations over the same socket.
//! - `http` serves `metrics` and the health check.
//! - `monitor` publishes events, logs stalls, and has `stock` warn of stock workers' timers.
//!
//! [`log`] keeps the reader of the log from holding anything up.

mod accept;
mod capture;
mod client;
mod connection;
mod daemon;
mod drops;
mod http;
pub mod log;
mod metrics;
mod monitor;
mod profile;
mod protocol;
pub mod report;
mod reporter;
mod server;
mod socket;
mod status;
mod stock;
mod tables;
pub mod text;
mod waiting;

pub use client::{ClientError, Replies};
pub use daemon::{Admin, Endpoints, StartError};
pub use protocol::Request;
