//! The checks on a request that need no knowledge of other connections, and the answers they give.

use std::net::Ipv4Addr;

use swml_limits::{
    Refusal, RefusalKind, check_payload, check_queues, check_rank, refusal, require,
};
use swml_wire::{
    MAX_SLOTS, MAX_WORKERS, PayloadSize, Route, Transport,
    cm::{self, Join, Limits, PortSpace, Rej, Req, SidrRep, SidrReq, reason, subject},
    roce,
};

use crate::{Jobs, QueuePair};

/// The top bit of a partition key tells full members from limited ones.
const FULL_MEMBER: u16 = 0x8000;

/// The job that `service_id` names and its largest payload, if `peer` may use it.
fn find_job(
    peer: Ipv4Addr,
    service_id: u64,
    jobs: &impl Jobs,
) -> Result<(PortSpace, u16, PayloadSize), Refusal> {
    jobs.admit(peer).map_err(|text| refusal!(Forbidden, "{text}"))?;
    let (space, port) = PortSpace::split(service_id)
        .ok_or_else(|| refusal!(NoSuchJob, "service id {service_id:#x} is not a librdmacm port"))?;
    let largest = jobs.largest_payload(port).ok_or_else(|| {
        refusal!(NoSuchJob, "no job is served on port {port}: use a port of the daemon's --listen")
    })?;
    Ok((space, port, largest))
}

/// The queue pair that `req` asks for. `back` leads to its sender.
pub(crate) fn examine(req: &Req, back: &Route, jobs: &impl Jobs) -> Result<QueuePair, Refusal> {
    let (space, job_port, largest) = find_job(back.destination_ip, req.service_id, jobs)?;
    // With RDMA_PS_TCP, Linux says RC whatever queue pair the program has made for itself.
    let is_uc = matches!((space, req.transport), (_, Req::UC) | (PortSpace::Tcp, Req::RC));
    require!(is_uc, Transport, "the daemon needs a UC queue pair: use IBV_QPT_UC");
    let key = req.partition;
    require!(
        key | FULL_MEMBER == roce::DEFAULT_PARTITION,
        Invalid,
        "partition key {key:#06x} is not 0xffff"
    );

    let join = Join::parse(&req.private_data).map_err(|why| refusal!(Invalid, "{why}"))?;
    let Join { rank, workers, queue, queues, message_size, .. } = join;
    let packet_size = packet_size(req, &join, largest)?;
    check_payload(packet_size, largest, Transport::Roce)?;
    check_rank(rank.into(), workers.into())?;
    require!(queue < queues, Invalid, "queue index {queue} is not below the queue count, {queues}");
    check_queues(queues.into(), message_size, packet_size)?;
    let (ip, mac) = (back.destination_ip, back.destination_mac);
    Ok(QueuePair {
        job_port,
        join,
        packet_size,
        ip,
        mac,
        qpn: req.local_qpn,
        psn: req.starting_psn,
    })
}

/// The size that the private data names, or else the largest that the path and a message allow.
fn packet_size(req: &Req, join: &Join, largest: PayloadSize) -> Result<PayloadSize, Refusal> {
    let path = req.path_payload().ok_or_else(|| {
        refusal!(PacketSize(largest), "path MTU code {} is not from 1 to 5", req.path_mtu)
    })?;
    // A message size that no packet size divides is left for `check_queues` to refuse.
    let message = (join.message_size as usize).next_power_of_two().max(PayloadSize::MIN.bytes());
    let most = path.bytes().min(message);
    let bytes = if join.packet_size == 0 { most } else { join.packet_size.into() };
    PayloadSize::from_bytes(bytes).filter(|_| bytes <= most).ok_or_else(|| {
        refusal!(
            Invalid,
            "packet size {bytes} is not a power of two from 128 to {most}, the lesser of the path \
             MTU and the message size"
        )
    })
}

fn reason_for(kind: RefusalKind) -> u16 {
    use RefusalKind::*;
    match kind {
        Forbidden | Invalid | Unsuitable | Taken => reason::CONSUMER,
        OverLimit | Full => reason::NO_RESOURCES,
        NoSuchJob => reason::INVALID_SERVICE_ID,
        Transport => reason::INVALID_TRANSPORT,
        PacketSize(_) => reason::INVALID_MTU,
        Stale => reason::STALE_CONNECTION,
        ClassVersion => reason::INVALID_CLASS_VERSION,
    }
}

pub(crate) fn rejection(req: &Req, refusal: &Refusal) -> Rej {
    let mut rej = Rej {
        remote_id: req.local_id,
        subject: subject::REQ,
        reason: reason_for(refusal.kind),
        private_data: cm::text(&refusal.text),
        ..Rej::default()
    };
    // Two reasons come with the value that would have been accepted (12.6.7.2).
    (rej.info_len, rej.info[0]) = match refusal.kind {
        RefusalKind::PacketSize(largest) => (1, largest.code() << 4),
        RefusalKind::ClassVersion => (1, cm::CLASS_VERSION),
        _ => (0, 0),
    };
    rej
}

/// The switch has no datagram service, so the answer names no queue pair, only the limits.
pub(crate) fn describe(request: &SidrReq, peer: Ipv4Addr, jobs: &mut impl Jobs) -> SidrRep {
    let SidrReq { request_id, service_id, .. } = *request;
    let (status, private_data) = match find_job(peer, service_id, jobs) {
        Ok((.., packet_size)) => {
            let (workers, slots) = (MAX_WORKERS as u32, MAX_SLOTS as u32);
            let limits = Limits { packet_size: packet_size.bytes() as u16, workers, slots };
            (SidrRep::VALID, limits.to_bytes())
        }
        Err(refusal) => {
            jobs.refused(peer, &refusal);
            let is_unknown = refusal.kind == RefusalKind::NoSuchJob;
            let status = if is_unknown { SidrRep::UNSUPPORTED } else { SidrRep::REJECTED };
            (status, cm::text(&refusal.text))
        }
    };
    let qkey = SidrRep::RDMA_CM_QKEY;
    SidrRep { request_id, status, service_id, qkey, private_data, ..SidrRep::default() }
}
