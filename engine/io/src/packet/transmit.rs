//! The transmit ring of a packet socket.
//!
//! Frames fill the slots in order. `flush` marks them for sending and makes a system call, in which
//! the kernel takes slots in the same order until it meets one that it cannot send.

use std::time::{Duration, Instant};

use libc::{TP_STATUS_AVAILABLE, TP_STATUS_SEND_REQUEST};
use nix::errno::Errno;
use socket2::Socket;

use super::ring::Ring;
use crate::{
    Transmitter, TxProgress,
    sys::{self, TxCounters},
};

/// The kernel gives one error for a full queue and for a frame that can never leave, and tries the
/// frame again for ever. Once nothing has left for this long, refused frames are given up.
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(20);
/// A length that makes the kernel skip a slot.
const SKIP: u32 = i32::MAX as u32;

pub struct PacketTransmitter {
    socket: Socket,
    ring: Ring,
    max_frame: usize,
    /// The first slot that the kernel has not taken.
    oldest: usize,
    /// Slots in use from `oldest` on.
    queued: usize,
    /// How many of the queued slots the kernel has been asked to send.
    requested: usize,
    /// How many of the queued slots have been given up.
    skipped: usize,
    sent: u64,
    refused_since: Option<Instant>,
    counters: TxCounters,
}

impl PacketTransmitter {
    pub fn new(socket: Socket, ring: Ring, max_frame: usize, counters: TxCounters) -> Self {
        Self {
            socket,
            ring,
            max_frame,
            oldest: 0,
            queued: 0,
            requested: 0,
            skipped: 0,
            sent: 0,
            refused_since: None,
            counters,
        }
    }

    /// Steps past the slots that the kernel has taken.
    fn advance(&mut self) {
        while self.queued > 0 && self.ring.status(self.oldest) != TP_STATUS_SEND_REQUEST {
            if self.skipped > 0 {
                self.skipped -= 1;
            } else {
                self.sent += 1;
                self.refused_since = None;
            }
            self.oldest = self.ring.after(self.oldest, 1);
            self.queued -= 1;
        }
        self.requested = self.queued;
    }

    /// The slot that the next frame goes in, unless the kernel still has it.
    #[inline]
    fn free_slot(&self) -> Option<usize> {
        let slot = self.ring.after(self.oldest, self.queued);
        (self.queued < self.ring.slots() && self.ring.status(slot) == TP_STATUS_AVAILABLE)
            .then_some(slot)
    }

    /// Has the kernel skip the oldest `frames`.
    #[cold]
    fn give_up(&mut self, frames: usize) {
        for age in self.skipped..frames.min(self.queued) {
            // SAFETY: the kernel reads requested slots only while we are in a system call.
            let (header, _) = unsafe { self.ring.contents(self.ring.after(self.oldest, age)) };
            header.tp_len = SKIP;
            self.skipped += 1;
            self.counters.lost.add(1);
        }
    }
}

impl Transmitter for PacketTransmitter {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        assert!(len <= self.max_frame);
        let slot = self.free_slot()?;
        self.queued += 1;
        // SAFETY: the status says that the kernel is done with the slot.
        let (header, body) = unsafe { self.ring.contents(slot) };
        header.tp_len = len as u32;
        Some(&mut body[..len])
    }

    fn flush(&mut self) -> bool {
        for age in self.requested..self.queued {
            self.ring.set_status(self.ring.after(self.oldest, age), TP_STATUS_SEND_REQUEST);
        }
        while self.queued > 0 {
            let result = sys::kick(&self.socket);
            self.advance();
            match result {
                Err(Errno::ENETDOWN | Errno::ENXIO | Errno::ENODEV) => {
                    // They must not leave later, when another launch could take them for its
                    // results.
                    self.give_up(self.queued);
                    return self.free_slot().is_none();
                }
                Err(Errno::ENOBUFS) => {
                    self.counters.reported.add(1);
                    if self.refused_since.get_or_insert_with(Instant::now).elapsed()
                        <= REFUSAL_TIMEOUT
                    {
                        break;
                    }
                    self.give_up(1);
                }
                _ => break,
            }
        }
        self.queued > 0 || self.free_slot().is_none()
    }

    fn progress(&self) -> Option<TxProgress> {
        Some(TxProgress { sent: self.sent, held: self.queued - self.skipped })
    }
}
