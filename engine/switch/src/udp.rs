//! The Tofino's format over UDP.

// `multiversion` calls each variant only on a CPU that has its features.
#![allow(unsafe_code)]

use multiversion::multiversion;
use swml_wire::{
    Datagram, PayloadSize, Transport, UdpPorts,
    switchml::{HEADER_LEN, Header},
};

use crate::{
    JobSpec, Output, Pipeline, Verdict,
    aggregate::{Aggregator, Request, recipients},
    arrival::{Arrival, Sender},
    job::{Format, Job, UdpSlots},
    late::UdpSuspect,
    member::{Member, recipients_among},
    prefetch::prefetch,
    run::Tally,
    slots::{Contribution, Position, Round},
    sum,
};

impl Pipeline {
    /// Checks the first frame of a flow, and returns whose it is. An error has been counted.
    #[cold]
    fn admit_udp(&mut self, arrival: &Arrival<'_>) -> Result<Sender, Verdict> {
        let Datagram { source, ports, payload, .. } = arrival.datagram;
        let Ok((header, values)) = Header::parse(payload) else {
            return Err(self.count_drop(source, Some(ports.source), Verdict::Truncated));
        };
        let sender = self.directory.udp_sender(source, ports.source);
        let job = sender.and_then(|sender| self.jobs[usize::from(sender.job)].as_ref());
        let (Some(sender), Some(Job { spec, members, format: Format::Udp(_) })) = (sender, job)
        else {
            return Err(self.count_drop(source, None, Verdict::UnknownWorker));
        };
        if members.get(usize::from(sender.rank)).is_none_or(Option::is_none) {
            return Err(Verdict::UnknownWorker);
        }
        let has_job_size = PayloadSize::from_code(header.size_code.into())
            .is_some_and(|size| values.len() == size.bytes() && spec.size_or(size) == size);
        if !has_job_size {
            return Err(self.count_drop(source, Some(ports.source), Verdict::WrongSize));
        }
        Ok(sender)
    }

    /// `known` is the sender, if the flow has passed the checks before.
    #[inline(always)]
    pub(crate) fn receive_udp(
        &mut self,
        arrival: &Arrival<'_>,
        known: Option<Sender>,
        run: &[&[u8]],
        out: &mut impl Output,
    ) -> Tally {
        let sender = match known.map_or_else(|| self.admit_udp(arrival), Ok) {
            Ok(sender) => sender,
            Err(verdict) => return verdict.into(),
        };
        // The stock worker's two sizes get loops that know their lengths.
        let is_cached = known.is_some();
        match run[0].len() - HEADER_LEN {
            256 => self.serve_run::<256, _>(arrival, sender, is_cached, run, out),
            1024 => self.serve_run::<1024, _>(arrival, sender, is_cached, run, out),
            _ => self.serve_run::<ANY_SIZE, _>(arrival, sender, is_cached, run, out),
        }
    }

    /// Sums, counts and then replies. Each loop is a function, and has the registers to itself.
    #[inline(always)]
    fn serve_run<const SIZE: usize, O: Output>(
        &mut self,
        arrival: &Arrival<'_>,
        sender: Sender,
        is_cached: bool,
        run: &[&[u8]],
        out: &mut O,
    ) -> Tally {
        let Some(Job { spec, members, format: Format::Udp(slots) }) =
            &mut self.jobs[usize::from(sender.job)]
        else {
            unreachable!("the flow has been admitted");
        };
        let aggregator = Aggregator::new(self.now, &self.settings, &mut self.observer);
        let tally =
            sum_run::<SIZE, O>(spec, slots, aggregator, sender, arrival.datagram.ports, run);
        let member = members[usize::from(sender.rank)].as_mut().expect("it has been admitted");
        member.counters.heard_run(tally, self.now);
        if !is_cached && !tally.last.is_drop() {
            member.learn_flow(arrival, sender, &mut self.flows, &self.settings, Transport::Udp);
        }
        if tally.owed().next().is_some() {
            send_results(slots, members, sender.rank, run, tally, out);
        }
        tally
    }
}

const ANY_SIZE: usize = 0;

#[inline(always)]
fn sized<const SIZE: usize>(payload: &[u8]) -> &[u8] {
    if SIZE == ANY_SIZE { payload } else { &payload[..HEADER_LEN + SIZE] }
}

#[inline(always)]
fn parse(rank: u8, payload: &[u8]) -> (Header, Contribution<'_>) {
    let (header, values) = Header::parse(payload).expect("the flow has been admitted");
    let Header { slot, set, exponents, .. } = header;
    let (slot, position) = (slot.into(), Position::ONLY);
    (header, Contribution { rank, slot, set, round: None, position, exponents, values })
}

#[cfg_attr(not(no_avx512), multiversion(targets("x86_64+avx512bw", "x86_64+avx2", "aarch64+neon")))]
#[cfg_attr(no_avx512, multiversion(targets("x86_64+avx2")))]
fn sum_run<const SIZE: usize, O: Output>(
    spec: &JobSpec,
    slots: &mut UdpSlots,
    mut aggregator: Aggregator<'_>,
    sender: Sender,
    ports: UdpPorts,
    run: &[&[u8]],
) -> Tally {
    let mut later = run.iter().skip(2);
    Tally::of(
        run,
        #[inline(always)]
        |payload| {
            // Packets of 256 B are only slowed by it.
            if let (1024, Some(later)) = (SIZE, later.next()) {
                prefetch(sized::<SIZE>(later));
            }
            sum_packet::<O>(spec, slots, &mut aggregator, sender, ports, sized::<SIZE>(payload))
        },
    )
}

#[inline(always)]
fn sum_packet<O: Output>(
    spec: &JobSpec,
    UdpSlots { pool, reply_ports, stale, late }: &mut UdpSlots,
    aggregator: &mut Aggregator<'_>,
    sender: Sender,
    ports: UdpPorts,
    payload: &[u8],
) -> Verdict {
    let (header, mut packet) = parse(sender.rank, payload);
    let numbering = spec.numbering(sender.rank);
    let stale = stale.as_mut().filter(|_| numbering.is_trusted());
    let passed = stale.as_ref().map(|it| it.check(spec.current_calls(), sender.rank, &header));
    if let Some(None) = passed
        && late.as_ref().is_none_or(|late| late.may_be_timers(sender.rank, &header))
    {
        return Verdict::StaleTimer;
    }
    let suspect = UdpSuspect { rank: sender.rank, numbering, header, values: packet.values };
    if late.as_mut().is_some_and(|late| !late.admits(suspect, pool, aggregator.now)) {
        return Verdict::LateDuplicate;
    }
    if spec.reorder_safe {
        let Some(call) = spec.newest_call().widen(header.job_number, spec.job_numbers) else {
            return Verdict::LateDuplicate;
        };
        packet.round = Some(Round { call, tsi: header.tsi });
    }
    let (index, call) = (header.tsi, header.job_number.into());
    let request = Request { sender, packet: &packet, sampled_by: header.slot, index, call };
    let verdict = aggregator.contribute::<O>(pool, request, sum::add_inline);
    if verdict.is_drop() {
        return verdict;
    }
    if let (Verdict::Completed, Some(round)) = (verdict, packet.round) {
        spec.newest_call().reach(round.call);
    }
    if let (Verdict::Added | Verdict::Completed, Some(filter), Some(Some(passed))) =
        (verdict, stale, passed)
    {
        filter.note(spec.current_calls(), sender.rank, &header, passed);
    }
    *reply_ports.of_sender(&packet) = [ports.destination, ports.source];
    verdict
}

#[inline(never)]
fn send_results<O: Output>(
    slots: &UdpSlots,
    members: &mut [Option<Member>],
    rank: u8,
    run: &[&[u8]],
    tally: Tally,
    out: &mut O,
) {
    let UdpSlots { pool, reply_ports, .. } = slots;
    for (index, verdict) in tally.owed() {
        let (header, packet) = parse(rank, run[index]);
        let Some(ranks) = recipients(verdict, rank, members.len() as u8) else { continue };
        let (set, sums) = pool.slots.result(&packet);
        let reply = Header { exponents: set.exponents, ..header }.to_bytes();
        let ports = &reply_ports.of_slot(packet.slot)[ranks.clone()];
        out.multicast(recipients_among(&mut members[ranks], ports, 0), reply, sums);
    }
}
