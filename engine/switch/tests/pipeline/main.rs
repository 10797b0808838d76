//! The pipeline in memory. These tests also run under qemu-user, so they need few crates.

mod congestion;
mod flows;
mod model;
mod outbox;
mod rig;
mod roce;
mod udp;
