//! The transmit side of a lane's DPDK queue. Frames cross the shim a burst at a time.
//!
//! A head is a small mbuf that is chained to its body's. The body counts a reference for each head,
//! and one for the transmitter while more heads may come.

use std::{
    slice,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use arrayvec::ArrayVec;

use super::{
    Ethdev,
    shim::{self, Frame, Link, MAX_BURST, Pool},
};
use crate::{Head, SHORTEST_BODY, Transmitter, TxProgress};

/// Empty mbufs, which leave their pool several at a time.
struct Supply {
    pool: Pool,
    frames: [Frame; Self::BATCH],
    taken: usize,
}

impl Supply {
    const BATCH: usize = 32;

    fn new(pool: Pool) -> Self {
        Self { pool, frames: [Frame::NONE; _], taken: Self::BATCH }
    }

    #[inline]
    fn take(&mut self, len: usize) -> Option<Frame> {
        if self.taken == Self::BATCH {
            let room = self.frames.as_mut_ptr();
            // SAFETY: the pool lives as long as the port, and `room` is as long as we say.
            unsafe { shim::swml_allocate(self.pool, room, Self::BATCH as u16) }.then_some(())?;
            self.taken = 0;
        }
        self.taken += 1;
        Some(Frame { len: len as u32, ..self.frames[self.taken - 1] })
    }
}

impl Drop for Supply {
    fn drop(&mut self) {
        let left = &self.frames[self.taken..];
        // SAFETY: these mbufs are ours.
        unsafe { shim::swml_free(left.as_ptr(), left.len() as u16) };
    }
}

pub struct DpdkTransmitter {
    queue: u16,
    max_frame: usize,
    buffers: Supply,
    heads: Option<Supply>,
    queued: ArrayVec<Frame, MAX_BURST>,
    /// The queued heads that the next flush must chain to their bodies.
    links: ArrayVec<Link, MAX_BURST>,
    body: Option<Frame>,
    /// The first of `links` that is for `body`. It carries the references of all of them.
    first_link: Option<usize>,
    sent: u64,
    /// It is dropped last, since the supplies need its pools.
    ethdev: Arc<Ethdev>,
}

impl DpdkTransmitter {
    pub(super) fn new(ethdev: Arc<Ethdev>, queue: u16, max_frame: usize) -> Self {
        Self {
            queue,
            max_frame,
            buffers: Supply::new(ethdev.pools.frames),
            heads: ethdev.pools.heads.map(Supply::new),
            queued: ArrayVec::new(),
            links: ArrayVec::new(),
            body: None,
            first_link: None,
            sent: 0,
            ethdev,
        }
    }

    #[inline]
    fn make_room(&mut self) -> Option<()> {
        if self.queued.is_full() {
            self.flush();
        }
        (!self.queued.is_full()).then_some(())
    }

    /// Gives up the transmitter's reference to the body. A head that has yet to be chained takes it
    /// over, which saves an atomic operation.
    fn end_body(&mut self) {
        match (self.body.take(), self.first_link.take()) {
            (_, Some(first)) => self.links[first].references -= 1,
            // SAFETY: the reference is ours, and is forgotten.
            (Some(body), None) => unsafe { shim::swml_free(&body, 1) },
            (None, None) => {}
        }
    }

    fn chain_heads(&mut self) {
        if !self.links.is_empty() {
            // SAFETY: the heads are ours. Each body has a reference that is ours, or that we have
            // left to one of these heads.
            unsafe { shim::swml_chain(self.links.as_ptr(), self.links.len() as u16) };
            self.links.clear();
            self.first_link = None;
        }
    }

    /// Every head must have been chained.
    fn discard_queued(&mut self) {
        // SAFETY: these mbufs are ours, and are forgotten at once.
        unsafe { shim::swml_free(self.queued.as_ptr(), self.queued.len() as u16) };
        self.queued.clear();
    }
}

impl Transmitter for DpdkTransmitter {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        assert!(len <= self.max_frame);
        self.make_room()?;
        let frame = self.buffers.take(len)?;
        self.queued.push(frame);
        // SAFETY: every mbuf of the pool has room for the port's longest frame.
        Some(unsafe { slice::from_raw_parts_mut(frame.data, len) })
    }

    fn shortest_body(&self) -> Option<usize> {
        self.heads.is_some().then_some(SHORTEST_BODY)
    }

    fn reserve_body(&mut self, len: usize) -> Option<&mut [u8]> {
        assert!((1..=self.max_frame).contains(&len));
        self.heads.as_ref()?;
        let body = self.buffers.take(len)?;
        self.end_body();
        self.body = Some(body);
        // SAFETY: every mbuf of the pool has room for the port's longest frame.
        Some(unsafe { slice::from_raw_parts_mut(body.data, len) })
    }

    fn reserve_head(&mut self, len: usize) -> Option<&mut Head> {
        self.make_room()?;
        let body = self.body.as_ref()?;
        assert!(
            (1..=size_of::<Head>()).contains(&len) && len + body.len as usize <= self.max_frame
        );
        let head = Frame { body_len: body.len, ..self.heads.as_mut()?.take(len)? };
        self.queued.push(head);
        let first = *self.first_link.get_or_insert(self.links.len());
        let body_len = body.len as u16;
        self.links.push(Link { head: head.mbuf, body: body.mbuf, body_len, references: 0 });
        self.links[first].references += 1;
        // SAFETY: every mbuf of the pool of heads has room for one.
        Some(unsafe { &mut *head.data.cast() })
    }

    fn flush(&mut self) -> bool {
        if self.queued.is_empty() {
            return false;
        }
        self.chain_heads();
        let (port, frames, count) = (self.ethdev.port, self.queued.as_ptr(), self.queued.len());
        // SAFETY: the port is running, no other lane has the queue, and sent mbufs are forgotten.
        let sent = unsafe { shim::swml_transmit(port, self.queue, frames, count as u16) };
        self.queued.drain(..usize::from(sent));
        self.sent += u64::from(sent);
        // Frames must not wait for the link to return, when another launch could take them for its
        // results.
        if sent == 0 && self.ethdev.is_down.load(Relaxed) {
            self.ethdev.refused.add(count);
            self.discard_queued();
        }
        !self.queued.is_empty()
    }

    fn progress(&self) -> Option<TxProgress> {
        Some(TxProgress { sent: self.sent, held: self.queued.len() })
    }
}

impl Drop for DpdkTransmitter {
    fn drop(&mut self) {
        self.end_body();
        self.chain_heads();
        self.discard_queued();
    }
}
