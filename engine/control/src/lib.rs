//! The controller: it opens the ports, starts the cores, and lets workers join jobs.
//!
//! Start-up has three steps, so that privileges can go before any thread starts:
//! [`Ports::open`] and [`Listeners::bind`], then [`drop_capabilities`], then [`Switch::start`] and
//! [`Listeners::serve`].
//!
//! A registration comes through `grpc` or `cm`, and becomes a `JoinRequest`. The `registry` decides
//! how that fits into its job, and `jobs` carries the decision out on the cores. A `Join` call goes
//! to `named` instead. All of this happens under the one lock of a [`Switch`], which two threads of its own take as well: the `housekeeper`
//! and the `port_monitor`.

mod access;
mod addressing;
mod background;
mod cm;
mod drain;
mod grpc;
mod host_port;
mod housekeeper;
mod job_name;
mod jobs;
mod join_request;
mod listeners;
mod member;
mod named;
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
mod start;
mod start_error;
mod switch;
mod tx_watchdog;
mod venue;

pub use job_name::JobName;
pub use jobs::ACTIVE_FOR;
pub use listeners::{ListenError, Listeners};
pub use member::{Member, Via};
pub use notice::Notice;
pub use ports::Ports;
pub use privileges::drop_capabilities;
pub use refusal::Refused;
pub use rendezvous::SetupWait;
pub use snapshot::{CoreSnapshot, JobSnapshot, LaunchSnapshot, PortSnapshot, Snapshot};
pub use start::Running;
pub use start_error::StartError;
pub use switch::{CommandError, Diagnoses, Switch};
pub use swml_rpc::Role;
