//! Jobs that outlive their servers. The lab has the cases that must wait for long timeouts.
//!
//! Ranks are on the first two hosts. Host 2 is 198.18.0.3, host 3 is 198.18.0.4, and so on.

mod arrivals;
mod draining;
mod losses;
mod ranks;
mod sockets;
