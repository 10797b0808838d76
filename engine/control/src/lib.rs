//! The controller: it opens the ports, starts the cores, and lets workers join jobs.
//!
//! Start-up has three steps, so that privileges can go before any thread starts:
//! [`Ports::open`] and [`Listeners::bind`], then [`drop_capabilities`], then [`Switch::start`] and
//! [`Listeners::serve`].

mod access;
mod addressing;
mod background;
mod cm;
mod connection;
mod grpc;
mod housekeeper;
mod jobs;
mod join_request;
mod listeners;
mod notice;
mod port;
mod port_monitor;
mod ports;
mod privileges;
mod readdress;
mod refusal;
mod registry;
mod rendezvous;
mod snapshot;
mod switch;
mod tx_watchdog;

pub use listeners::{ListenError, Listeners};
pub use notice::Notice;
pub use ports::{Ports, StartError};
pub use privileges::drop_capabilities;
pub use registry::{Seat, Via};
pub use rendezvous::SetupWait;
pub use snapshot::{CoreSnapshot, JobSnapshot, LaunchSnapshot, PortSnapshot, Snapshot};
pub use switch::{CommandError, Running, Switch};
