//! A job as one core holds it: what its ranks share, its slots, and what its replies need.

use std::{
    io,
    sync::{Arc, OnceLock},
};

use bytemuck::{Pod, Zeroable};
use swml_wire::{MAX_SLOTS, PayloadSize, Transport, icrc::IcrcWriter, roce::DEFAULT_PARTITION};

use crate::{
    job_number::{JobNumbers, NewestCall},
    late::{LateFilter, Numbering, Numberings},
    member::Member,
    native_slots::{Layout, NativeSlots},
    per_rank::PerRank,
    pool::Pool,
    stale::{CurrentCalls, StaleFilter},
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
    /// Whether all ranks are known to number their packets in order.
    pub reorder_safe: bool,
    pub job_numbers: JobNumbers,
    /// Whether its UDP workers may be stock ones, whose stale timers send harmful packets.
    pub filters_stale: bool,
    /// Whether to drop the late copies of each rank whose packets show such an order.
    pub filters_late: bool,
    /// The key that its RoCE requests carry.
    pub partition: u16,
    /// Only a named job has a key. If it uses RoCE, its replies carry its partition key too.
    pub key: Option<u64>,
    /// This is set if the job speaks the native protocol, and while a named job forms.
    pub layout: Option<Layout>,
    /// The number of its ranks, if its senders are hosts that send [parts](crate::reduce::make_part).
    pub ranks_in_parts: Option<usize>,
    learned: Arc<Learned>,
}

/// What any core may find out first, and all must agree on.
#[derive(Debug, Default)]
struct Learned {
    size: OnceLock<PayloadSize>,
    call: NewestCall,
    current_calls: CurrentCalls,
    numberings: Numberings,
}

impl JobSpec {
    /// A UDP job without a size takes that of its first packet.
    pub fn udp(workers: u8, size: Option<PayloadSize>, reorder_safe: bool) -> Self {
        let size = size.map_or_else(OnceLock::new, OnceLock::from);
        let learned = Arc::new(Learned { size, ..Learned::default() });
        Self {
            workers,
            transport: Transport::Udp,
            queues: 0,
            packets_per_message: 0,
            reorder_safe,
            job_numbers: JobNumbers::Rising,
            filters_stale: false,
            filters_late: false,
            partition: DEFAULT_PARTITION,
            key: None,
            layout: None,
            ranks_in_parts: None,
            learned,
        }
    }

    /// `key` is from [`job_key`](crate::job_key).
    pub fn native(workers: u8, key: u64, layout: Layout) -> Self {
        Self { key: Some(key), layout: Some(layout), ..Self::udp(workers, None, true) }
    }

    /// Says that its senders have `ranks` behind them. A single host reduces those by itself.
    pub fn with_ranks(self, ranks: usize) -> Self {
        let is_in_parts = (2..ranks).contains(&self.workers.into());
        Self { ranks_in_parts: is_in_parts.then_some(ranks), ..self }
    }

    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { layout: Some(layout), ..self.clone() }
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

    /// The bytes of values in a full packet of either format, once that is known.
    pub fn payload(&self) -> Option<usize> {
        let native = self.layout.map(|layout| layout.payload).filter(|&bytes| bytes > 0);
        native.or(self.size().map(PayloadSize::bytes))
    }

    /// The job's size, which becomes `size` if it had none.
    #[inline(always)]
    pub fn size_or(&self, size: PayloadSize) -> PayloadSize {
        *self.learned.size.get_or_init(|| size)
    }

    #[inline(always)]
    pub(crate) fn newest_call(&self) -> &NewestCall {
        &self.learned.call
    }

    #[inline(always)]
    pub(crate) fn current_calls(&self) -> &CurrentCalls {
        &self.learned.current_calls
    }

    #[inline(always)]
    pub(crate) fn numbering(&self, rank: u8) -> &Numbering {
        self.learned.numberings.of(rank)
    }

    /// Whether the rank's late copies are dropped, after what it has sent so far.
    pub fn is_reorder_safe(&self, rank: u8) -> bool {
        self.reorder_safe || (self.filters_late && self.numbering(rank).is_trusted())
    }
}

/// Where in a worker's memory a message's result goes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
pub(crate) struct RdmaTarget {
    pub address: u64,
    pub length: u32,
}

/// The source and destination port of each reply.
pub(crate) type ReplyPorts = PerRank<[u16; 2]>;

/// A job's slots, and what its replies need besides the result.
pub(crate) enum Format {
    Udp(UdpSlots),
    Roce { pool: Pool, replies: RoceReplies },
    Native { slots: NativeSlots, reply_ports: ReplyPorts },
}

pub(crate) struct UdpSlots {
    pub pool: Pool,
    pub reply_ports: ReplyPorts,
    pub stale: Option<StaleFilter>,
    pub late: Option<LateFilter>,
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
    pub format: Format,
}

impl Job {
    pub fn new(spec: &JobSpec) -> io::Result<Self> {
        let largest = spec.size().unwrap_or(PayloadSize::MAX);
        let format = match (spec.layout, spec.transport) {
            (Some(layout), _) => Format::Native {
                slots: NativeSlots::new(layout, spec.workers)?.for_parts(spec.ranks_in_parts),
                reply_ports: PerRank::new(layout.slots, spec.workers)?,
            },
            (None, Transport::Udp) => Format::Udp(UdpSlots {
                pool: Pool::new(largest, spec.workers)?,
                reply_ports: PerRank::new(MAX_SLOTS, spec.workers)?,
                stale: spec.filters_stale.then(StaleFilter::new).transpose()?,
                late: spec.filters_late.then(|| LateFilter::new(spec.workers)).transpose()?,
            }),
            (None, Transport::Roce) => {
                let replies = RoceReplies {
                    packets_per_message: spec.packets_per_message as u32,
                    targets: PerRank::new(MAX_SLOTS, spec.workers)?,
                    crcs: Zeroed::new(MAX_SLOTS)?,
                    icrc_writer: Box::new(IcrcWriter::new(largest)),
                };
                Format::Roce { pool: Pool::new(largest, spec.workers)?, replies }
            }
        };
        let members = (0..spec.workers).map(|_| None).collect();
        Ok(Self { spec: spec.clone(), members, format })
    }

    #[inline(always)]
    pub fn member(&mut self, rank: u8) -> Option<&mut Member> {
        self.members.get_mut(usize::from(rank))?.as_mut()
    }
}
