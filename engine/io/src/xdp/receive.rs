//! The receive side of a lane's AF_XDP sockets. A frame is lent in the chunk that it came in, unless
//! it spans several.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
};

use arrayvec::ArrayVec;
use libc::{XDP_PKT_CONTD, xdp_desc};
use nix::sys::socket::{MsgFlags, recv};
use swml_wire::Burst;

use super::socket::{Geometry, RxRings};
use crate::{
    Lender, Receiver,
    lending::{self, BURST, CREDIT, JoinBuffers, LentCount},
    sys::Counter,
};

/// Where a frame that is out lies.
#[derive(Clone, Copy)]
enum Loan {
    Chunk { queue: u32, address: u64 },
    Joined,
}

pub struct XdpReceiver {
    queues: Vec<RxRings>,
    /// Queues take turns to go first, so that a busy one cannot starve the rest.
    first: usize,
    geometry: Geometry,
    polls: bool,
    loans: VecDeque<Loan>,
    joined: JoinBuffers,
    lent: LentCount,
    too_long: Counter,
}

impl XdpReceiver {
    pub fn new(
        queues: Vec<RxRings>,
        geometry: Geometry,
        polls: bool,
        lent: LentCount,
        too_long: Counter,
    ) -> Self {
        let (loans, joined) =
            (VecDeque::with_capacity(CREDIT), JoinBuffers::new(geometry.max_frame));
        Self { queues, first: 0, geometry, polls, loans, joined, lent, too_long }
    }

    fn lend_from(
        &mut self,
        queue: usize,
        limit: usize,
        deliver: &mut dyn FnMut(&[&[u8]]),
    ) -> usize {
        let RxRings { endpoint, fill, rx } = &self.queues[queue];
        let mut available = rx.available();
        if available == 0 {
            if self.polls || fill.needs_wakeup() {
                // The call wakes or runs the driver. It has no data or error to give.
                let _ = recv(endpoint.as_fd().as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT);
            }
            return 0;
        }

        let (mut count, mut frames) = (0, ArrayVec::<_, BURST>::new());
        while available > 0 && count < limit {
            let RxRings { endpoint, rx, .. } = &mut self.queues[queue];
            let xdp_desc { addr, len, options } = rx.peek(0);
            let frame = if options & XDP_PKT_CONTD == 0 && len as usize <= self.geometry.max_frame {
                rx.pop();
                available -= 1;
                let address = self.geometry.chunk_of(addr);
                self.loans.push_back(Loan::Chunk { queue: queue as u32, address });
                endpoint.buffer(addr as usize, len as usize)
            } else {
                let is_last = |&part: &usize| rx.peek(part).options & XDP_PKT_CONTD == 0;
                let Some(last) = (0..available).find(is_last) else { break };
                available -= last + 1;
                let Some(frame) = self.join(queue, last + 1) else { continue };
                frame
            };
            if frames.is_full() {
                deliver(&frames);
                frames.clear();
            }
            // SAFETY: nothing writes to the frame's buffer until its loan ends, after this call.
            frames.push(unsafe { &*frame });
            count += 1;
        }
        self.queues[queue].rx.release();
        if !frames.is_empty() {
            deliver(&frames);
        }
        count
    }

    /// Lends a copy of the frame in the next `parts` chunks, unless it is too long. The chunks go
    /// back at once.
    fn join(&mut self, queue: usize, parts: usize) -> Option<*mut [u8]> {
        let RxRings { endpoint, fill, rx } = &mut self.queues[queue];
        let len = (0..parts).map(|part| rx.peek(part).len as usize).sum();
        let frame = (len <= self.geometry.max_frame).then(|| self.joined.room(len));
        let mut offset = 0;
        for _ in 0..parts {
            let part = rx.pop();
            if let Some(frame) = frame {
                let bytes = endpoint.buffer(part.addr as usize, part.len as usize);
                // SAFETY: the chunk is ours until the fill ring is submitted, and `frame` is a free
                // buffer as long as all the parts.
                unsafe { (&mut *frame)[offset..][..bytes.len()].copy_from_slice(&*bytes) };
                offset += bytes.len();
            }
            fill.push(self.geometry.chunk_of(part.addr));
        }
        // The ring gets its room first, or the kernel could take these chunks and find it full.
        rx.release();
        fill.submit();
        if frame.is_some() {
            self.joined.lend();
            self.loans.push_back(Loan::Joined);
        } else {
            self.too_long.add(1);
        }
        frame
    }
}

// SAFETY: a frame's chunk or join buffer is used again only once `take_back` has ended its loan.
// The receiver owns the join buffers, and keeps the chunks mapped.
unsafe impl Lender for XdpReceiver {
    fn credit(&self) -> usize {
        CREDIT
    }

    fn lend(&mut self, limit: usize, deliver: &mut dyn FnMut(&[&[u8]])) -> usize {
        let limit = limit.min(CREDIT - self.loans.len());
        self.first = if self.first + 1 < self.queues.len() { self.first + 1 } else { 0 };
        let queues = (self.first..self.queues.len()).chain(0..self.first);
        let count =
            queues.fold(0, |count, queue| count + self.lend_from(queue, limit - count, deliver));
        self.lent.set(self.loans.len());
        count
    }

    fn take_back(&mut self, count: usize) {
        let mut unsubmitted = None;
        for loan in self.loans.drain(..count) {
            let Loan::Chunk { queue, address } = loan else {
                self.joined.take_back_oldest();
                continue;
            };
            if let Some(other) = unsubmitted.replace(queue).filter(|&other| other != queue) {
                self.queues[other as usize].fill.submit();
            }
            self.queues[queue as usize].fill.push(address);
        }
        if let Some(queue) = unsubmitted {
            self.queues[queue as usize].fill.submit();
        }
        self.lent.set(self.loans.len());
    }
}

impl Receiver for XdpReceiver {
    fn receive_bursts(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize {
        lending::receive_bursts(self, limit, deliver)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.queues.iter().map(|queue| queue.endpoint.as_fd()).collect()
    }

    fn lender(&mut self) -> Option<&mut dyn Lender> {
        Some(self)
    }
}

impl Drop for XdpReceiver {
    /// Warns if a queue has fewer chunks than its ring and the credit need.
    fn drop(&mut self) {
        self.take_back(self.loans.len());
        for RxRings { fill, rx, .. } in &self.queues {
            // In this order, a chunk that moves meanwhile is not missed.
            let present = fill.unconsumed() + rx.available();
            let missing = (self.geometry.rx_entries + CREDIT).saturating_sub(present);
            if missing > 0 {
                tracing::warn!("an AF_XDP queue has leaked at least {missing} packet buffers");
            }
        }
    }
}
