//! Passes frames to the core that owns their slot, in batches that are never freed.
//!
//! Nothing here waits. A core whose batches are all out stops reading its ports, but keeps working
//! through its inbox, and a frame from the inbox is never handed on. So every batch comes back.

use std::{io, mem, sync::Arc};

use crossbeam_queue::ArrayQueue;
use swml_switch::PortId;
use swml_wire::{Burst, Ethernet, MAX_MTU};

use crate::{BURST, doorbell::Doorbell};

/// Spare batches that a core has for each other core.
const DEPTH: usize = 8;
/// A longer frame is no contribution. It is cut, and its owner counts the drop.
const LONGEST_FRAME: usize = Ethernet::HEADER_LEN + Ethernet::TAG_LEN + MAX_MTU;

/// Frames in the form of a [`Burst::Merged`].
struct Merged {
    port: PortId,
    headers_len: usize,
    payload_len: usize,
    len: usize,
}

pub(crate) struct Batch {
    sender: usize,
    pub frames: usize,
    runs: Vec<Merged>,
    bytes: Vec<u8>,
}

impl Batch {
    fn new(sender: usize) -> Self {
        let bytes = Vec::with_capacity(BURST * LONGEST_FRAME);
        Self { sender, frames: 0, runs: Vec::with_capacity(BURST), bytes }
    }

    pub fn bursts(&mut self) -> impl Iterator<Item = (PortId, Burst<'_>)> {
        let mut rest = &mut self.bytes[..];
        self.runs.iter().map_while(move |&Merged { port, headers_len, payload_len, len }| {
            let bytes = rest.split_off_mut(..len)?;
            Some((port, Burst::Merged { bytes, headers_len, payload_len }))
        })
    }
}

/// What other threads can reach of a core.
pub(crate) struct CoreInbox {
    pub doorbell: Doorbell,
    /// The batches that other cores have filled for it.
    incoming: ArrayQueue<Batch>,
    /// Its own empty batches.
    spares: ArrayQueue<Batch>,
}

impl CoreInbox {
    pub fn all(cores: usize) -> io::Result<Arc<[Self]>> {
        // Each queue is large enough for every batch there is, so that a push cannot fail.
        let per_core = (DEPTH + 1) * cores;
        let inbox = |core| {
            let spares = ArrayQueue::new(per_core);
            (0..DEPTH * (cores - 1)).for_each(|_| push(&spares, Batch::new(core)));
            Ok(Self {
                doorbell: Doorbell::new()?,
                incoming: ArrayQueue::new(per_core * cores),
                spares,
            })
        };
        (0..cores).map(inbox).collect()
    }

    pub fn has_batch(&self) -> bool {
        !self.incoming.is_empty()
    }
}

fn push(queue: &ArrayQueue<Batch>, batch: Batch) {
    assert!(queue.push(batch).is_ok(), "a queue has room for every batch");
}

/// One core's end of the hand-off.
pub(crate) struct Handoff {
    core: usize,
    inboxes: Arc<[CoreInbox]>,
    /// The batch being filled for each core.
    open: Vec<Batch>,
}

impl Handoff {
    pub fn new(core: usize, inboxes: Arc<[CoreInbox]>) -> Self {
        Self { core, open: inboxes.iter().map(|_| Batch::new(core)).collect(), inboxes }
    }

    /// How many frames can be read now, wherever they turn out to belong.
    pub fn room(&self) -> usize {
        BURST - self.open.iter().map(|batch| batch.frames).max().unwrap_or(0)
    }

    #[inline]
    pub fn push(&mut self, owner: usize, port: PortId, headers: &[u8], payloads: &[&[u8]]) {
        let batch = &mut self.open[owner];
        let (start, headers_len) = (batch.bytes.len(), headers.len());
        let payload_len = payloads[0].len().min(LONGEST_FRAME - headers_len);
        batch.bytes.extend_from_slice(headers);
        payloads.iter().for_each(|payload| batch.bytes.extend_from_slice(&payload[..payload_len]));
        batch.frames += payloads.len();
        batch.runs.push(Merged { port, headers_len, payload_len, len: batch.bytes.len() - start });
    }

    /// Sends each open batch that a spare can replace.
    pub fn flush(&mut self) {
        for (open, owner) in self.open.iter_mut().zip(&*self.inboxes) {
            if open.frames > 0
                && let Some(spare) = self.inboxes[self.core].spares.pop()
            {
                push(&owner.incoming, mem::replace(open, spare));
                owner.doorbell.ring();
            }
        }
    }

    pub fn take(&self) -> Option<Batch> {
        let inbox = &self.inboxes[self.core];
        inbox.has_batch().then(|| inbox.incoming.pop())?
    }

    pub fn give_back(&self, mut batch: Batch) {
        batch.frames = 0;
        batch.runs.clear();
        batch.bytes.clear();
        push(&self.inboxes[batch.sender].spares, batch);
    }
}
