//! Ports that move Ethernet frames in bursts.

mod port;

pub use port::*;
