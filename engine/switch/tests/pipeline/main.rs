//! The pipeline in memory.

mod flows;
mod model;
mod rig;
mod roce;
mod udp;
