//! What one rank's data and queries do to its job, and the replies to them.

use swml_wire::{
    UdpPorts,
    native::{HEADER_LEN, Header, Kind, RoundState, Ticket},
};

use super::lent::Claims;
use crate::{
    Nanos, Output, Pipeline, Setback, Verdict, Verdicts,
    aggregate::recipients,
    arrival::Sender,
    job::{Format, Job, ReplyPorts},
    member::{Member, recipients_among, recipients_if},
    native_slots::NativeSlots,
    observe::{Observation, Observer, What},
};

/// A rank and its job, looked up once for a run of its packets.
pub(super) struct Contributor<'a> {
    pub sender: Sender,
    /// The ports of a reply to those packets.
    back: [u16; 2],
    pub now: Nanos,
    pub members: &'a mut [Option<Member>],
    pub slots: &'a mut NativeSlots,
    pub claims: &'a mut Claims,
    pub verdicts: &'a mut Verdicts,
    pub reply_ports: &'a mut ReplyPorts,
    pub observer: Option<&'a mut Observer>,
}

impl<'a> Contributor<'a> {
    /// Returns the job's key as well, if that is a native job which has the rank.
    #[inline(always)]
    pub fn of(pipeline: &'a mut Pipeline, sender: Sender, back: UdpPorts) -> Option<(u64, Self)> {
        let key = pipeline.jobs[usize::from(sender.job)].as_ref()?.spec.key?;
        let contributor = Self::of_any_rank(pipeline, sender, back)?;
        contributor.members.get(usize::from(sender.rank))?.as_ref()?;
        Some((key, contributor))
    }

    /// The rank may have left, so this can only [settle](Self::settle).
    #[inline(always)]
    pub fn of_any_rank(pipeline: &'a mut Pipeline, sender: Sender, back: UdpPorts) -> Option<Self> {
        let Pipeline { jobs, now, claims, verdicts, observer, .. } = pipeline;
        let Some(Job { members, format: Format::Native { slots, reply_ports }, .. }) =
            &mut jobs[usize::from(sender.job)]
        else {
            return None;
        };
        let (now, observer, back) = (*now, observer.as_mut(), [back.source, back.destination]);
        Some(Self { sender, back, now, members, slots, claims, verdicts, reply_ports, observer })
    }

    #[inline(always)]
    pub fn member(&mut self) -> &mut Member {
        self.members[usize::from(self.sender.rank)].as_mut().expect("it has been checked")
    }

    /// Takes and answers data or a request that is intact.
    #[inline(always)]
    pub fn contribute<O: Output>(
        &mut self,
        header: &Header,
        values: &[u8],
        out: &mut O,
    ) -> Verdict {
        self.settle(header.slot.into(), out);
        let verdict = self.slots.contribute(header, values, self.now);
        self.note::<O>(header, values, verdict);
        match verdict {
            Verdict::CallMismatch => self.send_mismatch(header, out),
            _ => self.send_result(header.slot, verdict, out),
        }
        verdict
    }

    /// A claim's ports divert nothing: no reply is due before the rank's intact packet has set them.
    #[inline(always)]
    pub fn note<O: Output>(&mut self, header: &Header, values: &[u8], verdict: Verdict) {
        self.observe::<O>(header, values.len(), verdict);
        if !verdict.is_drop() {
            self.member().counters.totals.rx_value_bytes += values.len() as u64;
            *self.reply_ports.get_mut(header.slot.into(), self.sender.rank) = self.back;
        }
    }

    #[inline(always)]
    fn observe<O: Output>(&mut self, header: &Header, bytes: usize, verdict: Verdict) {
        let (Sender { job, rank }, time) = (self.sender, self.now);
        if O::MAY_OBSERVE
            && let Some(observer) = &mut self.observer
        {
            observer.record(header.slot, || Observation {
                time,
                index: header.block.index,
                call: header.block.call as u16,
                slot: header.slot,
                bytes: bytes as u16,
                job,
                rank,
                set: header.round as u8 & 1,
                lead_bits: header.feedback.lead_bits,
                what: What::of(header.block.operation),
                is_first: true,
                is_last: true,
                verdict,
            });
        }
    }

    /// Sends the slot's result to whoever is owed it after `verdict`.
    #[inline(always)]
    pub fn send_result(&mut self, slot: u16, verdict: Verdict, out: &mut impl Output) {
        let Some(ranks) = recipients(verdict, self.sender.rank, self.members.len() as u8) else {
            return;
        };
        let (result, ports) =
            (self.slots.result(slot.into()), self.reply_ports.of_slot(slot.into()));
        let (members, ports) = (&mut self.members[ranks.clone()], &ports[ranks.clone()]);
        let len = result.len() - HEADER_LEN;
        let Some((pattern, owner)) = self.slots.result_owner(slot.into()) else {
            return out.multicast(recipients_among(members, ports, len), [], result);
        };
        let gets_values = |at: usize| pattern.gets_values(ranks.start + at == owner.into());
        // A request is far shorter than its result, which must not reach an address that was forged.
        let is_proven = |member: &Member| member.is_proven || !pattern.is_gather();
        let needy = |at, member: &Member| gets_values(at) && is_proven(member);
        out.multicast(recipients_if(members, ports, len, needy), [], result);
        let others = recipients_if(members, ports, 0, |at, _| !gets_values(at));
        out.multicast(others, [], &self.slots.receipt(slot.into()));
    }

    /// Returns whether the rank has shown its ticket by now, and otherwise replies with that.
    pub fn admit<O: Output>(&mut self, request: &Header, shown: Ticket, out: &mut O) -> bool {
        let member = self.member();
        member.is_proven |= member.ticket == Some(shown);
        let (is_proven, ticket) = (member.is_proven, member.ticket);
        if let Some(ticket) = ticket.filter(|_| !is_proven) {
            let reply = Header { kind: Kind::Ticket, ..*request };
            self.observe::<O>(request, 0, Verdict::Probed);
            self.reply(HEADER_LEN + ticket.len(), out, |_, datagram| {
                reply.write(&ticket, datagram)
            });
        }
        is_proven
    }

    #[cold]
    fn send_mismatch(&mut self, data: &Header, out: &mut impl Output) {
        let Some([first, dissenter]) = self.slots.disagreement(data.slot.into()) else { return };
        let (rank, block) = if data.block == first.1 { dissenter } else { first };
        let notice = Header { kind: Kind::Mismatch, rank, block, ..*data };
        self.reply(HEADER_LEN, out, |_, datagram| notice.seal(datagram));
    }

    /// Answers a query about `count` slots.
    pub fn send_status(&mut self, query: &Header, count: usize, out: &mut impl Output) {
        let (first, rank, now) = (usize::from(query.slot), self.sender.rank, self.now);
        (first..first + count).for_each(|slot| self.settle(slot, out));
        self.reply(HEADER_LEN + count, out, |slots, datagram| {
            for (slot, state) in (first..).zip(&mut datagram[HEADER_LEN..]) {
                *state = slots.state(slot, query.round, rank) as u8;
            }
            Header { kind: Kind::Status, ..*query }.seal(datagram);
        });
        // A query begins at the oldest block that its rank lacks the result of.
        match self.slots.state(first, query.round, rank) {
            RoundState::Complete => self.member().counters.asked(Setback::ResultLost, now),
            RoundState::Missing => self.member().counters.asked(Setback::DataLost, now),
            RoundState::Waiting | RoundState::Mismatched => {}
        }
    }

    /// Sends the rank a datagram of `len` bytes, which `write` fills.
    fn reply(
        &mut self,
        len: usize,
        out: &mut impl Output,
        write: impl FnOnce(&NativeSlots, &mut [u8]),
    ) {
        let Some(Member { path: Some(path), .. }) =
            &mut self.members[usize::from(self.sender.rank)]
        else {
            return;
        };
        let [source, destination] = self.back;
        out.transmit(path.hop.port, path.template.frame_len(len), |frame| {
            write(self.slots, path.template.write(UdpPorts { source, destination }, frame));
        });
    }
}
