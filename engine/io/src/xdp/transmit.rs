//! The transmit side of an AF_XDP socket.
//!
//! A frame is written into a free buffer, which the transmit ring lends to the kernel, in one entry
//! for each chunk. The buffer is free again once the completion ring has returned all of its
//! chunks. A head and a body have a buffer each, and the body's chunks follow every head in the ring.

use std::os::fd::AsFd;

use libc::xdp_desc;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

use super::{
    mode::Mode,
    socket::{TX_BUFFERS, TxRings},
};
use crate::{
    Head, SHORTEST_BODY, Transmitter, TxProgress,
    sys::{self, TxCounters},
};

/// Who still needs a buffer.
#[derive(Clone, Copy, Default)]
struct Buffer {
    /// Its entries that the kernel has yet to complete, and one more while it is the latest body.
    references: u16,
    is_body: bool,
}

/// Bytes of one buffer.
#[derive(Clone, Copy)]
struct Span {
    buffer: usize,
    start: usize,
    len: usize,
}

pub struct XdpTransmitter {
    rings: TxRings,
    mode: Mode,
    polls: bool,
    /// The numbers of the free buffers. The latest to come back is used first, while it is still in
    /// the cache.
    free: Vec<u32>,
    buffers: Box<[Buffer]>,
    body: Option<Span>,
    /// Entries pushed since the last flush that found the interface down.
    live_entries: usize,
    /// Frames that have been queued.
    queued: u64,
    /// Frames whose buffers have come back, which in the end includes the lost ones.
    completed: u64,
    /// Frames that were dropped or wiped.
    lost: u64,
    counters: TxCounters,
}

impl XdpTransmitter {
    pub fn new(rings: TxRings, mode: Mode, polls: bool, counters: TxCounters) -> Self {
        Self {
            rings,
            mode,
            polls,
            free: (0..TX_BUFFERS as u32).collect(),
            buffers: vec![Buffer::default(); TX_BUFFERS].into(),
            body: None,
            live_entries: 0,
            queued: 0,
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

    /// Takes a free buffer for `len` bytes.
    #[inline]
    fn take(&mut self, len: usize, is_body: bool) -> Option<Span> {
        let buffer = self.free.pop()? as usize;
        self.buffers[buffer] = Buffer { references: is_body.into(), is_body };
        let start = self.mode.geometry.tx_start() + buffer * self.mode.geometry.tx_stride();
        Some(Span { buffer, start, len })
    }

    /// Adds an entry for each chunk of `span`.
    #[inline]
    fn push(&mut self, Span { buffer, start, len }: Span, ends_frame: bool) {
        let (mut address, end) = (start, start + len);
        while address < end {
            let part = (end - address).min(self.mode.geometry.chunk);
            let is_last = ends_frame && address + part == end;
            let options = if is_last { 0 } else { libc::XDP_PKT_CONTD };
            self.rings.tx.push(xdp_desc { addr: address as u64, len: part as u32, options });
            self.buffers[buffer].references += 1;
            self.live_entries += 1;
            address += part;
        }
        self.queued += u64::from(ends_frame);
    }

    #[inline]
    fn buffer_at(&self, address: u64) -> usize {
        let offset = (address as usize - self.mode.geometry.tx_start()) as u32;
        (offset / self.mode.geometry.tx_stride() as u32) as usize
    }

    #[inline]
    fn release(&mut self, buffer: usize) {
        let Buffer { references, is_body } = &mut self.buffers[buffer];
        *references -= 1;
        if *references == 0 {
            self.free.push(buffer as u32);
            self.completed += u64::from(!*is_body);
        }
    }

    fn reclaim(&mut self) {
        for _ in 0..self.rings.completion.available() {
            let address = self.rings.completion.pop();
            self.release(self.buffer_at(address));
        }
        self.rings.completion.release();
    }

    /// Busy polling runs only the receive queue's NAPI context, and keeps `send` from waking any
    /// other. Some drivers, such as igb with few queues, transmit in another, which `poll` wakes.
    fn wake_driver(&self) {
        let socket = PollFd::new(self.rings.endpoint.as_fd(), PollFlags::empty());
        let _ = poll(&mut [socket], PollTimeout::ZERO);
    }

    /// Frames cannot be taken back from the ring, and would leave when the interface comes up
    /// again, where a later launch could take them for its results. So they are wiped. A body is
    /// spared, since it means nothing without a head, and later heads may need it.
    #[cold]
    fn wipe_unsent(&mut self) {
        for age in 1..=self.rings.tx.unconsumed().min(self.live_entries) {
            let part = self.rings.tx.pushed(age);
            let len = if self.buffers[self.buffer_at(part.addr)].is_body { 0 } else { part.len };
            let buffer = self.rings.endpoint.buffer(part.addr as usize, len as usize);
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
        assert!((1..=self.mode.geometry.max_frame).contains(&len));
        let frame = self.take(len, false)?;
        self.push(frame, true);
        // SAFETY: the buffer was free, and the kernel learns of it only in `flush`.
        Some(unsafe { &mut *self.rings.endpoint.buffer(frame.start, len) })
    }

    fn shortest_body(&self) -> Option<usize> {
        self.mode.shares_bodies().then_some(SHORTEST_BODY)
    }

    fn reserve_body(&mut self, len: usize) -> Option<&mut [u8]> {
        assert!((1..=self.mode.geometry.max_frame).contains(&len));
        self.mode.gathers.then_some(())?;
        let body = self.take(len, true)?;
        if let Some(earlier) = self.body.replace(body) {
            self.release(earlier.buffer);
        }
        // SAFETY: the buffer was free, and the kernel learns of it only in `flush`.
        Some(unsafe { &mut *self.rings.endpoint.buffer(body.start, len) })
    }

    fn reserve_head(&mut self, len: usize) -> Option<&mut Head> {
        const ROOM: usize = size_of::<Head>();
        let body = self.body?;
        assert!((1..=ROOM).contains(&len) && len + body.len <= self.mode.geometry.max_frame);
        let mut head = self.take(len, false)?;
        // Heads at the same place in their chunks would compete for a few sets of the cache.
        head.start += (head.buffer * ROOM) & (self.mode.geometry.chunk - 1);
        self.push(head, false);
        self.push(body, true);
        // SAFETY: the buffer was free, and the kernel learns of it only in `flush`.
        Some(unsafe { &mut *self.rings.endpoint.buffer(head.start, ROOM).cast() })
    }

    fn flush(&mut self) -> bool {
        self.rings.tx.submit();
        let mut unsent = self.rings.tx.unconsumed();
        // In copy mode each call sends a few frames, so call for as long as that helps.
        while unsent > 0 && (!self.mode.zero_copy || self.polls || self.rings.tx.needs_wakeup()) {
            match sys::kick(&*self.rings.endpoint) {
                Err(Errno::EBUSY) if !self.mode.zero_copy => {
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
            if unsent == before || self.mode.zero_copy {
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
        let ends_frame = |&age: &usize| self.rings.tx.pushed(age).options == 0;
        let wiped = (self.live_entries + 1..=self.rings.tx.unconsumed()).filter(ends_frame).count();
        let held = ((self.queued - self.completed) as usize).saturating_sub(wiped);
        Some(TxProgress { sent: self.completed.saturating_sub(self.lost), held })
    }
}
