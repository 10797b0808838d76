//! The switch as a RoCEv2 notification point: a packet that the network marked CE earns its sender
//! a congestion notification packet (CNP), at which a NIC slows that queue pair down.
//!
//! The flow cache holds no marked packet, so all of this is off the fast path.

use std::net::Ipv4Addr;

use swml_wire::{
    Ethernet, HeaderTemplate, Transport, icrc,
    roce::{Bth, SwitchQpn, cnp},
};

use crate::{
    Nanos, Output, Pipeline, Verdict,
    arrival::{Arrival, Sender},
    member::{Member, NextHop},
    roce::reply_ports,
};

/// The least time between two CNPs for one queue pair, as DCQCN has it.
const CNP_INTERVAL: Nanos = 50_000;

impl Pipeline {
    /// Answers a marked RoCE packet that got `verdict`. Congestion loses packets too, so the rest of a
    /// broken message counts as much as a packet that was summed.
    #[cold]
    pub(crate) fn send_cnp(
        &mut self,
        arrival: &Arrival<'_>,
        verdict: Verdict,
        out: &mut impl Output,
    ) -> Option<()> {
        use Verdict::*;
        if !matches!(
            verdict,
            Added | Completed | Repeated | Resent | HeldOff | LateDuplicate | SequenceViolation
        ) {
            return None;
        }
        let (bth, _) = Bth::parse(arrival.datagram.payload).ok()?;
        let qpn = SwitchQpn::from_number(bth.qpn)?;
        let (now, address) = (self.now, self.settings.address);
        let queue = self.settings.steering.index_on_owner(qpn.queue);
        let member = self.member_behind(&bth, arrival.datagram.source)?;
        member.counters.totals.ce_marked += 1;
        if now < member.next_cnp[queue] {
            return None;
        }
        member.next_cnp[queue] = now + CNP_INTERVAL;
        member.counters.totals.cnps_sent += 1;

        let peer = member.queue_pairs[queue].peer?;
        let hop = NextHop::of(arrival)?;
        let vlan = hop.vlan.map(|tag| Ethernet::with_priority(tag, cnp::PRIORITY));
        let route = NextHop { vlan, dscp: cnp::DSCP, ..hop }.route(address.mac, arrival.way_back());
        let mut template = HeaderTemplate::new(&route, Transport::Roce);
        out.transmit(hop.port, template.frame_len(cnp::LEN), |frame| {
            template.write(reply_ports(qpn.rank.into()), frame).copy_from_slice(&cnp::to(peer.qpn));
            icrc::seal(&mut frame[template.link_len()..]);
        });
        Some(())
    }

    /// There is no rate to lower, since each reply is paced by a request.
    #[cold]
    pub(crate) fn receive_cnp(&mut self, source: Ipv4Addr, bth: &Bth) -> Verdict {
        if let Some(member) = self.member_behind(bth, source) {
            member.counters.totals.cnps_received += 1;
        }
        Verdict::CongestionNotification
    }

    fn member_behind(&mut self, bth: &Bth, source: Ipv4Addr) -> Option<&mut Member> {
        let job = self.roce_job(source, bth.partition)?;
        let rank = SwitchQpn::from_number(bth.qpn)?.rank;
        self.member(Sender { job, rank }).filter(|member| member.ip == source)
    }
}
