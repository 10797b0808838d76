//! The pipeline in memory. These tests also run under qemu-user, so they need few crates.

mod borrowed;
mod bursts;
mod claims;
mod congestion;
mod flows;
mod job_numbers;
mod late;
mod model;
mod named_roce;
mod native;
mod outbox;
mod owners;
mod reading;
mod rig;
mod roce;
mod stale;
mod udp;
