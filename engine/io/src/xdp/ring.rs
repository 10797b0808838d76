//! The four single-producer rings of an AF_XDP socket.
//!
//! We produce entries for the fill ring (empty buffers) and the transmit ring, and consume those of
//! the receive ring and the completion ring (buffers that have been sent).
//!
//! Indexes run freely and wrap at 2^32, which takes minutes at line rate.

use std::{
    io,
    marker::PhantomData,
    os::fd::{AsRawFd, BorrowedFd},
    sync::atomic::{AtomicU32, Ordering::*},
};

use libc::xdp_ring_offset;
use memmap2::{MmapOptions, MmapRaw};

pub struct Ring<T> {
    memory: MmapRaw,
    layout: xdp_ring_offset,
    mask: u32,
    /// Our index: the next entry to write or to read. The kernel sees it once it is published.
    next: u32,
    entries: PhantomData<T>,
}

impl<T: Copy> Ring<T> {
    /// Maps a new ring of `size` entries, a power of two.
    pub fn map(
        socket: BorrowedFd,
        page: u64,
        layout: xdp_ring_offset,
        size: usize,
    ) -> io::Result<Self> {
        let len = layout.desc as usize + size * size_of::<T>();
        let memory =
            MmapOptions::new().offset(page).len(len).populate().map_raw(socket.as_raw_fd())?;
        Ok(Self { memory, layout, mask: size as u32 - 1, next: 0, entries: PhantomData })
    }

    #[inline]
    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the layout's offsets are aligned and precede the entries in the mapping.
        unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr().add(offset as usize).cast()) }
    }

    #[inline]
    fn entry(&self, index: u32) -> *mut T {
        let first = self.memory.as_mut_ptr().wrapping_add(self.layout.desc as usize);
        first.cast::<T>().wrapping_add((index & self.mask) as usize)
    }

    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.word(self.layout.flags).load(Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    /// As producer, adds an entry. Each ring that we fill has room for all of the buffers that
    /// exist.
    #[inline]
    pub fn push(&mut self, entry: T) {
        debug_assert!(self.unconsumed() <= self.mask as usize);
        // SAFETY: the masked index is inside the mapping.
        unsafe { self.entry(self.next).write(entry) };
        self.next = self.next.wrapping_add(1);
    }

    /// As producer, shows the kernel what was pushed.
    #[inline]
    pub fn submit(&mut self) {
        self.word(self.layout.producer).store(self.next, Release);
    }

    /// As producer, returns how many entries the kernel has yet to take.
    #[inline]
    pub fn unconsumed(&self) -> usize {
        self.next.wrapping_sub(self.word(self.layout.consumer).load(Acquire)) as usize
    }

    /// As producer, returns the entry that was pushed `age` pushes ago.
    pub fn pushed(&self, age: usize) -> T {
        // SAFETY: the masked index is inside the mapping, and the kernel only reads entries here.
        unsafe { self.entry(self.next.wrapping_sub(age as u32)).read() }
    }

    /// As consumer, returns how many times `pop` may be called.
    #[inline]
    pub fn available(&self) -> usize {
        self.word(self.layout.producer).load(Acquire).wrapping_sub(self.next) as usize
    }

    /// As consumer, returns an entry that `available` has counted, with `ahead` others before it.
    #[inline]
    pub fn peek(&self, ahead: usize) -> T {
        // SAFETY: the masked index is inside the mapping, and entries are plain numbers.
        unsafe { self.entry(self.next.wrapping_add(ahead as u32)).read() }
    }

    /// As consumer, takes an entry that `available` has counted.
    #[inline]
    pub fn pop(&mut self) -> T {
        let entry = self.peek(0);
        self.next = self.next.wrapping_add(1);
        entry
    }

    /// As consumer, gives the places of popped entries back.
    #[inline]
    pub fn release(&mut self) {
        self.word(self.layout.consumer).store(self.next, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn entries_keep_their_order_and_count_across_the_wrap() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(4096).unwrap();
        let layout = xdp_ring_offset { producer: 0, consumer: 64, flags: 128, desc: 192 };
        let [mut producer, mut consumer] = [(); 2].map(|()| {
            let ring = Ring::<u64>::map(file.as_fd(), 0, layout, 8).unwrap();
            Ring { next: u32::MAX - 20, ..ring }
        });
        consumer.release();

        let mut values = 0..;
        for burst in 1..=8 {
            let sent: Vec<u64> = values.by_ref().take(burst).collect();
            sent.iter().for_each(|&value| producer.push(value));
            producer.submit();
            assert_eq!((producer.unconsumed(), consumer.available()), (burst, burst));
            assert_eq!(producer.pushed(burst), sent[0]);
            assert_eq!((0..burst).map(|_| consumer.pop()).collect::<Vec<_>>(), sent);
            consumer.release();
            assert_eq!((producer.unconsumed(), consumer.available()), (0, 0));
        }
        assert_eq!(producer.next, 15);
    }
}
