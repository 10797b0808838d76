//! The rank in whose process an embedded share runs. Its packets never become frames.

use swml_wire::{MacAddr, Transport, UdpPorts, native::Header};

use crate::{
    JobId, Output, Pipeline, PortId, Verdict,
    arrival::Sender,
    job::{Format, Job},
    member::NextHop,
};

impl Pipeline {
    /// Takes data, a request or a query that needs no check. The rank's replies go to `port`.
    pub fn serve_own(
        &mut self,
        port: PortId,
        header: &Header,
        body: &[u8],
        out: &mut impl Output,
    ) -> Verdict {
        let sender = Sender { job: header.key as JobId, rank: header.rank };
        let job = self.jobs.get_mut(usize::from(sender.job)).and_then(Option::as_mut);
        let Some(member) = job.and_then(|job| job.member(sender.rank)) else {
            return Verdict::UnknownJob;
        };
        if member.path.as_ref().is_none_or(|path| path.hop.port != port) {
            let hop = NextHop { port, mac: MacAddr::from_u64(0), vlan: None, dscp: 0 };
            member.reroute(hop, self.settings.address.ip, &self.settings, Transport::Udp);
        }
        member.is_proven = true;
        self.serve_slots(sender, UdpPorts::default(), header, body, out)
    }

    /// The datagram with a slot's latest result. It stays until every rank has sent the next round.
    pub fn native_result(&self, job: JobId, slot: u16) -> Option<&[u8]> {
        match self.jobs[usize::from(job)].as_ref()? {
            Job { format: Format::Native { slots, .. }, .. } => Some(slots.result(slot.into())),
            _ => None,
        }
    }
}
