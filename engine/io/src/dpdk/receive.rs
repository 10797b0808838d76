//! The receive side of a lane's DPDK queues. A frame is lent in the mbuf that it came in, unless it
//! spans several.

use std::{collections::VecDeque, os::fd::BorrowedFd, slice, sync::Arc};

use arrayvec::ArrayVec;
use swml_wire::Burst;

use super::{
    Ethdev,
    shim::{self, Frame, Mbuf},
};
use crate::{
    Lender, Receiver,
    lending::{self, BURST, CREDIT, JoinBuffers, LentCount},
};

/// Vector drivers return nothing when asked for fewer than a few frames, so always ask for this
/// many.
const RX_BURST: u16 = 32;

pub struct DpdkReceiver {
    ethdev: Arc<Ethdev>,
    queues: Vec<u16>,
    /// The position in `queues` of the one that was read last.
    turn: usize,
    max_frame: usize,
    /// The latest burst, of which the first `delivered` are done with.
    frames: [Frame; RX_BURST as usize],
    received: usize,
    delivered: usize,
    /// The mbuf of each frame that is out. One that was joined has none.
    loans: VecDeque<Mbuf>,
    joined: JoinBuffers,
    lent: LentCount,
}

impl DpdkReceiver {
    pub(super) fn new(
        ethdev: Arc<Ethdev>,
        queues: Vec<u16>,
        max_frame: usize,
        lent: LentCount,
    ) -> Self {
        Self {
            ethdev,
            queues,
            turn: 0,
            max_frame,
            frames: [Frame::NONE; _],
            received: 0,
            delivered: 0,
            loans: VecDeque::with_capacity(CREDIT),
            joined: JoinBuffers::new(max_frame),
            lent,
        }
    }

    /// Takes a burst from the next queue that has one.
    fn refill(&mut self) -> bool {
        self.delivered = 0;
        for _ in 0..self.queues.len() {
            self.turn = if self.turn + 1 < self.queues.len() { self.turn + 1 } else { 0 };
            let (port, queue) = (self.ethdev.port, self.queues[self.turn]);
            // SAFETY: the port is running, no other lane has the queue, and `frames` has room.
            self.received =
                unsafe { shim::swml_receive(port, queue, self.frames.as_mut_ptr(), RX_BURST) }
                    .into();
            if self.received > 0 {
                return true;
            }
        }
        false
    }

    /// Lends a copy of a frame, unless it is too long. Its mbufs are freed at once.
    fn join(&mut self, frame: Frame) -> Option<*mut u8> {
        let len = frame.len as usize;
        let room = (len <= self.max_frame).then(|| self.joined.room(len).cast());
        // SAFETY: the mbufs are ours, and `room` is a free buffer of their length.
        let joined = room.filter(|&room| unsafe { shim::swml_gather(&frame, room) });
        // SAFETY: the mbufs are ours, and the frame has counted as delivered.
        unsafe { shim::swml_free(&frame, 1) };
        if joined.is_some() {
            self.joined.lend();
            self.loans.push_back(Mbuf::NONE);
        } else {
            self.ethdev.too_long.add(1);
        }
        joined
    }
}

// SAFETY: a frame's mbuf or join buffer is freed only once `take_back` has ended its loan. The
// receiver owns the join buffers, and keeps the pool alive.
unsafe impl Lender for DpdkReceiver {
    fn credit(&self) -> usize {
        CREDIT
    }

    fn lend(&mut self, limit: usize, deliver: &mut dyn FnMut(&[&[u8]])) -> usize {
        let (before, mut frames) = (self.loans.len(), ArrayVec::<_, BURST>::new());
        for _ in 0..limit.min(CREDIT - before) {
            if self.delivered == self.received && !self.refill() {
                break;
            }
            let frame = self.frames[self.delivered];
            self.delivered += 1;
            let data = if !frame.data.is_null() && frame.len as usize <= self.max_frame {
                self.loans.push_back(frame.mbuf);
                frame.data
            } else {
                let Some(joined) = self.join(frame) else { continue };
                joined
            };
            if frames.is_full() {
                deliver(&frames);
                frames.clear();
            }
            // SAFETY: `data` points to the frame's bytes, which stay until its loan ends.
            frames.push(unsafe { slice::from_raw_parts(data, frame.len as usize) });
        }
        if !frames.is_empty() {
            deliver(&frames);
        }
        self.lent.set(self.loans.len());
        self.loans.len() - before
    }

    fn take_back(&mut self, count: usize) {
        if count == 0 {
            return;
        }
        if self.joined.has_any_out() {
            let joined = self.loans.range(..count).filter(|&&mbuf| mbuf == Mbuf::NONE);
            joined.for_each(|_| self.joined.take_back_oldest());
        }
        let (front, back) = self.loans.as_slices();
        let front = &front[..count.min(front.len())];
        for mbufs in [front, &back[..count - front.len()]] {
            // SAFETY: these mbufs are ours, and are forgotten at once.
            unsafe { shim::swml_free_mbufs(mbufs.as_ptr(), mbufs.len() as u32) };
        }
        self.loans.drain(..count);
        self.lent.set(self.loans.len());
    }
}

impl Receiver for DpdkReceiver {
    fn receive_bursts(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize {
        lending::receive_bursts(self, limit, deliver)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    fn lender(&mut self) -> Option<&mut dyn Lender> {
        Some(self)
    }
}

impl Drop for DpdkReceiver {
    fn drop(&mut self) {
        self.take_back(self.loans.len());
        let waiting = &self.frames[self.delivered..self.received];
        // SAFETY: these mbufs are ours.
        unsafe { shim::swml_free(waiting.as_ptr(), waiting.len() as u16) };
    }
}
