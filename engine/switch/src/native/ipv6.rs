//! The native protocol over IPv6, which only sockets deliver.
//!
//! These headers are too long for the flow cache. A socket delivers many payloads behind one copy
//! of them, so they are checked afresh for each run.

use swml_wire::{Burst, Datagram, Ethernet, native::Header};

use crate::{
    JobId, Output, Pipeline, PortId, Verdict,
    arrival::{Arrival, Sender},
};

impl Pipeline {
    /// Takes the run that begins with `frame`, if that has a datagram over IPv6.
    #[inline(never)]
    pub(crate) fn receive_ipv6(
        &mut self,
        port: PortId,
        frame: &[u8],
        burst: &Burst<'_>,
        out: &mut impl Output,
    ) -> Option<(usize, Verdict)> {
        let link = Ethernet::parse(frame).ok().filter(|link| link.ether_type == Ethernet::IPV6)?;
        let arrival = Arrival { port, frame, datagram: Datagram::in_ipv6(link.payload).ok()? };
        let known = Header::parse(arrival.datagram.payload)
            .map(|(header, _)| Sender { job: header.key as JobId, rank: header.rank })
            .filter(|sender| {
                let job = self.jobs.get_mut(usize::from(sender.job)).and_then(Option::as_mut);
                job.and_then(|job| job.member(sender.rank)).is_some_and(|it| it.follows(&arrival))
            });
        Some(self.take_run(&arrival, known, burst, out, |pipeline, run, out| {
            pipeline.receive_native(&arrival, known, run, out)
        }))
    }
}
