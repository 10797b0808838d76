//! The checks on a request that need no knowledge of other connections, and the answers they give.

use std::net::Ipv4Addr;

use swml_wire::cm::{self, Join, Limits, PortSpace, Rej, Req, SidrRep, SidrReq, subject};
use swml_wire::{PayloadSize, Route, roce};

use crate::RefusalKind::{self, Forbidden, Full, Invalid, NoSuchJob, Transport};
use crate::{JobLimits, Jobs, QueuePair, Refusal};

/// The top bit of a partition key tells full members from limited ones.
const FULL_MEMBER: u16 = 0x8000;

fn refuse<T>(kind: RefusalKind, text: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::new(kind, text))
}

/// The job that `service_id` names, if `peer` may use it.
fn find_job(
    peer: Ipv4Addr,
    service_id: u64,
    jobs: &impl Jobs,
) -> Result<(PortSpace, u16, JobLimits), Refusal> {
    jobs.admit(peer).map_err(|text| Refusal::new(Forbidden, text))?;
    let Some((space, port)) = PortSpace::split(service_id) else {
        return refuse(NoSuchJob, format!("service id {service_id:#x} is not a librdmacm port"));
    };
    match jobs.limits(port) {
        Some(limits) => Ok((space, port, limits)),
        None => refuse(
            NoSuchJob,
            format!("no job is served on port {port}: use a port of the switch's --listen"),
        ),
    }
}

/// The queue pair that `req` asks for. `back` leads to its sender.
pub(crate) fn examine(req: &Req, back: &Route, jobs: &impl Jobs) -> Result<QueuePair, Refusal> {
    let (space, job_port, limits) = find_job(back.destination_ip, req.service_id, jobs)?;
    // With RDMA_PS_TCP, Linux says RC whatever queue pair the program has made for itself.
    if !matches!((space, req.transport), (_, Req::UC) | (PortSpace::Tcp, Req::RC)) {
        return refuse(Transport, "the switch needs a UC queue pair: use IBV_QPT_UC");
    }
    if req.partition | FULL_MEMBER != roce::DEFAULT_PARTITION {
        return refuse(Invalid, format!("partition key {:#06x} is not 0xffff", req.partition));
    }
    let join = Join::parse(&req.private_data).or_else(|why| refuse(Invalid, why.to_string()))?;
    let queue_pair = QueuePair {
        job_port,
        join,
        packet_size: packet_size(req, &join, limits.packet_size)?,
        ip: back.destination_ip,
        mac: back.destination_mac,
        qpn: req.local_qpn,
        psn: req.starting_psn,
    };
    check_place(&queue_pair, &limits)?;
    Ok(queue_pair)
}

fn packet_size(req: &Req, join: &Join, largest: PayloadSize) -> Result<PayloadSize, Refusal> {
    let too_large = RefusalKind::PacketSize(largest);
    let Some(path) = req.path_payload() else {
        return refuse(too_large, format!("path MTU code {} is not from 1 to 5", req.path_mtu));
    };
    let message = join.message_size as usize;
    if !message.is_power_of_two() || message < PayloadSize::MIN.bytes() {
        let text = format!("a message of {message} B is not a power-of-two number of packets");
        return refuse(Invalid, text);
    }
    let most = path.bytes().min(message);
    let bytes = if join.packet_size == 0 { most } else { join.packet_size.into() };
    match PayloadSize::from_bytes(bytes).filter(|_| bytes <= most) {
        Some(size) if size <= largest => Ok(size),
        Some(size) => refuse(
            too_large,
            format!(
                "packets of {size} do not fit the switch's ports, which carry {largest}: \
                 raise their MTU or lower the worker's"
            ),
        ),
        None => refuse(
            Invalid,
            format!(
                "packet size {bytes} is not a power of two from 128 to {most}, \
                 the lesser of the path MTU and the message size"
            ),
        ),
    }
}

fn check_place(queue_pair: &QueuePair, limits: &JobLimits) -> Result<(), Refusal> {
    let Join { rank, workers, queue, queues, .. } = queue_pair.join;
    let packets = queue_pair.packets_per_message();
    if rank >= workers {
        refuse(Invalid, format!("rank {rank} is not below the worker count, {workers}"))
    } else if queue >= queues {
        refuse(Invalid, format!("queue index {queue} is not below the queue count, {queues}"))
    } else if u32::from(workers) > limits.workers {
        refuse(Full, format!("{workers} workers are more than a job's {}", limits.workers))
    } else if u64::from(queues) * u64::from(packets) > limits.slots.into() {
        let slots = limits.slots;
        let text = format!(
            "{queues} queue pairs with {packets} packets per message need more than a job's \
             {slots} slots"
        );
        refuse(Full, text)
    } else {
        Ok(())
    }
}

pub(crate) fn rejection(req: &Req, refusal: &Refusal) -> Rej {
    let mut rej = Rej {
        remote_id: req.local_id,
        subject: subject::REQ,
        reason: refusal.kind.reason(),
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
        Ok((_, _, JobLimits { packet_size, workers, slots })) => {
            let limits = Limits { packet_size: packet_size.bytes() as u16, workers, slots };
            (SidrRep::VALID, limits.to_bytes())
        }
        Err(refusal) => {
            jobs.refused(peer, &refusal);
            let is_unknown = refusal.kind == NoSuchJob;
            let status = if is_unknown { SidrRep::UNSUPPORTED } else { SidrRep::REJECTED };
            (status, cm::text(&refusal.text))
        }
    };
    let qkey = SidrRep::RDMA_CM_QKEY;
    SidrRep { request_id, status, service_id, qkey, private_data, ..SidrRep::default() }
}
