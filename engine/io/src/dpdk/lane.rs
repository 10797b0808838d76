//! A lane's DPDK queues. Frames cross the shim a burst at a time.

use std::{
    os::fd::BorrowedFd,
    slice,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use swml_wire::Burst;

use super::{
    Ethdev,
    shim::{self, Frame, MAX_BURST},
};
use crate::{Receiver, Transmitter, TxProgress, gather::Gather};

/// Vector drivers return nothing when asked for fewer than a few frames, so always ask for this
/// many.
const RX_BURST: u16 = 32;

pub struct DpdkReceiver {
    ethdev: Arc<Ethdev>,
    queues: Vec<u16>,
    /// The position in `queues` of the one that was read last.
    turn: usize,
    /// The latest burst, of which the first `delivered` are done with.
    frames: [Frame; RX_BURST as usize],
    received: usize,
    delivered: usize,
    /// A frame that spans mbufs is joined here. No frame may be longer.
    joined: Box<[u8]>,
}

impl DpdkReceiver {
    pub(super) fn new(ethdev: Arc<Ethdev>, queues: Vec<u16>, max_frame: usize) -> Self {
        let joined = vec![0; max_frame].into();
        Self {
            ethdev,
            queues,
            turn: 0,
            frames: [Frame::NONE; _],
            received: 0,
            delivered: 0,
            joined,
        }
    }

    fn free_burst(&mut self) {
        // SAFETY: these mbufs are ours, and are forgotten at once.
        unsafe { shim::swml_free(self.frames.as_ptr(), self.received as u16) };
        (self.received, self.delivered) = (0, 0);
    }

    /// Takes a burst from the next queue that has one.
    fn refill(&mut self) -> bool {
        self.free_burst();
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
}

impl Receiver for DpdkReceiver {
    fn receive_bursts(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize {
        let (mut count, mut frames) = (0, Gather::new(deliver));
        for _ in 0..limit {
            if self.delivered == self.received {
                frames.flush();
                if !self.refill() {
                    break;
                }
            }
            let frame = &self.frames[self.delivered];
            self.delivered += 1;
            let (mut data, len) = (frame.data.cast_const(), frame.len as usize);
            let (fits, is_joined) = (len <= self.joined.len(), data.is_null());
            if fits && is_joined {
                // SAFETY: the mbufs are ours, and `joined` has room for all of their bytes.
                data = unsafe { shim::swml_gather(frame, self.joined.as_mut_ptr()) };
            }
            if !fits || data.is_null() {
                self.ethdev.too_long.add(1);
                continue;
            }
            // SAFETY: `data` points to `len` bytes. An mbuf is ours until the next `refill`, which
            // follows a flush, and a joined frame is delivered at once.
            let bytes = unsafe { slice::from_raw_parts(data, len) };
            if is_joined {
                frames.deliver_now(bytes);
            } else {
                frames.push(bytes);
            }
            count += 1;
        }
        frames.flush();
        count
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
}

impl Drop for DpdkReceiver {
    fn drop(&mut self) {
        self.free_burst();
    }
}

pub struct DpdkTransmitter {
    ethdev: Arc<Ethdev>,
    queue: u16,
    /// The first `allocated` entries have an mbuf, and the first `queued` of those hold a frame to
    /// send.
    frames: [Frame; MAX_BURST],
    allocated: usize,
    queued: usize,
    sent: u64,
    max_frame: usize,
}

impl DpdkTransmitter {
    pub(super) fn new(ethdev: Arc<Ethdev>, queue: u16, max_frame: usize) -> Self {
        Self {
            ethdev,
            queue,
            frames: [Frame::NONE; _],
            allocated: 0,
            queued: 0,
            sent: 0,
            max_frame,
        }
    }

    fn allocate(&mut self) -> Option<()> {
        if self.queued == MAX_BURST {
            self.flush();
        }
        let (pool, room) = (self.ethdev.pool, &mut self.frames[self.allocated..]);
        let count = room.len() as u16;
        // SAFETY: the pool lives as long as the port, and `room` is as long as we say.
        if count > 0 && unsafe { shim::swml_allocate(pool, room.as_mut_ptr(), count) } {
            self.allocated = MAX_BURST;
        }
        (self.queued < self.allocated).then_some(())
    }
}

impl Transmitter for DpdkTransmitter {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        assert!(len <= self.max_frame);
        if self.queued == self.allocated {
            self.allocate()?;
        }
        let frame = &mut self.frames[self.queued];
        self.queued += 1;
        frame.len = len as u32;
        // SAFETY: every mbuf of the pool has room for the port's longest frame.
        Some(unsafe { slice::from_raw_parts_mut(frame.data, len) })
    }

    fn flush(&mut self) -> bool {
        if self.queued == 0 {
            return false;
        }
        let (port, frames) = (self.ethdev.port, self.frames.as_ptr());
        // SAFETY: the port is running, no other lane has the queue, and sent mbufs are forgotten.
        let sent = usize::from(unsafe {
            shim::swml_transmit(port, self.queue, frames, self.queued as u16)
        });
        self.frames.copy_within(sent..self.allocated, 0);
        self.allocated -= sent;
        self.queued -= sent;
        self.sent += sent as u64;
        // Frames must not wait for the link to return, when another launch could take them for its
        // results.
        if sent == 0 && self.ethdev.is_down.load(Relaxed) {
            self.ethdev.refused.add(std::mem::take(&mut self.queued));
        }
        self.queued > 0
    }

    fn progress(&self) -> Option<TxProgress> {
        Some(TxProgress { sent: self.sent, held: self.queued })
    }
}

impl Drop for DpdkTransmitter {
    fn drop(&mut self) {
        // SAFETY: these mbufs are ours.
        unsafe { shim::swml_free(self.frames.as_ptr(), self.allocated as u16) };
    }
}
