use std::net::Ipv4Addr;

use crossbeam_channel::{Receiver, Sender};
use swml_io::LinkState;
use swml_switch::PortId;

/// Something that happened to the switch. A job is named by its controller's port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    WorkerJoined { job: u16, rank: u8, ip: Ipv4Addr },
    WorkerLeft { job: u16, rank: u8, ip: Ipv4Addr, why: String },
    JobReplaced { job: u16 },
    JobEnded { job: u16, why: String },
    Link { port: PortId, name: String, link: LinkState },
}

/// Logs notices and queues them for [`Switch::notices`](crate::Switch::notices).
#[derive(Clone)]
pub(crate) struct Notices(Sender<Notice>);

impl Notices {
    /// This is enough for all ranks of all jobs to leave and join at once.
    const CAPACITY: usize = 8192;

    pub fn new() -> (Self, Receiver<Notice>) {
        let (sender, receiver) = crossbeam_channel::bounded(Self::CAPACITY);
        (Self(sender), receiver)
    }

    pub fn post(&self, notice: Notice) {
        match &notice {
            Notice::WorkerJoined { job, rank, ip } => {
                tracing::info!(job, rank, %ip, "worker joined")
            }
            Notice::WorkerLeft { job, rank, ip, why } => {
                tracing::debug!(job, rank, %ip, "worker left: {why}");
            }
            Notice::JobReplaced { job } => tracing::info!(job, "job replaced by a new launch"),
            Notice::JobEnded { job, why } => tracing::info!(job, "job ended: {why}"),
            Notice::Link { name, link: LinkState::Up, .. } => tracing::info!("link up on {name}"),
            Notice::Link { name, link: LinkState::Down, .. } => {
                tracing::warn!("link down on {name}: its frames are dropped until it is back");
            }
            Notice::Link { name, link: LinkState::Gone, .. } => {
                tracing::error!("interface {name} is gone, so its port is closed");
            }
        }
        // With nobody reading, the log is the record.
        self.0.try_send(notice).ok();
    }
}
