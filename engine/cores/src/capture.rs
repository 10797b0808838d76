//! Copies of the frames that pass a core, for `swml trace` and `swml capture`.

use std::ops::Range;

use swml_switch::{Nanos, PortId, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Received(Verdict),
    Sent,
}

#[derive(Clone, Copy, Debug)]
pub struct CapturedFrame<'a> {
    /// When its burst was read.
    pub time: Nanos,
    pub port: PortId,
    pub direction: Direction,
    pub bytes: &'a [u8],
}

struct Record {
    time: Nanos,
    port: PortId,
    direction: Direction,
    bytes: Range<usize>,
}

/// Copies of the frames that a core receives and sends, in order. It never grows: the controller
/// swaps it for an empty one.
pub struct Capture {
    records: Vec<Record>,
    bytes: Vec<u8>,
    /// Frames that came after it was full.
    pub lost: u64,
}

impl Capture {
    pub fn new(frames: usize, bytes: usize) -> Self {
        Self { records: Vec::with_capacity(frames), bytes: Vec::with_capacity(bytes), lost: 0 }
    }

    pub fn frames(&self) -> impl Iterator<Item = CapturedFrame<'_>> {
        self.records.iter().map(|record| CapturedFrame {
            time: record.time,
            port: record.port,
            direction: record.direction,
            bytes: &self.bytes[record.bytes.clone()],
        })
    }

    /// Returns the frame's number, for [`set_verdict`](Self::set_verdict).
    #[cold]
    pub(crate) fn record(&mut self, time: Nanos, port: PortId, frame: &[u8]) -> Option<usize> {
        let bytes = self.bytes.len()..self.bytes.len() + frame.len();
        let is_full =
            self.records.len() == self.records.capacity() || bytes.end > self.bytes.capacity();
        if is_full || self.lost > 0 {
            self.lost += 1;
            return None;
        }
        self.bytes.extend_from_slice(frame);
        self.records.push(Record { time, port, direction: Direction::Sent, bytes });
        Some(self.records.len() - 1)
    }

    /// Marks a frame as received. It is recorded before its verdict so that it precedes its replies.
    #[cold]
    pub(crate) fn set_verdict(&mut self, number: usize, verdict: Verdict) {
        if verdict == Verdict::HandedOff {
            // The core that it is handed to records it.
            self.bytes.truncate(self.records[number].bytes.start);
            self.records.truncate(number);
        } else {
            self.records[number].direction = Direction::Received(verdict);
        }
    }
}
