//! Data on a known flow, which its slot checks as late as it can, and how damage is then counted.

use swml_wire::native::{self, HEADER_LEN, Header};

use super::contributor::Contributor;
use crate::{
    Output, Verdict,
    member::{Member, recipients_among},
};

impl Contributor<'_> {
    /// Takes and answers a datagram that says it is the rank's data, and has not been checked.
    #[inline(always)]
    pub fn take_data<O: Output>(&mut self, datagram: &[u8], out: &mut O) -> Verdict {
        if let Some((header, values)) = Header::parse(datagram)
            && self.slots.expects(&header, values.len())
        {
            if self.slots.lacks_one(header.slot) {
                if self.complete(&header, datagram, out) {
                    return Verdict::Completed;
                }
            } else if self.hold_or_park(&header, datagram) {
                self.note::<O>(&header, values, Verdict::Added);
                return Verdict::Added;
            }
        }
        self.check_first(datagram, out)
    }

    /// A result for all ranks is written straight into the body that their replies share.
    #[inline(always)]
    fn complete<O: Output>(&mut self, header: &Header, datagram: &[u8], out: &mut O) -> bool {
        let is_for_all = !header.block.operation.pattern.has_owners();
        let port = self.member().path.as_ref().map(|path| path.hop.port).filter(|_| is_for_all);
        let body = port.and_then(|port| out.reserve_body(port, datagram.len()));
        let port = port.filter(|_| body.is_some());
        if !self.slots.check_and_complete(header, datagram, body.unwrap_or_default(), self.now) {
            return false;
        }
        let (slot, values) = (usize::from(header.slot), &datagram[HEADER_LEN..]);
        self.note::<O>(header, values, Verdict::Completed);
        if let Some(port) = port {
            let all = recipients_among(self.members, self.reply_ports.of_slot(slot), values.len());
            out.multicast_body(port, all, self.slots.result(slot));
        } else {
            self.send_result(header.slot, Verdict::Completed, out);
        }
        true
    }

    #[inline(never)]
    fn check_first(&mut self, datagram: &[u8], out: &mut impl Output) -> Verdict {
        match Header::parse(datagram) {
            _ if !native::is_intact(datagram) => Verdict::BadChecksum,
            Some((header, values)) => self.contribute(&header, values, out),
            None => Verdict::BadHeader,
        }
    }

    #[inline(always)]
    pub fn settle(&mut self, slot: usize, out: &mut impl Output) {
        if !self.slots.is_settled(slot) {
            self.settle_claims(slot, out);
        }
    }

    /// A claim has been counted as added. If it was damaged, it is counted as that instead.
    #[inline(never)]
    fn settle_claims(&mut self, slot: usize, out: &mut impl Output) {
        let settlement = self.slots.settle(slot);
        self.claims.parked += settlement.parked as u64;
        for rank in settlement.withdrawn.iter() {
            self.verdicts.revoke(Verdict::Added);
            self.verdicts.count(Verdict::BadChecksum);
            if let Some(observer) = &mut self.observer {
                observer.revoke(self.sender.job, rank, slot as u16);
            }
            let Some(Member { counters, path, .. }) = &mut self.members[usize::from(rank)] else {
                continue;
            };
            counters.verdicts.revoke(Verdict::Added);
            let bytes = &mut counters.totals.rx_value_bytes;
            *bytes = bytes.saturating_sub(settlement.len as u64);
            counters.heard(Verdict::BadChecksum, self.now);
            if let Some(path) = path {
                out.note_unsummed(path.hop.port, &[], Verdict::BadChecksum);
            }
        }
    }
}
