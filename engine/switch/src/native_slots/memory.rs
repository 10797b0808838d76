//! Where a job's slots keep values. Each datagram ends on a cache line, as the CRC's blocks do.

use std::io;

use swml_wire::native::HEADER_LEN;

use crate::zeroed::Zeroed;

const CACHE_LINE: usize = 64;

/// The memory for one datagram.
pub fn stride(payload: usize) -> usize {
    (HEADER_LEN + payload).next_multiple_of(CACHE_LINE)
}

/// Each room has a place for each rank's parked values. There are as many rooms as slots, but the
/// one that was freed last is used next, so that few of them pass through the cache.
pub struct Rooms {
    workers: usize,
    stride: usize,
    pub bytes: Zeroed<u8>,
    pub free: Vec<u16>,
}

impl Rooms {
    pub fn new(count: usize, workers: u8, payload: usize) -> io::Result<Self> {
        let (workers, stride) = (usize::from(workers), stride(payload));
        let free = (0..count).rev().map(|room| room as u16).collect();
        Ok(Self { workers, stride, bytes: Zeroed::new(count * workers * stride)?, free })
    }

    /// The room that [`Rooms::take`] would give.
    #[inline(always)]
    pub fn next(&self) -> u16 {
        *self.free.last().expect("there is a room for each slot")
    }

    #[inline(always)]
    pub fn take(&mut self) -> u16 {
        self.free.pop().expect("there is a room for each slot")
    }

    #[inline(always)]
    pub fn free(&mut self, room: u16) {
        self.free.push(room);
    }

    /// The last `len` bytes of a rank's place.
    #[inline(always)]
    pub fn place(&mut self, room: u16, rank: u8, len: usize) -> &mut [u8] {
        let end = self.end(room, rank);
        &mut self.bytes[end - len..end]
    }

    #[inline(always)]
    pub fn parked(&self, room: u16, rank: u8, len: usize) -> &[u8] {
        let end = self.end(room, rank);
        &self.bytes[end - len..end]
    }

    #[inline(always)]
    fn end(&self, room: u16, rank: u8) -> usize {
        (usize::from(room) * self.workers + usize::from(rank) + 1) * self.stride
    }
}

/// A buffer for each slot's result, and a spare. A sum goes to the spare, since the old result is
/// still needed if a claim turns out to be damaged.
pub struct Results {
    stride: usize,
    pub bytes: Zeroed<u8>,
    pub spare: u32,
}

impl Results {
    /// At first each slot has the buffer with its own number.
    pub fn new(slots: usize, payload: usize) -> io::Result<Self> {
        let stride = stride(payload);
        Ok(Self { stride, bytes: Zeroed::new((slots + 1) * stride)?, spare: slots as u32 })
    }

    #[inline(always)]
    pub fn get(&self, buffer: u32, len: usize) -> &[u8] {
        let end = (buffer as usize + 1) * self.stride;
        &self.bytes[end - len..end]
    }

    #[inline(always)]
    pub fn spare(&mut self, len: usize) -> &mut [u8] {
        let end = (self.spare as usize + 1) * self.stride;
        &mut self.bytes[end - len..end]
    }

    /// Returns the spare, whose place `buffer` takes.
    #[inline(always)]
    pub fn exchange(&mut self, buffer: u32) -> u32 {
        std::mem::replace(&mut self.spare, buffer)
    }
}
