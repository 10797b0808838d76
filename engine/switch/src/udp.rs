//! The Tofino's format over UDP.

use swml_wire::{
    Datagram, PayloadSize, Transport, UdpPorts, native,
    switchml::{HEADER_LEN, Header},
};

use crate::{
    Output, Pipeline, Verdict,
    aggregate::{Request, recipients},
    arrival::{Arrival, Sender},
    job::{Format, Job},
    member::Member,
    slots::{Contribution, Position, Round},
};

impl Pipeline {
    /// `known` is the sender, if the flow has passed the checks before.
    #[inline(always)]
    pub(crate) fn receive_udp<O: Output>(
        &mut self,
        arrival: &Arrival<'_>,
        known: Option<Sender>,
        out: &mut O,
    ) -> Verdict {
        let Datagram { source, ports, payload, .. } = arrival.datagram;
        if native::is_native(payload) {
            return self.receive_native(arrival, known, out);
        }
        let Ok((header, values)) = Header::parse(payload) else {
            return self.count_drop(source, Some(ports.source), Verdict::Truncated);
        };
        let steering = self.settings.steering;
        if steering.cores > 1 && steering.owner_of_slot(header.slot) != steering.core {
            out.hand_off(steering.owner_of_slot(header.slot), arrival.port, arrival.frame);
            return Verdict::HandedOff;
        }

        let sender =
            if known.is_some() { known } else { self.directory.udp_sender(source, ports.source) };
        let Some(sender) = sender else {
            return self.count_drop(source, None, Verdict::UnknownWorker);
        };
        let (
            Some(Job { spec, members, format: Format::Udp { pool, reply_ports, stale } }),
            aggregator,
        ) = self.job_and_aggregator(sender.job)
        else {
            return self.count_drop(source, None, Verdict::UnknownWorker);
        };
        if known.is_none() {
            if members.get(usize::from(sender.rank)).is_none_or(Option::is_none) {
                return Verdict::UnknownWorker;
            }
            let has_job_size = PayloadSize::from_code(header.size_code.into())
                .is_some_and(|size| values.len() == size.bytes() && spec.size_or(size) == size);
            if !has_job_size {
                return self.count_drop(source, Some(ports.source), Verdict::WrongSize);
            }
        }

        let passed = stale.as_ref().map(|it| it.check(spec.current_calls(), sender.rank, &header));
        if let Some(None) = passed {
            return self.count_drop(source, Some(ports.source), Verdict::StaleTimer);
        }
        let mut round = None;
        if spec.reorder_safe {
            let Some(call) = spec.newest_call().widen(header.job_number, spec.job_numbers) else {
                return self.count_drop(source, Some(ports.source), Verdict::LateDuplicate);
            };
            round = Some(Round { call, tsi: header.tsi });
        }
        let packet = Contribution {
            rank: sender.rank,
            slot: header.slot.into(),
            set: header.set,
            round,
            position: Position::ONLY,
            exponents: header.exponents,
            values,
        };
        let member = members[usize::from(sender.rank)].as_mut().expect("it has been checked");
        let (is_cached, index, call) = (known.is_some(), header.tsi, header.job_number.into());
        let request = Request {
            arrival,
            sender,
            is_cached,
            packet: &packet,
            sampled_by: header.slot,
            index,
            call,
        };
        let verdict = aggregator.contribute::<O>(pool, member, Transport::Udp, request);
        if verdict.is_drop() {
            return verdict;
        }
        if let (Verdict::Completed, Some(round)) = (verdict, round) {
            spec.newest_call().reach(round.call);
        }
        if let (Verdict::Added | Verdict::Completed, Some(filter), Some(Some(passed))) =
            (verdict, stale, passed)
        {
            filter.note(spec.current_calls(), sender.rank, &header, passed);
        }
        *reply_ports.of_sender(&packet) = [ports.destination, ports.source];

        let Some(ranks) = recipients(verdict, packet.rank, spec.workers) else { return verdict };
        let (set, sums) = pool.slots.result(&packet);
        let reply = Header { exponents: set.exponents, ..header };
        let reply_ports = &reply_ports.of_slot(packet.slot)[ranks.clone()];
        send_results(&mut members[ranks], reply_ports, &reply, sums, out);
        verdict
    }
}

/// This is a function of its own, so that its loop has the registers to itself.
#[inline(never)]
fn send_results(
    members: &mut [Option<Member>],
    ports: &[[u16; 2]],
    reply: &Header,
    sums: &[u8],
    out: &mut impl Output,
) {
    for (member, &[source, destination]) in members.iter_mut().zip(ports) {
        let Some(Member { path: Some(path), counters, .. }) = member else { continue };
        counters.totals.replies += 1;
        let len = path.template.frame_len(HEADER_LEN + sums.len());
        out.transmit(
            path.hop.port,
            len,
            #[inline(always)]
            move |frame| {
                let payload = path.template.write(UdpPorts { source, destination }, frame);
                let (header, values) = payload.split_at_mut(HEADER_LEN);
                header.copy_from_slice(&reply.to_bytes());
                values.copy_from_slice(sums);
            },
        );
    }
}
