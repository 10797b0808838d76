//! swml's own protocol, which `docs/native-protocol.md` specifies.
//!
//! A packet names its sender by key and rank, so the directory of addresses plays no part. The way
//! back is wherever the rank's data and queries come from, which lets NAT stand in between.

mod own;
mod probe;
mod slots;

pub use slots::Layout;
pub(crate) use slots::NativeSlots;
use swml_wire::{
    Transport, UdpPorts,
    native::{self, HEADER_LEN, Header, Kind, RoundState},
};

use crate::{
    JobId, Output, Pipeline, Setback, Verdict,
    aggregate::recipients,
    arrival::{Arrival, Sender},
    job::{Format, Job},
    member::{Member, recipients_among},
    observe::Observation,
    run::Tally,
};

impl Pipeline {
    /// `known` is the rank that last sent on this flow. Each packet still says whose it is.
    #[inline(never)]
    pub(crate) fn receive_native<O: Output>(
        &mut self,
        arrival: &Arrival<'_>,
        mut known: Option<Sender>,
        run: &[&[u8]],
        out: &mut O,
    ) -> Tally {
        Tally::of(run, |datagram| {
            self.serve_native(arrival, datagram, |pipeline, sender, header, body| {
                match header.kind {
                    Kind::Data | Kind::Query => {
                        if known.replace(sender) != Some(sender) {
                            pipeline.follow(arrival, sender);
                        }
                        pipeline.serve_slots(
                            sender,
                            arrival.datagram.ports.swapped(),
                            header,
                            body,
                            out,
                        )
                    }
                    Kind::Probe => pipeline.echo(arrival, Transport::Udp, header, body, out),
                    _ => Verdict::BadHeader,
                }
            })
        })
    }

    /// Has `serve` judge a datagram that is intact and from a rank, and counts the verdict.
    #[inline(always)]
    fn serve_native(
        &mut self,
        arrival: &Arrival<'_>,
        datagram: &[u8],
        serve: impl FnOnce(&mut Self, Sender, &Header, &[u8]) -> Verdict,
    ) -> Verdict {
        let packet = Header::parse(datagram);
        let sender = packet.and_then(|(header, _)| {
            let sender = Sender { job: header.key as JobId, rank: header.rank };
            let job = self.jobs.get_mut(usize::from(sender.job))?.as_mut()?;
            (job.spec.key == Some(header.key) && job.member(sender.rank).is_some())
                .then_some(sender)
        });
        let verdict = match (packet, sender) {
            _ if datagram.len() < HEADER_LEN => Verdict::Truncated,
            _ if !native::is_intact(datagram) => Verdict::BadChecksum,
            (None, _) => Verdict::BadHeader,
            (_, None) => Verdict::UnknownJob,
            (Some((header, body)), Some(sender)) => serve(self, sender, &header, body),
        };
        let now = self.now;
        match sender.and_then(|sender| self.member(sender)) {
            Some(member) => member.counters.heard(verdict, now),
            None => self.strangers.note(now, arrival.datagram.source, verdict),
        }
        verdict
    }

    /// Has the rank's replies go where this frame came from.
    #[cold]
    fn follow(&mut self, arrival: &Arrival<'_>, sender: Sender) {
        let job = self.jobs[usize::from(sender.job)].as_mut();
        let job = job.filter(|job| matches!(job.format, Format::Native { .. }));
        let Some(member) = job.and_then(|job| job.member(sender.rank)) else { return };
        if member.ip != arrival.datagram.source {
            (member.ip, member.path) = (arrival.datagram.source, None);
        }
        member.learn_flow(arrival, sender, &mut self.flows, &self.settings, Transport::Udp);
    }

    /// Takes data or a query. `back` is the ports of a reply to it.
    #[inline(always)]
    fn serve_slots<O: Output>(
        &mut self,
        sender: Sender,
        back: UdpPorts,
        header: &Header,
        body: &[u8],
        out: &mut O,
    ) -> Verdict {
        let Some(Job { spec, members, format: Format::Native { slots, reply_ports } }) =
            &mut self.jobs[usize::from(sender.job)]
        else {
            return Verdict::BadHeader;
        };
        let (slot, rank) = (usize::from(header.slot), usize::from(sender.rank));
        let member = members[rank].as_mut().expect("it has been checked");
        if header.kind == Kind::Query {
            reply(member, back, HEADER_LEN + body.len(), out, |datagram| {
                for (slot, state) in (slot..).zip(&mut datagram[HEADER_LEN..]) {
                    *state = slots.state(slot, header.round, sender.rank) as u8;
                }
                Header { kind: Kind::Status, ..*header }.seal(datagram);
            });
            // A query begins at the oldest block that its rank lacks the result of.
            match slots.state(slot, header.round, sender.rank) {
                RoundState::Complete => member.counters.asked(Setback::ResultLost, self.now),
                RoundState::Missing => member.counters.asked(Setback::DataLost, self.now),
                RoundState::Waiting | RoundState::Mismatched => {}
            }
            return Verdict::Queried;
        }

        let verdict = slots.contribute(header, body, self.now);
        if O::MAY_OBSERVE
            && let Some(observer) = &mut self.observer
        {
            observer.record(header.slot, || observation(self.now, sender, header, body, verdict));
        }
        if verdict == Verdict::CallMismatch
            && let Some([first, dissenter]) = slots.disagreement(slot)
        {
            let (rank, block) = if header.block == first.1 { dissenter } else { first };
            let notice = Header { kind: Kind::Mismatch, rank, block, ..*header };
            reply(member, back, HEADER_LEN, out, |datagram| notice.seal(datagram));
        }
        if verdict.is_drop() {
            return verdict;
        }
        member.counters.totals.rx_value_bytes += body.len() as u64;
        *reply_ports.get_mut(slot, sender.rank) = [back.source, back.destination];

        let Some(ranks) = recipients(verdict, sender.rank, spec.workers) else { return verdict };
        let (result, ports) = (slots.result(slot), &reply_ports.of_slot(slot)[ranks.clone()]);
        let recipients = recipients_among(&mut members[ranks], ports, result.len() - HEADER_LEN);
        out.multicast(recipients, [], result);
        verdict
    }
}

/// Sends the rank a datagram of `len` bytes, which `write` fills.
#[inline(always)]
fn reply(
    member: &mut Member,
    ports: UdpPorts,
    len: usize,
    out: &mut impl Output,
    write: impl FnOnce(&mut [u8]),
) {
    let Some(path) = &mut member.path else { return };
    let len = path.template.frame_len(len);
    out.transmit(path.hop.port, len, |frame| write(path.template.write(ports, frame)));
}

fn observation(
    time: crate::Nanos,
    Sender { job, rank }: Sender,
    header: &Header,
    values: &[u8],
    verdict: Verdict,
) -> Observation {
    Observation {
        time,
        index: header.block.index,
        call: header.block.call as u16,
        slot: header.slot,
        bytes: values.len() as u16,
        job,
        rank,
        set: header.round as u8 & 1,
        is_first: true,
        is_last: true,
        verdict,
    }
}
