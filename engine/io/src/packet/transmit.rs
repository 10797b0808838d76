use std::time::{Duration, Instant};

use libc::{TP_STATUS_AVAILABLE, TP_STATUS_SEND_REQUEST};
use nix::errno::Errno;
use socket2::Socket;

use super::ring::Ring;
use crate::{
    Transmitter,
    sys::{self, Counter},
};

/// The kernel gives one error for a full queue and for a frame that can never leave, and tries the
/// frame again for ever. Once nothing has left for this long, refused frames are given up.
const PATIENCE: Duration = Duration::from_millis(20);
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
    /// How many of those the kernel has been asked to send.
    requested: usize,
    refused_since: Option<Instant>,
    refused: Counter,
}

impl PacketTransmitter {
    pub fn new(socket: Socket, ring: Ring, max_frame: usize, refused: Counter) -> Self {
        Self {
            socket,
            ring,
            max_frame,
            oldest: 0,
            queued: 0,
            requested: 0,
            refused_since: None,
            refused,
        }
    }

    /// Steps past the slots that the kernel has taken.
    fn advance(&mut self) {
        while self.queued > 0 && self.ring.status(self.oldest) != TP_STATUS_SEND_REQUEST {
            if self.refused_since.is_some() && self.ring.frame_len(self.oldest) != SKIP {
                self.refused_since = None;
            }
            self.oldest = self.ring.after(self.oldest, 1);
            self.queued -= 1;
        }
        self.requested = self.queued;
    }

    #[cold]
    fn give_up(&mut self, frames: usize) {
        for age in 0..frames.min(self.queued) {
            // SAFETY: the kernel reads requested slots only while we are in a system call.
            let (header, _) = unsafe { self.ring.contents(self.ring.after(self.oldest, age)) };
            self.refused.add(usize::from(header.tp_len != SKIP));
            header.tp_len = SKIP;
        }
    }
}

impl Transmitter for PacketTransmitter {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        assert!(len <= self.max_frame);
        let slot = self.ring.after(self.oldest, self.queued);
        if self.queued == self.ring.slots() || self.ring.status(slot) != TP_STATUS_AVAILABLE {
            return None;
        }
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
                    // They must not leave later, when another run could take them for its results.
                    self.give_up(self.queued);
                    return false;
                }
                Err(Errno::ENOBUFS)
                    if self.refused_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE =>
                {
                    self.give_up(1);
                }
                _ => break,
            }
        }
        self.queued > 0
    }
}
