//! Checks a registration in itself, before any job is looked at.

use std::{
    net::Ipv4Addr,
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

use swml_proto::{RdmaSessionRequest, UdpSessionRequest};
use swml_switch::{JobSpec, MemberSpec, QueuePairSpec};
use swml_wire::{MAX_SLOTS, MAX_WORKERS, MacAddr, PayloadSize, roce, switchml};

use crate::{
    refusal::{Refusal, refusal, require},
    registry::{Seat, Via},
};

const MAX_SOURCE_PORTS: usize = 256;

/// What the switch's ports and settings allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The smallest of any port.
    pub mtu: usize,
    pub has_raw_frames: bool,
    pub reorder_safe: bool,
}

impl Limits {
    pub fn udp_payload(&self) -> Option<PayloadSize> {
        PayloadSize::largest_within(self.mtu, switchml::OVERHEAD)
    }

    pub fn roce_payload(&self) -> Option<PayloadSize> {
        PayloadSize::largest_within(self.mtu, roce::OVERHEAD).filter(|_| self.has_raw_frames)
    }

    fn check_size(&self, code: i32, overhead: usize) -> Result<PayloadSize, Refusal> {
        let size = PayloadSize::from_code(code.cast_unsigned()).ok_or_else(|| {
            refusal!(Invalid, "packet size code {code} is unknown: use 0 (128 B) to 5 (4096 B)")
        })?;
        let (needed, mtu) = (size.bytes() + overhead, self.mtu);
        let largest = PayloadSize::largest_within(mtu, overhead).map_or(0, PayloadSize::bytes);
        require!(
            needed <= mtu,
            Unsuitable,
            "a {size} payload needs an MTU of {needed}, and the switch's port carries {mtu}: use \
             a payload of at most {largest} B, or raise the MTU"
        );
        Ok(size)
    }
}

/// A rank, or one queue pair of it, that asks to join.
#[derive(Debug)]
pub(crate) struct JoinRequest {
    /// The session id, or the CM's job id.
    pub run: u64,
    pub rank: u8,
    /// The job as this rank sees it.
    pub job: JobSpec,
    pub seat: Seat,
}

impl JoinRequest {
    pub fn udp(request: &UdpSessionRequest, limits: &Limits) -> Result<Self, Refusal> {
        let (rank, workers) = check_rank(request.rank, request.num_workers)?;
        let ip = check_ip(request.ipv4, "set the worker's IP address (worker_ip in switchml.cfg)")?;
        let size = limits.check_size(request.packet_size, switchml::OVERHEAD)?;
        require!(
            request.source_ports.len() <= MAX_SOURCE_PORTS,
            Invalid,
            "a rank may register at most {MAX_SOURCE_PORTS} source ports"
        );
        let port = |&port: &u32| {
            let valid = u16::try_from(port).ok().filter(|&port| port > 0);
            valid.ok_or_else(|| refusal!(Invalid, "source port {port} is not from 1 to 65535"))
        };
        let source_ports = request.source_ports.iter().map(port).collect::<Result<_, _>>()?;

        // The Tofino ignores the size, so some workers leave it at 0.
        let size = Some(size).filter(|&size| size != PayloadSize::MIN);
        let job = JobSpec::udp(workers, size, limits.reorder_safe || request.reorder_safe);
        let seat = Seat {
            via: Via::Grpc,
            member: MemberSpec { source_ports, ..MemberSpec::udp(ip) },
            mac: MacAddr::from_u64(request.mac),
            window: (request.window > 0).then_some(request.window as usize),
        };
        Ok(Self { run: request.session_id, rank, job, seat })
    }

    pub fn roce(request: &RdmaSessionRequest, limits: &Limits) -> Result<Self, Refusal> {
        require!(
            limits.has_raw_frames,
            Unsuitable,
            "this switch runs the udp back end, which cannot serve RoCE: start it with --backend \
             af-xdp, af-packet or dpdk"
        );
        let (rank, workers) = check_rank(request.rank, request.num_workers)?;
        let ip = check_ip(
            request.ipv4,
            "set the worker's GID index (gid_index) to that of its RoCEv2 IPv4 address",
        )?;
        let size = limits.check_size(request.packet_size, roce::OVERHEAD)?;

        let message_size = request.message_size as usize;
        let packets = message_size / size.bytes();
        require!(
            packets.is_power_of_two() && message_size.is_multiple_of(size.bytes()),
            Invalid,
            "a message size of {message_size} B is not a power-of-two number of {size} packets"
        );
        let (queues, psns) = (request.qpns.len(), request.psns.len());
        require!(
            queues == psns,
            Invalid,
            "there are {queues} QPNs and {psns} PSNs: give one PSN for each queue pair"
        );
        require!(queues > 0, Invalid, "there are no QPNs: register at least one queue pair");
        require!(
            queues * packets <= MAX_SLOTS,
            Invalid,
            "{queues} queue pairs with {packets} packets per message need {} slots, and a job has \
             {MAX_SLOTS} slots: use fewer queue pairs or smaller messages",
            queues * packets
        );
        if let Some(qpn) = request.qpns.iter().find(|&&qpn| qpn > roce::MASK_24) {
            return Err(refusal!(Invalid, "QPN {qpn:#x} does not fit in 24 bits"));
        }

        // Verbs takes a PSN modulo 2^24 too, so programs pass any random number.
        let connect = |(&qpn, psn)| Some(QueuePairSpec { qpn, psn: psn & roce::MASK_24 });
        let queue_pairs = request.qpns.iter().zip(&request.psns).map(connect).collect();
        let reorder_safe = limits.reorder_safe || request.reorder_safe;
        let seat = Seat {
            via: Via::Grpc,
            member: MemberSpec { rkey: request.rkey, queue_pairs, ..MemberSpec::udp(ip) },
            mac: MacAddr::from_u64(request.mac),
            window: Some(queues * packets),
        };
        let mut job = JobSpec::roce(workers, size, packets, queues, reorder_safe);
        if request.own_partition && rank == 0 {
            job.partition = fresh_partition();
        }
        Ok(Self { run: request.session_id.into(), rank, job, seat })
    }

    /// The Connection Manager has checked the request against the switch's limits.
    pub fn queue_pair(request: &swml_cm::QueuePair, limits: &Limits) -> Self {
        let join = request.join;
        let (queues, packets) = (usize::from(join.queues), request.packets_per_message() as usize);
        let mut queue_pairs = vec![None; queues];
        queue_pairs[usize::from(join.queue)] =
            Some(QueuePairSpec { qpn: request.qpn, psn: request.psn });
        let seat = Seat {
            via: Via::ConnectionManager,
            member: MemberSpec { rkey: join.rkey, queue_pairs, ..MemberSpec::udp(request.ip) },
            mac: request.mac,
            window: Some(queues * packets),
        };
        let workers = join.workers as u8;
        let job = JobSpec::roce(workers, request.packet_size, packets, queues, limits.reorder_safe);
        Self { run: join.job_id, rank: join.rank as u8, job, seat }
    }
}

/// A full member's key, other than the default. They start anywhere, so that the workers of a daemon
/// that was restarted are unlikely to have it.
fn fresh_partition() -> u16 {
    static COUNT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(..).into());
    0x8001 + COUNT.fetch_add(1, Relaxed) % 0x4000
}

pub(crate) fn check_workers(workers: u32) -> Result<u8, Refusal> {
    require!(
        (1..=MAX_WORKERS).contains(&(workers as usize)),
        Invalid,
        "num_workers is {workers}, and a job has from 1 to {MAX_WORKERS} workers"
    );
    Ok(workers as u8)
}

pub(crate) fn check_rank(rank: u32, workers: u32) -> Result<(u8, u8), Refusal> {
    let workers = check_workers(workers)?;
    require!(
        rank < workers.into(),
        Invalid,
        "rank {rank} is out of range: with num_workers {workers}, use a rank from 0 to {}",
        workers - 1
    );
    Ok((rank as u8, workers))
}

fn check_ip(ip: u32, fix: &str) -> Result<Ipv4Addr, Refusal> {
    let ip = Ipv4Addr::from(ip);
    require!(
        !(ip.is_unspecified() || ip.is_multicast() || ip.is_broadcast()),
        Invalid,
        "the worker registered IP {ip}, which no host has: {fix}"
    );
    Ok(ip)
}
