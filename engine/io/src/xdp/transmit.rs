//! The transmit side of an AF_XDP socket.
//!
//! A frame is written into a free buffer, which the transmit ring lends to the kernel, in one entry
//! for each chunk. The buffer is free again once the completion ring has returned all of its
//! chunks.

use std::os::fd::AsFd;

use libc::xdp_desc;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

use super::{
    mode::Mode,
    socket::{Geometry, TX_BUFFERS, TxRings},
};
use crate::{
    Transmitter, TxProgress,
    sys::{self, TxCounters},
};

pub struct XdpTransmitter {
    rings: TxRings,
    geometry: Geometry,
    zero_copy: bool,
    polls: bool,
    /// The numbers of the free buffers. The latest to come back is used first, while it is still in
    /// the cache.
    free: Vec<u32>,
    /// For each buffer, how many of its chunks the kernel still has.
    lent_chunks: Box<[u8]>,
    /// Entries pushed since the last flush that found the interface down.
    live_entries: usize,
    /// Frames whose buffers have come back, which in the end includes the lost ones.
    completed: u64,
    /// Frames that were dropped or wiped.
    lost: u64,
    counters: TxCounters,
}

impl XdpTransmitter {
    pub fn new(
        rings: TxRings,
        Mode { zero_copy, geometry }: Mode,
        polls: bool,
        counters: TxCounters,
    ) -> Self {
        let (free, lent_chunks) = ((0..TX_BUFFERS as u32).collect(), vec![0; TX_BUFFERS].into());
        Self {
            rings,
            geometry,
            zero_copy,
            polls,
            free,
            lent_chunks,
            live_entries: 0,
            completed: 0,
            lost: 0,
            counters,
        }
    }

    #[cold]
    fn count_loss(&mut self) {
        self.lost += 1;
        self.counters.lost.add(1);
    }

    fn reclaim(&mut self) {
        let (start, stride) = (self.geometry.tx_start(), self.geometry.tx_stride() as u32);
        let completion = &mut self.rings.completion;
        for _ in 0..completion.available() {
            let buffer = (completion.pop() as usize - start) as u32 / stride;
            let lent = &mut self.lent_chunks[buffer as usize];
            *lent -= 1;
            if *lent == 0 {
                self.free.push(buffer);
                self.completed += 1;
            }
        }
        completion.release();
    }

    /// Busy polling runs only the receive queue's NAPI context, and keeps `send` from waking any
    /// other. Some drivers, such as igb with few queues, transmit in another, which `poll` wakes.
    fn wake_driver(&self) {
        let socket = PollFd::new(self.rings.endpoint.as_fd(), PollFlags::empty());
        let _ = poll(&mut [socket], PollTimeout::ZERO);
    }

    /// Frames cannot be taken back from the ring, and would leave when the interface comes up
    /// again, where a later launch could take them for its results. So they are wiped.
    #[cold]
    fn wipe_unsent(&mut self) {
        for age in 1..=self.rings.tx.unconsumed().min(self.live_entries) {
            let part = self.rings.tx.pushed(age);
            let buffer = self.rings.endpoint.buffer(part.addr as usize, part.len as usize);
            for offset in 0..buffer.len() {
                // SAFETY: the byte is inside the mapping. The kernel owns the buffer and may read it
                // if the interface comes up, so it is written as device memory is, with no
                // reference.
                unsafe { buffer.cast::<u8>().add(offset).write_volatile(0) };
            }
            if part.options & libc::XDP_PKT_CONTD == 0 {
                self.count_loss();
            }
        }
        self.live_entries = 0;
    }
}

impl Transmitter for XdpTransmitter {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        assert!((1..=self.geometry.max_frame).contains(&len));
        let buffer = self.free.pop()? as usize;
        let start = self.geometry.tx_start() + buffer * self.geometry.tx_stride();
        let (mut address, end) = (start, start + len);
        while address < end {
            let part = (end - address).min(self.geometry.chunk);
            let options = if address + part < end { libc::XDP_PKT_CONTD } else { 0 };
            self.rings.tx.push(xdp_desc { addr: address as u64, len: part as u32, options });
            self.lent_chunks[buffer] += 1;
            self.live_entries += 1;
            address += part;
        }
        // SAFETY: the buffer was free, and the kernel learns of it only in `flush`.
        Some(unsafe { &mut *self.rings.endpoint.buffer(start, len) })
    }

    fn flush(&mut self) -> bool {
        self.rings.tx.submit();
        let mut unsent = self.rings.tx.unconsumed();
        // In copy mode each call sends a few frames, so call for as long as that helps.
        while unsent > 0 && (!self.zero_copy || self.polls || self.rings.tx.needs_wakeup()) {
            match sys::kick(&*self.rings.endpoint) {
                Err(Errno::EBUSY) if !self.zero_copy => {
                    self.counters.reported.add(1);
                    self.count_loss();
                }
                Err(Errno::ENETDOWN | Errno::ENXIO) => {
                    self.wipe_unsent();
                    unsent = 0;
                    break;
                }
                _ => {}
            }
            let before = std::mem::replace(&mut unsent, self.rings.tx.unconsumed());
            if unsent == before || self.zero_copy {
                break;
            }
        }
        if unsent > 0 && self.polls && self.rings.tx.needs_wakeup() {
            self.wake_driver();
        }
        self.reclaim();
        unsent > 0 || self.free.is_empty()
    }

    fn progress(&self) -> Option<TxProgress> {
        let wiped = self.rings.tx.unconsumed().saturating_sub(self.live_entries);
        let held = (TX_BUFFERS - self.free.len()).saturating_sub(wiped);
        Some(TxProgress { sent: self.completed.saturating_sub(self.lost), held })
    }
}
