//! The controller: it opens the ports, starts the cores, and lets workers join jobs.
//!
//! Start-up has three steps, so that privileges can go before any thread starts:
//! [`Ports::open`] and [`Listeners::bind`], then [`drop_capabilities`], then [`Switch::start`] and
//! [`Listeners::serve`].
//!
//! Workers arrive through `rpc`, and set up a job in the `stock` way or join a `named` one. `jobs`
//! holds both kinds. All of this happens under the one lock of a [`Switch`], which two threads of its
//! own take as well: the `housekeeper`, and the monitor of the `ports`.

mod background;
mod housekeeper;
mod jobs;
mod named;
mod notice;
mod ports;
mod privileges;
mod rpc;
mod snapshot;
mod start;
mod start_error;
mod stock;
mod switch;

pub use jobs::{
    ACTIVE_FOR,
    member::{Member, Via},
    name::JobName,
};
pub use notice::Notice;
pub use ports::Ports;
pub use privileges::drop_capabilities;
pub use rpc::{
    listeners::{ListenError, Listeners},
    refusal::Refused,
};
pub use snapshot::{CoreSnapshot, JobSnapshot, LaunchSnapshot, PortSnapshot, Snapshot};
pub use start::Running;
pub use start_error::StartError;
pub use stock::sync::SetupWait;
pub use switch::{CommandError, Diagnoses, Switch};
pub use swml_rpc::Role;
