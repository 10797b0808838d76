//! The pipeline in memory.

mod congestion;
mod flows;
mod model;
mod rig;
mod roce;
mod udp;
