//! The switch's ports: opening them, giving them addresses, and keeping them working.

pub(crate) mod addressing;
mod host_port;
pub(crate) mod monitor;
mod open;
pub(crate) mod port;
mod readdress;
mod tx_watchdog;

pub use open::Ports;
