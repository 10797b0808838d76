//! A worker's state machines. They have no sockets, threads or clock, so `swml-worker` and the
//! simulation run the same code. This is not a stable interface.
//!
//! ```text
//! Membership ─ epochs, departures ─► Calls ◄── submit, wait ── the program
//!     │      ◄─ doubts, gaps, leave ─  │ a piece of each call
//!     ▼                                ▼
//!  System, Paths                    Driver, one for each thread
//!                                      │
//!                                    Role: Sender, host::Follower or the Tofino's
//! ```
//!
//! Times are durations from any fixed start.

mod bf16;
mod calls;
mod collective;
pub mod driver;
mod error;
pub mod host;
pub mod membership;
pub mod native;
mod piece;
mod prefetch;
mod sender;
mod statistics;
pub mod tofino;

pub use calls::{Account, Calls, Doubt, NO_TIMEOUT, Owner};
pub use collective::{Collective, Format, Place};
pub use driver::{Activity, Driver, Next, Role};
pub use error::{Error, failed_to, printable};
pub use piece::Piece;
pub use sender::{Append, Sender, Transport, Values};
pub use statistics::Statistics;
