//! A record of which packets came when, for the profiler.

use swml_wire::native::Operation;

use crate::{JobId, Nanos, Verdict};

/// A worker's packet that reached its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Observation {
    /// When its burst was read.
    pub time: Nanos,
    /// For UDP this is the tsi. For RoCE it is the message's length in a first packet, and else 0.
    pub index: u32,
    /// For UDP this is the job number. For RoCE it is the message id in a last packet, and else 0.
    pub call: u16,
    pub slot: u16,
    pub bytes: u16,
    pub job: JobId,
    pub rank: u8,
    pub set: u8,
    /// A native packet's [`lead_bits`](swml_wire::native::Feedback::lead_bits), and else 0.
    pub lead_bits: u8,
    /// It is the default in the Tofino's format.
    pub what: What,
    /// Whether it opens or ends its RDMA message. A UDP packet does both.
    pub is_first: bool,
    pub is_last: bool,
    pub verdict: Verdict,
}

/// A native packet's [`Operation`] without its length, which would make observations longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct What(pub [u8; 3]);

impl What {
    #[inline(always)]
    pub fn of(operation: Operation) -> Self {
        let [first, second, third, ..] = operation.to_bits().to_le_bytes();
        Self([first, second, third])
    }

    pub fn operation(self) -> Option<Operation> {
        let [first, second, third] = self.0;
        Operation::from_bits(u32::from_le_bytes([first, second, third, 0]).into())
    }
}

/// A buffer that never grows. The controller swaps it for an empty one.
#[derive(Debug)]
pub struct Observer {
    pub observations: Vec<Observation>,
    /// Sampled packets that found the buffer full.
    pub lost: u64,
    stride_mask: u16,
}

impl Observer {
    /// Records every `stride`th UDP slot or RoCE queue. `stride` is a power of two.
    pub fn new(capacity: usize, stride: u16) -> Self {
        Self { observations: Vec::with_capacity(capacity), lost: 0, stride_mask: stride - 1 }
    }

    /// Empties it for another turn, and keeps its memory.
    pub fn reset(&mut self, stride: u16) {
        self.observations.clear();
        (self.lost, self.stride_mask) = (0, stride - 1);
    }

    /// Forgets a rank's latest packet for a slot, which has turned out to be damaged.
    pub(crate) fn revoke(&mut self, job: JobId, rank: u8, slot: u16) {
        // A packet that was not recorded must not take an earlier one with it.
        if slot & self.stride_mask == 0 && self.lost == 0 {
            let is_it = |it: &Observation| (it.job, it.rank, it.slot) == (job, rank, slot);
            self.observations.iter().rposition(is_it).map(|at| self.observations.remove(at));
        }
    }

    #[inline(always)]
    pub(crate) fn record(&mut self, slot_or_queue: u16, observe: impl FnOnce() -> Observation) {
        if slot_or_queue & self.stride_mask != 0 {
            return;
        }
        if self.observations.len() < self.observations.capacity() {
            self.observations.push(observe());
        } else {
            self.lost += 1;
        }
    }
}
