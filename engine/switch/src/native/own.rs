//! The rank in whose process an embedded share runs. Its packets never become frames.

#![allow(unsafe_code)]

use swml_wire::{MacAddr, Transport, UdpPorts, native::Header};

use crate::{
    JobId, Output, Pipeline, PortId, Verdict,
    arrival::Sender,
    job::{Format, Job},
    member::NextHop,
    native_slots::NativeSlots,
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

    /// As [`Pipeline::serve_own`], but the slot reads `values` where they are when it sums them.
    ///
    /// # Safety
    ///
    /// They must stay as they are until that round has its result, or until [`Pipeline::recall_own`].
    pub unsafe fn lend_own(
        &mut self,
        port: PortId,
        header: &Header,
        values: &[u8],
        out: &mut impl Output,
    ) -> Verdict {
        let job = header.key as JobId;
        let Some(slots) = self.native_slots(job) else { return Verdict::UnknownJob };
        // SAFETY: the caller keeps the values, and the slots get no others meanwhile.
        unsafe { slots.begin_borrowing() };
        let verdict = self.serve_own(port, header, values, out);
        self.native_slots(job).into_iter().for_each(NativeSlots::end_borrowing);
        verdict
    }

    /// Parks the values that the job's slots have borrowed.
    pub fn recall_own(&mut self, job: JobId) {
        self.native_slots(job).into_iter().for_each(NativeSlots::park_borrowed);
    }

    #[inline(always)]
    fn native_slots(&mut self, job: JobId) -> Option<&mut NativeSlots> {
        match self.jobs.get_mut(usize::from(job))?.as_mut()? {
            Job { format: Format::Native { slots, .. }, .. } => Some(slots),
            _ => None,
        }
    }

    /// The datagram with a slot's latest result. It stays until every rank has sent the next round.
    pub fn native_result(&self, job: JobId, slot: u16) -> Option<&[u8]> {
        match self.jobs[usize::from(job)].as_ref()? {
            Job { format: Format::Native { slots, .. }, .. } => Some(slots.result(slot.into())),
            _ => None,
        }
    }
}
