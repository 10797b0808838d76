//! The receive side of a lane's AF_XDP sockets. A frame is delivered in the buffer that it came in.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::sys::socket::{MsgFlags, recv};
use swml_wire::Burst;

use super::socket::{Geometry, RxRings};
use crate::{Receiver, gather::Gather, sys::Counter};

pub struct XdpReceiver {
    pub queues: Vec<Queue>,
    /// Queues take turns to go first, so that a busy one cannot starve the rest.
    pub first: usize,
}

impl Receiver for XdpReceiver {
    fn receive_bursts(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize {
        self.first = if self.first + 1 < self.queues.len() { self.first + 1 } else { 0 };
        let (before, after) = self.queues.split_at_mut(self.first);
        let queues = after.iter_mut().chain(before);
        queues.fold(0, |count, queue| count + queue.receive(limit - count, deliver))
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.queues.iter().map(|queue| queue.rings.endpoint.as_fd()).collect()
    }
}

pub struct Queue {
    rings: RxRings,
    geometry: Geometry,
    polls: bool,
    /// A frame that spans chunks is joined here.
    joined: Box<[u8]>,
    /// That frame's length so far, which may be more than `joined` holds.
    joined_len: usize,
    too_long: Counter,
}

impl Queue {
    pub fn new(rings: RxRings, geometry: Geometry, polls: bool, too_long: Counter) -> Self {
        Self {
            rings,
            geometry,
            polls,
            joined: vec![0; geometry.max_frame].into(),
            joined_len: 0,
            too_long,
        }
    }

    fn receive(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize {
        let RxRings { endpoint, fill, rx } = &mut self.rings;
        let mut available = rx.available();
        if available == 0 {
            if self.polls || fill.needs_wakeup() {
                // The call wakes or runs the driver. It has no data or error to give.
                let _ = recv(endpoint.as_fd().as_raw_fd(), &mut [], MsgFlags::MSG_DONTWAIT);
            }
            return 0;
        }

        let (mut count, mut frames) = (0, Gather::new(deliver));
        while available > 0 && count < limit {
            available -= 1;
            let part = rx.pop();
            fill.push(part.addr & !(self.geometry.chunk as u64 - 1));
            // SAFETY: the chunk is ours until the fill ring is submitted.
            let bytes = unsafe { &*endpoint.buffer(part.addr as usize, part.len as usize) };
            let len = self.joined_len + bytes.len();
            let continues = part.options & libc::XDP_PKT_CONTD != 0;
            let is_joined = continues || self.joined_len > 0;
            if is_joined && let Some(room) = self.joined.get_mut(self.joined_len..len) {
                room.copy_from_slice(bytes);
            }
            self.joined_len = if continues { len } else { 0 };
            if continues {
                continue;
            }
            if len > self.geometry.max_frame {
                self.too_long.add(1);
                continue;
            }
            if is_joined {
                frames.deliver_now(&self.joined[..len]);
            } else {
                frames.push(bytes);
            }
            count += 1;
        }
        frames.flush();
        fill.submit();
        rx.release();
        count
    }
}
