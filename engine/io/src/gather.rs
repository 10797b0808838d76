//! Collects the frames of a receive ring into bursts.

use arrayvec::ArrayVec;
use swml_wire::Burst;

const MAX_FRAMES: usize = 64;

/// Its owner must [flush](Self::flush) it before the frames' buffers go back to the device.
pub struct Gather<'a> {
    frames: ArrayVec<&'a [u8], MAX_FRAMES>,
    deliver: &'a mut dyn FnMut(Burst<'_>),
}

impl<'a> Gather<'a> {
    #[inline(always)]
    pub fn new(deliver: &'a mut dyn FnMut(Burst<'_>)) -> Self {
        Self { frames: ArrayVec::new(), deliver }
    }

    #[inline(always)]
    pub fn push(&mut self, frame: &'a [u8]) {
        if self.frames.is_full() {
            self.flush();
        }
        self.frames.push(frame);
    }

    #[inline]
    pub fn flush(&mut self) {
        if !self.frames.is_empty() {
            (self.deliver)(Burst::Frames(&self.frames));
            self.frames.clear();
        }
    }
}
