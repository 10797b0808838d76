//! The gRPC server at which ranks join named jobs. The daemon and a job's meeting point both run it,
//! so they have the same timeouts and limits. Each is a [`Venue`], and supplies only what differs.
//!
//! A connection passes from `accept` through its `handshake` to the `server`. Each request then goes
//! through [`answer`], and `join` follows a rank's `Join` stream for as long as it lasts.

mod accept;
mod answer;
mod client;
mod connection;
mod handshake;
mod join;
mod meeting_point;
mod server;
mod token;
mod venue;

pub use answer::{Reply, answer};
pub use client::{Client, Role};
pub use connection::Peer;
pub use meeting_point::{Admit, serve_meeting_point};
pub use server::{MAX_MESSAGE, serve};
pub use token::token_matches;
pub use venue::{Place, Venue};
