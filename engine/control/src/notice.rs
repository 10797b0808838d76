use std::net::IpAddr;

use crossbeam_channel::{Receiver, Sender};
use swml_io::LinkState;
use swml_switch::PortId;

use crate::JobName;

/// Something that happened to the switch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    WorkerJoined { job: JobName, rank: u16, ip: IpAddr },
    WorkerLeft { job: JobName, rank: u16, ip: IpAddr, why: String, is_failure: bool },
    JobReplaced { job: JobName },
    JobEnded { job: JobName, why: String },
    Link { port: PortId, name: String, link: LinkState },
}

/// Logs notices and queues them for [`Switch::notices`](crate::Switch::notices).
#[derive(Clone)]
pub(crate) struct Notices(Sender<Notice>);

impl Notices {
    /// This is enough for every connection of a controller port to leave and join at once.
    const CAPACITY: usize = 16384;

    pub fn new() -> (Self, Receiver<Notice>) {
        let (sender, receiver) = crossbeam_channel::bounded(Self::CAPACITY);
        (Self(sender), receiver)
    }

    pub fn post(&self, notice: Notice) {
        match &notice {
            Notice::WorkerJoined { job: JobName { port: job, name, .. }, rank, ip } => {
                tracing::info!(job, name, rank, %ip, "worker joined")
            }
            Notice::WorkerLeft {
                job: JobName { port: job, name, .. },
                rank,
                ip,
                why,
                is_failure,
            } => {
                if *is_failure {
                    tracing::warn!(job, name, rank, %ip, "worker left: {why}");
                } else {
                    tracing::debug!(job, name, rank, %ip, "worker left: {why}");
                }
            }
            Notice::JobReplaced { job } => {
                tracing::info!(job = job.port, "job replaced by a new launch");
            }
            Notice::JobEnded { job: JobName { port: job, name, .. }, why } => {
                tracing::info!(job, name, "job ended: {why}");
            }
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
