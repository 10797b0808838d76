//! swml's own protocol, which `docs/internals/native-protocol.md` specifies.
//!
//! A packet names its sender by key and rank, so the directory of addresses plays no part. The way
//! back is wherever the rank's data and queries come from, which lets NAT stand in between.

mod contributor;
mod ipv6;
mod lent;
mod own;
mod probe;
mod unchecked;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
};

use contributor::Contributor;
pub use lent::{Claims, Loan};
use swml_wire::{
    Transport, UdpPorts,
    native::{self, HEADER_LEN, Header, Kind, Ticket},
};

use crate::{
    JobId, Output, Pipeline, Verdict,
    arrival::{Arrival, IpVersion, Sender},
    job::Format,
    run::Tally,
};

impl Pipeline {
    /// Takes the start of a run. `known` is the rank that last sent on its flow, but each packet
    /// still says whose it is.
    #[inline(never)]
    pub(crate) fn receive_native<O: Output>(
        &mut self,
        arrival: &Arrival<'_, impl IpVersion>,
        known: Option<Sender>,
        run: &[&[u8]],
        out: &mut O,
    ) -> Tally {
        let back = arrival.datagram.ports.swapped();
        if let Some(tally) = known.and_then(|sender| self.receive_data(sender, back, run, out)) {
            return tally;
        }
        let verdict = self.serve_native(arrival, run[0], |pipeline, sender, header, body| {
            match header.kind {
                Kind::Data | Kind::Request | Kind::Query => {
                    if known != Some(sender) {
                        pipeline.follow(arrival, sender, header.key);
                    }
                    pipeline.serve_slots(sender, back, header, body, out)
                }
                Kind::Probe => pipeline.echo(arrival, Transport::Udp, header, body, out),
                _ => Verdict::BadHeader,
            }
        });
        verdict.into()
    }

    /// Takes the start of a run, as far as that says that it is the data of `sender`.
    #[inline(always)]
    fn receive_data<O: Output>(
        &mut self,
        sender: Sender,
        back: UdpPorts,
        run: &[&[u8]],
        out: &mut O,
    ) -> Option<Tally> {
        let (key, mut rank) = Contributor::of(self, sender, back)?;
        let count = run.iter().take_while(|it| native::is_data_from(it, key, sender.rank)).count();
        if count == 0 {
            return None;
        }
        let tally = Tally::of(
            &run[..count],
            #[inline(always)]
            |datagram| rank.take_data(datagram, out),
        );
        let now = rank.now;
        rank.member().counters.heard_run(tally, now);
        Some(tally)
    }

    /// Has `serve` judge a datagram that is intact and from a rank, and counts the verdict.
    #[inline(always)]
    fn serve_native(
        &mut self,
        arrival: &Arrival<'_, impl IpVersion>,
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
            None => self.strangers.note(now, arrival.datagram.source.into(), verdict),
        }
        verdict
    }

    /// Has the rank's replies go where this frame came from.
    #[cold]
    fn follow(&mut self, arrival: &Arrival<'_, impl IpVersion>, sender: Sender, key: u64) {
        let job = self.jobs[usize::from(sender.job)].as_mut();
        let job = job.filter(|job| matches!(job.format, Format::Native { .. }));
        let Some(member) = job.and_then(|job| job.member(sender.rank)) else { return };
        member.ip = arrival.datagram.source.into();
        let ticket = Some(ticket_for(self.settings.secret, key, member.ip));
        member.is_proven &= std::mem::replace(&mut member.ticket, ticket) == ticket;
        member.learn_flow(arrival, sender, &mut self.flows, &self.settings, Transport::Udp);
    }

    /// Takes data, a request or a query. `back` is the ports of a reply to it.
    #[inline(always)]
    fn serve_slots<O: Output>(
        &mut self,
        sender: Sender,
        back: UdpPorts,
        header: &Header,
        body: &[u8],
        out: &mut O,
    ) -> Verdict {
        let Some((_, mut rank)) = Contributor::of(self, sender, back) else {
            return Verdict::BadHeader;
        };
        if header.kind == Kind::Query {
            rank.send_status(header, body.len(), out);
            return Verdict::Queried;
        }
        let values = match (header.kind, Ticket::try_from(body)) {
            (Kind::Request, Ok(ticket)) if rank.admit(header, ticket, out) => &[],
            (Kind::Request, Ok(_)) => return Verdict::Probed,
            (Kind::Request, Err(_)) => return Verdict::WrongSize,
            _ => body,
        };
        rank.contribute(header, values, out)
    }
}

/// All cores come to the same. The hasher is SipHash, so one ticket says nothing of another.
fn ticket_for(secret: u64, key: u64, ip: IpAddr) -> Ticket {
    let mut hasher = DefaultHasher::new();
    (secret, key, ip).hash(&mut hasher);
    (hasher.finish() as u32).to_le_bytes()
}
