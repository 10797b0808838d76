//! SwitchML over UDP.

use swml_wire::{
    Datagram, PayloadSize, Transport, UdpPorts,
    switchml::{HEADER_LEN, Header},
};

use crate::{
    Output, Pipeline, Verdict,
    directory::Sender,
    job::{Job, Replies, recipients},
    member::Member,
    observe::Observation,
    pipeline::Arrival,
    slots::{Contribution, Round},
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
        let Some(Job { spec, members, pool, replies: Replies::Udp(reply_ports) }) =
            self.jobs[usize::from(sender.job)].as_mut()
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

        let round = || Round { call: spec.widen(header.job_number), tsi: header.tsi };
        let packet = Contribution {
            rank: sender.rank,
            slot: header.slot.into(),
            set: header.set,
            round: spec.reorder_safe.then(round),
            position: 0,
            exponents: header.exponents,
            values,
        };
        let verdict = pool.contribute(&packet, self.now, self.settings.resend_holdoff);
        let member = members[usize::from(sender.rank)].as_mut().expect("it has been checked");
        member.counters.heard(verdict, self.now);
        if O::MAY_OBSERVE
            && let Some(observer) = &mut self.observer
        {
            observer.record(header.slot, || Observation {
                time: self.now,
                index: header.tsi,
                call: header.job_number.into(),
                slot: header.slot,
                bytes: values.len() as u16,
                job: sender.job,
                rank: sender.rank,
                set: header.set,
                is_first: true,
                is_last: true,
                verdict,
            });
        }
        if verdict.is_drop() {
            return verdict;
        }
        if known.is_none() {
            member.learn_flow(arrival, sender, &mut self.flows, &self.settings, Transport::Udp);
        }
        *reply_ports.of_sender(&packet) = [ports.destination, ports.source];

        let Some(ranks) = recipients(verdict, &packet, spec.workers) else { return verdict };
        let (set, sums) = pool.slots.result(&packet);
        let reply = Header { exponents: set.exponents, ..header };
        let reply_ports = &reply_ports.of_slot(packet.slot)[ranks.clone()];
        send_results(&mut members[ranks], reply_ports, &reply, sums, out);
        verdict
    }
}

/// A function of its own, so that its loop has the registers to itself.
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
