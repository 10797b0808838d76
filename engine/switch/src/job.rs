//! A job as one core holds it: what its ranks share, its slots, and what its replies need.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytemuck::{Pod, Zeroable};
use swml_wire::{MAX_SLOTS, PayloadSize, Transport, icrc::IcrcWriter, roce::DEFAULT_PARTITION};

use crate::{
    Nanos, Verdict,
    member::Member,
    slots::{Contribution, Slots},
    zeroed::Zeroed,
};

/// What all ranks of a job share. Clones describe the same job, on different cores.
#[derive(Clone, Debug)]
pub struct JobSpec {
    pub workers: u8,
    pub transport: Transport,
    /// A RoCE rank has this many queue pairs, each with the slots of one message. Both are 0 for UDP.
    pub queues: usize,
    pub packets_per_message: usize,
    pub reorder_safe: bool,
    /// The key that its RoCE requests carry.
    pub partition: u16,
    learned: Arc<Learned>,
}

/// What any core may find out first, and all must agree on.
#[derive(Debug, Default)]
struct Learned {
    size: OnceLock<PayloadSize>,
    /// The newest widened job number, or 0 before the first packet.
    call: AtomicU64,
}

impl JobSpec {
    /// A UDP job without a size takes that of its first packet.
    pub fn udp(workers: u8, size: Option<PayloadSize>, reorder_safe: bool) -> Self {
        let size = size.map_or_else(OnceLock::new, OnceLock::from);
        let learned = Arc::new(Learned { size, call: AtomicU64::new(0) });
        Self {
            workers,
            transport: Transport::Udp,
            queues: 0,
            packets_per_message: 0,
            reorder_safe,
            partition: DEFAULT_PARTITION,
            learned,
        }
    }

    pub fn roce(
        workers: u8,
        size: PayloadSize,
        packets_per_message: usize,
        queues: usize,
        reorder_safe: bool,
    ) -> Self {
        Self {
            transport: Transport::Roce,
            queues,
            packets_per_message,
            ..Self::udp(workers, Some(size), reorder_safe)
        }
    }

    #[inline(always)]
    pub fn size(&self) -> Option<PayloadSize> {
        self.learned.size.get().copied()
    }

    /// The job's size, which becomes `size` if it had none.
    #[inline(always)]
    pub fn size_or(&self, size: PayloadSize) -> PayloadSize {
        *self.learned.size.get_or_init(|| size)
    }

    /// Extends an 8-bit job number to the count of calls nearest to the newest seen.
    ///
    /// The count belongs to the job, not to a slot or a core: either can sit out hundreds of short
    /// calls. Ranks are never more than a call apart, so they need no count each.
    #[inline(always)]
    pub(crate) fn widen(&self, job_number: u8) -> u64 {
        let newest = self.learned.call.load(Relaxed);
        let call = match newest {
            0 => 0x100 | u64::from(job_number),
            _ => newest
                .wrapping_add_signed(job_number.wrapping_sub(newest as u8).cast_signed().into()),
        };
        if call > newest {
            self.learned.call.fetch_max(call, Relaxed);
        }
        call
    }
}

/// A value for each rank of each slot.
pub(crate) struct PerRank<T> {
    workers: usize,
    table: Zeroed<T>,
}

impl<T: Pod> PerRank<T> {
    fn new(slots: usize, workers: u8) -> io::Result<Self> {
        let workers = usize::from(workers);
        Ok(Self { workers, table: Zeroed::new(slots * workers)? })
    }

    #[inline(always)]
    pub fn of_slot(&self, slot: usize) -> &[T] {
        &self.table[slot * self.workers..][..self.workers]
    }

    #[inline(always)]
    pub fn of_sender(&mut self, packet: &Contribution<'_>) -> &mut T {
        &mut self.table[packet.slot * self.workers + usize::from(packet.rank)]
    }
}

/// Where in a worker's memory a message's result goes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
pub(crate) struct RdmaTarget {
    pub address: u64,
    pub length: u32,
}

/// What replies need besides the result, by transport.
pub(crate) enum Replies {
    /// The source and destination port of each reply.
    Udp(PerRank<[u16; 2]>),
    Roce(RoceReplies),
}

pub(crate) struct RoceReplies {
    pub packets_per_message: u32,
    pub targets: PerRank<RdmaTarget>,
    /// The CRC of each set's result.
    pub crcs: Zeroed<[u32; 2]>,
    pub icrc_writer: Box<IcrcWriter>,
}

/// One core's part of a job.
pub(crate) struct Job {
    pub spec: JobSpec,
    pub members: Box<[Option<Member>]>,
    pub pool: Pool,
    pub replies: Replies,
}

impl Job {
    pub fn new(spec: &JobSpec) -> io::Result<Self> {
        let largest = spec.size().unwrap_or(PayloadSize::MAX);
        let replies = match spec.transport {
            Transport::Udp => Replies::Udp(PerRank::new(MAX_SLOTS, spec.workers)?),
            Transport::Roce => Replies::Roce(RoceReplies {
                packets_per_message: spec.packets_per_message as u32,
                targets: PerRank::new(MAX_SLOTS, spec.workers)?,
                crcs: Zeroed::new(MAX_SLOTS)?,
                icrc_writer: Box::new(IcrcWriter::new(largest)),
            }),
        };
        let pool = Pool {
            slots: Slots::new(MAX_SLOTS, largest, spec.workers)?,
            resent_at: PerRank::new(MAX_SLOTS, spec.workers)?,
        };
        let members = (0..spec.workers).map(|_| None).collect();
        Ok(Self { spec: spec.clone(), members, pool, replies })
    }

    #[inline(always)]
    pub fn member(&mut self, rank: u8) -> Option<&mut Member> {
        self.members.get_mut(usize::from(rank))?.as_mut()
    }
}

/// The slots, behind the resend hold-off.
pub(crate) struct Pool {
    pub slots: Slots,
    resent_at: PerRank<Nanos>,
}

impl Pool {
    /// As [`Slots::contribute`], but a rank gets a result at most once in `holdoff`.
    #[inline(always)]
    pub fn contribute(&mut self, packet: &Contribution<'_>, now: Nanos, holdoff: Nanos) -> Verdict {
        let verdict = self.slots.contribute(packet, now);
        if verdict == Verdict::Resent && holdoff > 0 {
            let resent_at = self.resent_at.of_sender(packet);
            if now < self.slots.result(packet).0.stamp.max(*resent_at) + holdoff {
                return Verdict::HeldOff;
            }
            *resent_at = now;
        }
        verdict
    }
}
