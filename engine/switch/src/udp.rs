//! SwitchML over UDP.

use swml_wire::{
    Datagram, Flavor, PayloadSize, UdpPorts,
    switchml::{HEADER_LEN, Header},
};

use crate::{
    Output, Pipeline, Verdict,
    job::{Job, Replies, recipients},
    observe::Observation,
    pipeline::Arrival,
    slots::{Contribution, Round},
};

impl Pipeline {
    #[inline(always)]
    pub(crate) fn receive_udp<O: Output>(&mut self, arrival: &Arrival<'_>, out: &mut O) -> Verdict {
        let Datagram { source, ports, payload, .. } = arrival.datagram;
        let Ok((header, values)) = Header::parse(payload) else {
            return self.blame(source, Some(ports.source), Verdict::Truncated);
        };
        let owner = self.settings.steering.owner_of_slot(header.slot);
        if owner != self.settings.steering.core {
            out.hand_off(owner, arrival.hop.port, arrival.frame);
            return Verdict::HandedOff;
        }

        let Some(sender) = self.directory.udp_sender(source, ports.source) else {
            return self.blame(source, None, Verdict::UnknownWorker);
        };
        let Some(Job { spec, members, pool, replies: Replies::Udp(reply_ports) }) =
            self.jobs[usize::from(sender.job)].as_deref_mut()
        else {
            return self.blame(source, None, Verdict::UnknownWorker);
        };
        let Some(Some(member)) = members.get_mut(usize::from(sender.rank)) else {
            return Verdict::UnknownWorker;
        };
        let has_job_size = PayloadSize::from_code(header.size_code.into())
            .is_some_and(|size| values.len() == size.bytes() && spec.size_or(size) == size);
        if !has_job_size {
            member.counters.heard(Verdict::WrongSize, self.now);
            return Verdict::WrongSize;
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
        member.learn_path(arrival, &self.settings, Flavor::Udp);
        *reply_ports.of_sender(&packet) = [ports.destination, ports.source];

        let Some(ranks) = recipients(verdict, &packet, spec.workers) else { return verdict };
        let (set, sums) = pool.slots.result(&packet);
        let reply = Header { exponents: set.exponents, ..header }.to_bytes();
        let reply_ports = &reply_ports.of_slot(packet.slot)[ranks.clone()];
        for (member, &[source, destination]) in members[ranks].iter_mut().zip(reply_ports) {
            let Some(member) = member else { continue };
            let Some(path) = &member.path else { continue };
            member.counters.replies += 1;
            let len = path.envelope.frame_len(HEADER_LEN + sums.len());
            out.transmit(path.hop.port, len, |frame| {
                let payload = path.envelope.write(UdpPorts { source, destination }, frame);
                let (header, values) = payload.split_at_mut(HEADER_LEN);
                header.copy_from_slice(&reply);
                values.copy_from_slice(sums);
            });
        }
        verdict
    }
}
