//! A packet socket's mapped ring, in the TPACKET_V2 layout. Version 3 hands over whole blocks on a
//! timer, which would add a millisecond to each round trip.

use std::{
    io,
    os::fd::AsRawFd,
    slice,
    sync::atomic::{AtomicU32, Ordering::*},
};

use libc::{SOL_PACKET, tpacket2_hdr};
use memmap2::{MmapOptions, MmapRaw};
use socket2::Socket;

use crate::sys;

const BLOCK_LEN: usize = 128 << 10;
/// The header, the sender's address and padding, which precede a received frame.
const SLOT_OVERHEAD: usize = 80;
/// Where a slot's bytes start, after its header.
pub const BODY: usize = size_of::<tpacket2_hdr>().next_multiple_of(libc::TPACKET_ALIGNMENT);

pub struct Ring {
    memory: MmapRaw,
    slot_len: usize,
    /// Slots do not cross blocks, so their offsets are not evenly spaced.
    offsets: Box<[usize]>,
}

impl Ring {
    /// `direction` is `PACKET_RX_RING` or `PACKET_TX_RING`.
    pub fn new(
        socket: &Socket,
        direction: i32,
        slots: usize,
        max_frame: usize,
    ) -> io::Result<Self> {
        let slot_len = (SLOT_OVERHEAD + max_frame).next_multiple_of(64);
        let per_block = BLOCK_LEN / slot_len;
        let blocks = slots.div_ceil(per_block);
        let request = libc::tpacket_req {
            tp_block_size: BLOCK_LEN as u32,
            tp_block_nr: blocks as u32,
            tp_frame_size: slot_len as u32,
            tp_frame_nr: (blocks * per_block) as u32,
        };
        let version = libc::tpacket_versions::TPACKET_V2 as i32;
        sys::set_option(socket, SOL_PACKET, libc::PACKET_VERSION, &version)?;
        sys::set_option(socket, SOL_PACKET, direction, &request)?;
        let memory = MmapOptions::new().len(blocks * BLOCK_LEN).map_raw(socket.as_raw_fd())?;
        let offset = |slot| slot / per_block * BLOCK_LEN + slot % per_block * slot_len;
        Ok(Self { memory, slot_len, offsets: (0..blocks * per_block).map(offset).collect() })
    }

    pub fn slots(&self) -> usize {
        self.offsets.len()
    }

    /// The slot `steps` after `slot`, where `steps` is at most the size of the ring.
    #[inline]
    pub fn after(&self, slot: usize, steps: usize) -> usize {
        (slot + steps).checked_sub(self.slots()).unwrap_or(slot + steps)
    }

    #[inline]
    fn start(&self, slot: usize) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(self.offsets[slot])
    }

    #[inline]
    fn status_word(&self, slot: usize) -> &AtomicU32 {
        // SAFETY: each slot is aligned, lies inside the mapping and starts with its status.
        unsafe { AtomicU32::from_ptr(self.start(slot).cast()) }
    }

    #[inline]
    pub fn status(&self, slot: usize) -> u32 {
        self.status_word(slot).load(Acquire)
    }

    #[inline]
    pub fn set_status(&mut self, slot: usize, status: u32) {
        self.status_word(slot).store(status, Release);
    }

    /// A slot's header, and its bytes from [`BODY`] on.
    ///
    /// # Safety
    /// The kernel must not be using the slot.
    #[inline]
    pub unsafe fn contents(&mut self, slot: usize) -> (&mut tpacket2_hdr, &mut [u8]) {
        let start = self.start(slot);
        // SAFETY: both parts lie inside the slot, which the caller vouches for.
        unsafe {
            (&mut *start.cast(), slice::from_raw_parts_mut(start.add(BODY), self.slot_len - BODY))
        }
    }
}
