//! SwitchML over RoCEv2: RDMA WRITEs on unreliable connections.
//!
//! Only a message's first packet names a slot, in its rkey. Each later packet goes to the next slot,
//! which its queue pair keeps track of. A reply is a WRITE back to the address that the request's
//! first packet gave.

use swml_wire::{
    Burst, Datagram, Malformed, Transport, UdpPorts,
    icrc::{self, IcrcWriter},
    native,
    roce::{self, Bth, Immediate, Reth, SwitchQpn, Write, opcode},
};

use crate::{
    Output, Pipeline, PortId, Verdict,
    aggregate::{Aggregator, Request, recipients},
    arrival::{Arrival, Sender},
    job::{Format, Job, RdmaTarget},
    late::RoceSuspect,
    member::Member,
    slots::{Contribution, Position},
    sum,
};

/// A reply's UDP source port is this plus the rank, as on the Tofino.
const FIRST_SOURCE_PORT: u16 = 0x8000;

#[inline(always)]
pub(crate) fn reply_ports(rank: u16) -> UdpPorts {
    UdpPorts { source: FIRST_SOURCE_PORT | rank, destination: roce::PORT }
}

/// A packet of an RDMA WRITE to one of the switch's queue pairs.
struct WritePacket<'a> {
    bth: Bth,
    qpn: SwitchQpn,
    write: Write,
    values: &'a [u8],
}

impl Pipeline {
    /// `known` is the rank that last sent on this flow. Ranks that share an address can share one.
    #[inline(never)]
    pub(crate) fn receive_roce(
        &mut self,
        port: PortId,
        frame: &[u8],
        packet: &[u8],
        known: Option<Sender>,
        out: &mut impl Output,
    ) -> Verdict {
        let Some(datagram) = Datagram::in_checked_packet(packet) else { return Verdict::Truncated };
        let arrival = &Arrival { port, frame, datagram };
        let source = arrival.datagram.source;
        let Ok((bth, body)) = Bth::parse(arrival.datagram.payload) else {
            return self.count_drop(source, None, Verdict::Truncated);
        };
        let qpn = SwitchQpn::from_number(bth.qpn);
        if let Some(owner) = qpn.map(|qpn| self.settings.steering.owner_of_queue(qpn.queue))
            && owner != self.settings.steering.core
            && bth.opcode != opcode::UC_SEND_ONLY
        {
            out.hand_off(owner, port, &Burst::Frames(&[frame]), 1);
            return Verdict::HandedOff;
        }
        if self.settings.check_icrc && !icrc::is_valid(packet) {
            return self.count_drop(source, None, Verdict::BadIcrc);
        }
        if (bth.opcode, bth.qpn) == (opcode::UD_SEND_ONLY, roce::CM_QPN) {
            if bth.partition != roce::DEFAULT_PARTITION {
                return self.count_drop(source, None, Verdict::WrongPartition);
            }
            let has_room = out.to_connection_manager(port, frame);
            return if has_room {
                Verdict::ToConnectionManager
            } else {
                Verdict::ConnectionManagerBusy
            };
        }
        let outcome = match (Write::parse(bth.opcode, body), qpn) {
            (Ok((write, values)), Some(qpn)) => {
                self.aggregate(arrival, known, &WritePacket { bth, qpn, write, values }, out)
            }
            (Ok(_), None) => Err(Verdict::UnknownQueuePair),
            (Err(_), _) if bth.opcode == opcode::CNP => Ok(self.receive_cnp(source, &bth)),
            (Err(_), _) if bth.opcode == opcode::UC_SEND_ONLY && native::is_native(body) => {
                Ok(self.receive_roce_probe(arrival, body, out))
            }
            (Err(Malformed::OtherProtocol), _) => Err(Verdict::UnsupportedOpcode),
            (Err(malformed), _) => Err(malformed.into()),
        };
        outcome.unwrap_or_else(|verdict| self.count_drop(source, None, verdict))
    }

    /// An error is a drop that has not been counted against any rank.
    #[inline(always)]
    fn aggregate<O: Output>(
        &mut self,
        arrival: &Arrival<'_>,
        known: Option<Sender>,
        &WritePacket { bth, qpn, ref write, values }: &WritePacket<'_>,
        out: &mut O,
    ) -> Result<Verdict, Verdict> {
        let source = arrival.datagram.source;
        // Named jobs on one host can share a flow, and the cache does not compare partition keys.
        let has_partition = |sender: &Sender| {
            let job = self.jobs[usize::from(sender.job)].as_ref();
            job.is_some_and(|job| job.spec.partition == bth.partition)
        };
        let id = match known.filter(has_partition) {
            Some(sender) => sender.job,
            None => self.roce_job(source, bth.partition).ok_or(Verdict::UnknownWorker)?,
        };
        let Self { jobs, settings, flows, observer, .. } = self;
        let Some(Job { spec, members, format: Format::Roce { pool, replies } }) =
            &mut jobs[usize::from(id)]
        else {
            return Err(Verdict::UnknownWorker);
        };
        if bth.partition != spec.partition {
            return Err(Verdict::WrongPartition);
        }
        let member = members.get_mut(usize::from(qpn.rank)).and_then(Option::as_mut);
        let member =
            member.filter(|member| member.ip == source).ok_or(Verdict::UnknownQueuePair)?;
        let queue = settings.steering.index_on_owner(qpn.queue);
        let queue_pair = member.queue_pairs.get_mut(queue).filter(|pair| pair.peer.is_some());
        let queue_pair = queue_pair.ok_or(Verdict::UnknownQueuePair)?;

        let first_slot = u32::from(qpn.queue) * replies.packets_per_message;
        let slots = first_slot..first_slot + replies.packets_per_message;
        let has_job_size =
            bth.padding == 0 && spec.size().is_some_and(|size| size.bytes() == values.len());
        let suspect =
            RoceSuspect { numbering: spec.numbering(qpn.rank), psn: bth.psn, write, values };
        let insists = |packet| {
            pool.insistence.get_mut(first_slot as usize, qpn.rank).convinces(packet, self.now)
        };
        let key = if !has_job_size {
            Err(Verdict::WrongSize)
        } else if spec.filters_late && !queue_pair.psns.admits(suspect, insists) {
            queue_pair.counters.packets += 1;
            Err(Verdict::LateDuplicate)
        } else {
            queue_pair.receive(bth.psn, write, slots, spec.reorder_safe)
        };
        let key = match key {
            Ok(key) => key,
            Err(verdict) => {
                member.counters.heard(verdict, self.now);
                return Ok(verdict);
            }
        };

        let immediate = write.immediate.unwrap_or_default();
        let packet = Contribution {
            rank: qpn.rank,
            slot: (key >> 1) as usize,
            set: key as u8 & 1,
            round: None,
            position: Position::new(write.reth.is_some(), write.is_last),
            exponents: immediate.exponents,
            values,
        };
        let sender = Sender { job: id, rank: qpn.rank };
        let (index, call) = (write.reth.map_or(0, |reth| reth.length), immediate.message_id);
        let request = Request { sender, packet: &packet, sampled_by: qpn.queue, index, call };
        let verdict =
            Aggregator::new(self.now, settings, observer).contribute::<O>(pool, request, sum::add);
        member.counters.heard(verdict, self.now);
        if verdict.is_drop() {
            return Ok(verdict);
        }
        if known != Some(sender) {
            member.learn_flow(arrival, sender, flows, settings, Transport::Roce);
        }
        if let Some(Reth { address, length, .. }) = write.reth {
            *replies.targets.of_sender(&packet) = RdmaTarget { address, length };
        }

        let Some(ranks) = recipients(verdict, packet.rank, spec.workers) else {
            return Ok(verdict);
        };
        let (set, sums) = pool.slots.result(&packet);
        let sums_crc = &mut replies.crcs[packet.slot][usize::from(packet.set)];
        if verdict == Verdict::Completed {
            *sums_crc = icrc::of_values(sums);
        }
        let immediate = Immediate { exponents: set.exponents, ..immediate };
        let result = Completion {
            immediate,
            key,
            queue,
            partition: if spec.key.is_some() { spec.partition } else { roce::DEFAULT_PARTITION },
            sums,
            crc: *sums_crc,
            icrc_writer: &replies.icrc_writer,
        };
        let send = match (write.reth.is_some(), write.is_last) {
            (true, false) => Completion::send::<true, false>,
            (false, false) => Completion::send::<false, false>,
            (false, true) => Completion::send::<false, true>,
            (true, true) => Completion::send::<true, true>,
        };
        let targets = &replies.targets.of_slot(packet.slot)[ranks.clone()];
        send(&result, ranks.start as u16, &mut members[ranks], targets, out);
        Ok(verdict)
    }
}

/// What the replies for one slot share.
struct Completion<'a> {
    immediate: Immediate,
    key: u32,
    /// The queue's index among those that this core owns.
    queue: usize,
    partition: u16,
    sums: &'a [u8],
    crc: u32,
    icrc_writer: &'a IcrcWriter,
}

impl Completion<'_> {
    /// This is compiled for each place in a message, so that every field has a fixed offset.
    fn send<const IS_FIRST: bool, const IS_LAST: bool>(
        &self,
        first_rank: u16,
        members: &mut [Option<Member>],
        targets: &[RdmaTarget],
        out: &mut impl Output,
    ) {
        let ranks = members.iter_mut().zip(targets).zip(first_rank..);
        for ((member, &RdmaTarget { address, length }), rank) in ranks {
            let Some(Member { path: Some(path), rkey, queue_pairs, counters, .. }) = member else {
                continue;
            };
            let reply = Write {
                reth: IS_FIRST.then_some(Reth { address, rkey: *rkey, length }),
                is_last: IS_LAST,
                immediate: IS_LAST.then_some(self.immediate),
            };
            let Some(peer) = queue_pairs[self.queue].send(self.key, &reply) else {
                counters.totals.reply_withheld += 1;
                continue;
            };
            counters.totals.replies += 1;
            let ports = reply_ports(rank);
            let len = path.template.frame_len(reply.payload_len(self.sums.len()));
            out.transmit(
                path.hop.port,
                len,
                #[inline(always)]
                move |frame| {
                    let link_len = path.template.link_len();
                    let payload = path.template.write(ports, frame);
                    reply.write(peer.qpn, peer.psn, payload);
                    Bth::set_partition(payload, self.partition);
                    self.icrc_writer.seal(&mut frame[link_len..], self.crc);
                    // The copy comes last, and runs while the CPU waits for the headers' CRC.
                    let end = frame.len() - icrc::LEN;
                    frame[end - self.sums.len()..end].copy_from_slice(self.sums);
                },
            );
        }
    }
}
