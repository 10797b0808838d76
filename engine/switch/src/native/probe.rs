//! Echoes the probes with which a joining rank measures its path.

use swml_wire::{
    HeaderTemplate, Transport,
    native::{HEADER_LEN, Header, Kind},
    roce,
};

use crate::{
    Output, Pipeline, Verdict,
    arrival::{Arrival, IpVersion},
    member::NextHop,
    roce::reply_ports,
};

impl Pipeline {
    /// Takes the body of a RoCE SEND, in which a probe meets the same firewalls as RoCE's data.
    #[cold]
    pub(crate) fn receive_roce_probe(
        &mut self,
        arrival: &Arrival<'_>,
        datagram: &[u8],
        out: &mut impl Output,
    ) -> Verdict {
        self.serve_native(arrival, datagram, |pipeline, _, header, body| match header.kind {
            Kind::Probe => pipeline.echo(arrival, Transport::Roce, header, body, out),
            _ => Verdict::BadHeader,
        })
    }

    /// A probe may be from a process that has since been restarted, so it changes no return path.
    #[cold]
    pub(super) fn echo(
        &self,
        arrival: &Arrival<'_, impl IpVersion>,
        transport: Transport,
        probe: &Header,
        body: &[u8],
        out: &mut impl Output,
    ) -> Verdict {
        let Some(hop) = NextHop::of(arrival) else { return Verdict::Truncated };
        let route = hop.route(self.settings.address.mac, arrival.way_back());
        let mut template = HeaderTemplate::new(&route, transport).without_fragments();
        let write = |datagram: &mut [u8]| {
            datagram[HEADER_LEN..].copy_from_slice(body);
            Header { kind: Kind::Echo, slot: self.settings.steering.core as u16, ..*probe }
                .seal(datagram);
        };
        let len = template.frame_len(arrival.datagram.payload.len());
        out.transmit(hop.port, len, |frame| match transport {
            Transport::Udp => write(template.write(arrival.datagram.ports.swapped(), frame)),
            Transport::Roce => {
                let ports = reply_ports(probe.rank.into());
                roce::send::write(&mut template, ports, roce::send::ECHO_QPN, frame, write);
            }
        });
        Verdict::Probed
    }
}
