//! The pipeline in memory.

mod model;
mod rig;
mod roce;
mod udp;
