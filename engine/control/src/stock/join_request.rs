//! Turns each kind of registration into one [`JoinRequest`], which is sound in itself. Whether it
//! agrees with its job is for the registry to say.

use std::{
    net::Ipv4Addr,
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

use swml_config::ReorderSafety;
use swml_limits::{Refusal, check_payload, check_queues, check_rank, refusal, require};
use swml_proto::{RdmaSessionRequest, UdpSessionRequest};
use swml_switch::{JobNumbers, JobSpec, MemberSpec, QueuePairSpec};
use swml_wire::{MacAddr, PayloadSize, Transport, roce};

use crate::jobs::member::{Member, Via};

const MAX_SOURCE_PORTS: usize = 256;

/// What the switch's ports and settings allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The smallest MTU of any port.
    pub mtu: usize,
    pub has_raw_frames: bool,
    pub reorder_safety: ReorderSafety,
    pub filters_stale: bool,
}

impl Limits {
    /// `None` if the switch cannot serve `transport` at all.
    pub fn largest_payload(&self, transport: Transport) -> Option<PayloadSize> {
        let is_served = transport == Transport::Udp || self.has_raw_frames;
        PayloadSize::largest_within(self.mtu, transport.overhead()).filter(|_| is_served)
    }

    /// Decides how `job` treats late duplicates. Its `reorder_safe` is what the worker asked for.
    fn guard(&self, mut job: JobSpec) -> JobSpec {
        match self.reorder_safety {
            ReorderSafety::ByNumbering => job.filters_late = !job.reorder_safe,
            ReorderSafety::Always => job.reorder_safe = true,
            ReorderSafety::Never => job.reorder_safe = false,
        }
        job
    }

    fn check_size(&self, code: i32, transport: Transport) -> Result<PayloadSize, Refusal> {
        let size = PayloadSize::from_code(code.cast_unsigned()).ok_or_else(|| {
            refusal!(Invalid, "packet size code {code} is unknown: use 0 (128 B) to 5 (4096 B)")
        })?;
        let largest = self.largest_payload(transport).ok_or_else(|| {
            refusal!(Unsuitable, "the switch's MTU of {} carries no payload: raise it", self.mtu)
        })?;
        check_payload(size, largest, transport).map(|()| size)
    }
}

/// A rank, or one queue pair of it, that asks to join.
#[derive(Debug)]
pub(crate) struct JoinRequest {
    /// Names its launch: the session id, or the CM's job id.
    pub launch_id: u64,
    pub rank: u8,
    /// The job as this rank sees it.
    pub job: JobSpec,
    pub member: Member,
}

impl JoinRequest {
    pub fn udp(request: &UdpSessionRequest, limits: &Limits) -> Result<Self, Refusal> {
        let (rank, workers) = check_rank(request.rank, request.num_workers)?;
        let ip = check_ip(request.ipv4, "set the worker's IP address (worker_ip in switchml.cfg)")?;
        let size = limits.check_size(request.packet_size, Transport::Udp)?;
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
        let mut job = limits.guard(JobSpec::udp(workers, size, request.reorder_safe));
        if request.reorder_safe {
            job.job_numbers = JobNumbers::Consecutive;
        } else {
            job.filters_stale = limits.filters_stale;
        }
        let member = Member {
            via: Via::Grpc,
            origin: None,
            spec: MemberSpec { source_ports, ..MemberSpec::udp(ip) },
            mac: MacAddr::from_u64(request.mac),
            is_stock: !request.reorder_safe && request.source_ports.is_empty(),
        };
        Ok(Self { launch_id: request.session_id, rank, job, member })
    }

    pub fn roce(request: &RdmaSessionRequest, limits: &Limits) -> Result<Self, Refusal> {
        require_raw_frames(limits)?;
        let (rank, workers) = check_rank(request.rank, request.num_workers)?;
        let ip = check_ip(
            request.ipv4,
            "set the worker's GID index (gid_index) to that of its RoCEv2 IPv4 address",
        )?;
        let size = limits.check_size(request.packet_size, Transport::Roce)?;
        let (queues, psns) = (request.qpns.len(), request.psns.len());
        require!(
            queues == psns,
            Invalid,
            "there are {queues} QPNs and {psns} PSNs: give one PSN for each queue pair"
        );
        let packets = check_queues(queues, request.message_size, size)?;
        if let Some(qpn) = request.qpns.iter().find(|&&qpn| qpn > roce::MASK_24) {
            return Err(refusal!(Invalid, "QPN {qpn:#x} does not fit in 24 bits"));
        }

        // Verbs takes a PSN modulo 2^24 too, so programs pass any random number.
        let connect = |(&qpn, psn)| Some(QueuePairSpec { qpn, psn: psn & roce::MASK_24 });
        let queue_pairs = request.qpns.iter().zip(&request.psns).map(connect).collect();
        let member = Member {
            via: Via::Grpc,
            origin: None,
            spec: MemberSpec { rkey: request.rkey, queue_pairs, ..MemberSpec::udp(ip) },
            mac: MacAddr::from_u64(request.mac),
            is_stock: false,
        };
        let mut job =
            limits.guard(JobSpec::roce(workers, size, packets, queues, request.reorder_safe));
        if request.own_partition && rank == 0 {
            job.partition = fresh_partition();
        }
        Ok(Self { launch_id: request.session_id.into(), rank, job, member })
    }

    /// The Connection Manager has checked the request against the switch's limits.
    pub fn queue_pair(request: &swml_cm::QueuePair, limits: &Limits) -> Self {
        let join = request.join;
        let (queues, packets) = (usize::from(join.queues), request.packets_per_message() as usize);
        let mut queue_pairs = vec![None; queues];
        queue_pairs[usize::from(join.queue)] =
            Some(QueuePairSpec { qpn: request.qpn, psn: request.psn });
        let member = Member {
            via: Via::ConnectionManager,
            origin: None,
            spec: MemberSpec { rkey: join.rkey, queue_pairs, ..MemberSpec::udp(request.ip) },
            mac: request.mac,
            is_stock: false,
        };
        let workers = join.workers as u8;
        let job = limits.guard(JobSpec::roce(workers, request.packet_size, packets, queues, false));
        Self { launch_id: join.job_id, rank: join.rank as u8, job, member }
    }
}

pub(crate) fn require_raw_frames(limits: &Limits) -> Result<(), Refusal> {
    require!(
        limits.has_raw_frames,
        Unsuitable,
        "this daemon runs the udp back end, which cannot serve RoCE: start it with --backend \
         af-xdp, af-packet or dpdk"
    );
    Ok(())
}

/// A partition key with the full-member bit, below those of named jobs. The count starts at random,
/// so that workers which have outlived an earlier daemon are unlikely to have the same.
fn fresh_partition() -> u16 {
    static COUNT: LazyLock<AtomicU16> = LazyLock::new(|| (swml_io::random() as u16).into());
    0x8001 + COUNT.fetch_add(1, Relaxed) % 0x4000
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
