//! Carries Connection Manager frames off the poll cores.

use std::{io, time::Duration};

use crossbeam_queue::ArrayQueue;
use swml_switch::PortId;

use crate::doorbell::Doorbell;

const CAPACITY: usize = 1024;
/// A tagged frame with a management datagram has 326 bytes. Longer ones are cut, and fail to parse.
const LONGEST_FRAME: usize = 352;

pub struct PuntedFrame {
    pub port: PortId,
    len: usize,
    bytes: [u8; LONGEST_FRAME],
}

impl PuntedFrame {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// Frames for the Connection Manager, from all cores. It has one reader.
pub struct Punted {
    frames: ArrayQueue<PuntedFrame>,
    reader: Doorbell,
}

impl Punted {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { frames: ArrayQueue::new(CAPACITY), reader: Doorbell::new()? })
    }

    pub(crate) fn push(&self, port: PortId, frame: &[u8]) -> bool {
        let len = frame.len().min(LONGEST_FRAME);
        let mut bytes = [0; LONGEST_FRAME];
        bytes[..len].copy_from_slice(&frame[..len]);
        let has_room = self.frames.push(PuntedFrame { port, len, bytes }).is_ok();
        self.reader.ring();
        has_room
    }

    /// Waits up to `limit` for a frame.
    pub fn pop(&self, limit: Duration) -> Option<PuntedFrame> {
        self.frames.pop().or_else(|| {
            self.reader.wait(limit, || !self.frames.is_empty());
            self.frames.pop()
        })
    }
}
