//! The Tofino's format over UDP.

use swml_wire::{Datagram, PayloadSize, Transport, switchml::Header};

use crate::{
    Output, Pipeline, Verdict,
    aggregate::{Request, recipients},
    arrival::{Arrival, Sender},
    job::{Format, Job},
    member::recipients_among,
    run::{Run, Tally},
    slots::{Contribution, Position, Round},
};

impl Pipeline {
    /// Checks the first frame of a flow, and returns whose it is. An error has been counted.
    #[cold]
    pub(crate) fn admit_udp(&mut self, arrival: &Arrival<'_>) -> Result<Sender, Verdict> {
        let Datagram { source, ports, payload, .. } = arrival.datagram;
        let Ok((header, values)) = Header::parse(payload) else {
            return Err(self.count_drop(source, Some(ports.source), Verdict::Truncated));
        };
        let sender = self.directory.udp_sender(source, ports.source);
        let job = sender.and_then(|sender| self.jobs[usize::from(sender.job)].as_ref());
        let (Some(sender), Some(Job { spec, members, format: Format::Udp { .. } })) = (sender, job)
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

    /// Sums a run of a flow that has been admitted.
    #[inline(always)]
    pub(crate) fn receive_udp<O: Output>(
        &mut self,
        arrival: &Arrival<'_>,
        sender: Sender,
        is_cached: bool,
        run: Run<'_>,
        out: &mut O,
    ) -> Tally {
        let (
            Some(Job { spec, members, format: Format::Udp { pool, reply_ports, stale } }),
            mut aggregator,
        ) = self.job_and_aggregator(sender.job)
        else {
            unreachable!("the flow has been admitted");
        };
        let (rank, ports, mut tally) = (sender.rank, arrival.datagram.ports, Tally::default());
        for payload in run {
            let (header, values) = Header::parse(payload).expect("the flow has been admitted");
            let passed = stale.as_ref().map(|it| it.check(spec.current_calls(), rank, &header));
            if let Some(None) = passed {
                tally.count(Verdict::StaleTimer);
                break;
            }
            let mut round = None;
            if spec.reorder_safe {
                let Some(call) = spec.newest_call().widen(header.job_number, spec.job_numbers)
                else {
                    tally.count(Verdict::LateDuplicate);
                    break;
                };
                round = Some(Round { call, tsi: header.tsi });
            }
            let packet = Contribution {
                rank,
                slot: header.slot.into(),
                set: header.set,
                round,
                position: Position::ONLY,
                exponents: header.exponents,
                values,
            };
            let request = Request {
                arrival,
                sender,
                is_cached,
                packet: &packet,
                sampled_by: header.slot,
                index: header.tsi,
                call: header.job_number.into(),
            };
            let verdict = aggregator.contribute::<O>(pool, members, Transport::Udp, request);
            if let (Verdict::Completed, Some(round)) = (verdict, round) {
                spec.newest_call().reach(round.call);
            }
            if let (Verdict::Added | Verdict::Completed, Some(filter), Some(Some(passed))) =
                (verdict, &mut *stale, passed)
            {
                filter.note(spec.current_calls(), rank, &header, passed);
            }
            if !verdict.is_drop() {
                *reply_ports.of_sender(&packet) = [ports.destination, ports.source];
            }
            if let Some(ranks) = recipients(verdict, rank, spec.workers) {
                let (set, sums) = pool.slots.result(&packet);
                let reply = Header { exponents: set.exponents, ..header };
                let ports = &reply_ports.of_slot(packet.slot)[ranks.clone()];
                out.multicast(
                    recipients_among(&mut members[ranks], ports, 0),
                    reply.to_bytes(),
                    sums,
                );
            }
            if !tally.count(verdict) {
                break;
            }
        }
        let member = members[usize::from(rank)].as_mut().expect("the flow has been admitted");
        member.counters.heard_run(tally, aggregator.now);
        tally
    }
}
