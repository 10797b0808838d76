//! The jobs, as the Connection Manager sees them.

use std::net::Ipv4Addr;

use swml_cm::ConnectionManager;
use swml_cm::{Departure, QueuePair};
use swml_limits::{Refusal, refusal};
use swml_switch::Address;
use swml_switch::JobId;
use swml_wire::{PayloadSize, Transport, roce::SwitchQpn};

use crate::{jobs::Jobs, stock::join_request::JoinRequest};

fn switch_qpn(queue_pair: &QueuePair) -> SwitchQpn {
    SwitchQpn { rank: queue_pair.join.rank as u8, queue: queue_pair.join.queue }
}

impl Jobs {
    /// Returns the queue pair's job, if its launch is still the current one.
    fn holding(&self, queue_pair: &QueuePair) -> Option<JobId> {
        let id = self.registry.find(queue_pair.job_port)?;
        (self.registry.launch(id)?.id == queue_pair.join.job_id).then_some(id)
    }
}

impl swml_cm::Jobs for Jobs {
    fn admit(&self, peer: Ipv4Addr) -> Result<(), String> {
        self.access.admit(peer.into()).map_err(|refusal| refusal.text)
    }

    fn largest_payload(&self, job_port: u16) -> Option<PayloadSize> {
        self.registry.find(job_port).and(self.limits.largest_payload(Transport::Roce))
    }

    fn join(&mut self, queue_pair: &QueuePair) -> Result<u32, Refusal> {
        let id = self.registry.find(queue_pair.job_port);
        let id = id.ok_or_else(|| refusal!(NoSuchJob, "no job has this port"))?;
        Jobs::join(self, id, JoinRequest::queue_pair(queue_pair, &self.limits))?;
        Ok(switch_qpn(queue_pair).number())
    }

    fn leave(&mut self, queue_pair: &QueuePair, why: Departure) {
        if let Some(id) = self.holding(queue_pair) {
            Jobs::leave(self, id, switch_qpn(queue_pair), &why.to_string());
        }
    }

    fn has_carried_data(&mut self, queue_pair: &QueuePair) -> bool {
        let id = self.holding(queue_pair);
        id.is_some_and(|id| Jobs::has_carried_data(self, id, switch_qpn(queue_pair)))
    }

    fn refused(&mut self, peer: Ipv4Addr, refusal: &Refusal) {
        self.refusals.log(peer.into(), &refusal.text);
    }
}

/// A switch without IPv4 has sockets, and so never gives it a frame.
pub(crate) fn connection_manager(address: Address) -> ConnectionManager {
    let ip = address.ipv4().unwrap_or(Ipv4Addr::UNSPECIFIED);
    ConnectionManager::new(address.mac, ip, swml_io::random() as u32)
}
