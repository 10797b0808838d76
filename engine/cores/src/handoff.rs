//! Passes frames to the core that owns their slot, in batches that are never freed.
//!
//! A lent frame stays in its buffer, whose loan lasts until the batch is back. Others are copied.
//!
//! Nothing here waits. A core whose batches are all out stops reading its ports, but keeps working
//! through its inbox, and a frame from the inbox is never handed on. So every batch comes back.

#![allow(unsafe_code)]

use std::{io, mem, sync::Arc};

use crossbeam_queue::ArrayQueue;
use swml_switch::{Loan, PortId};
use swml_wire::{Burst, Ethernet, MAX_MTU};

use crate::{BURST, doorbell::Doorbell};

/// Spare batches that a core has for each other core.
const DEPTH: usize = 8;
/// A longer frame is no contribution. It is cut, and its owner counts the drop.
const LONGEST_FRAME: usize = Ethernet::HEADER_LEN + Ethernet::TAG_LEN + MAX_MTU;

enum Run {
    /// This many of the batch's lent frames.
    Lent(usize),
    /// The next `len` of its bytes, in the form of a [`Burst::Merged`].
    Copied { headers_len: usize, payload_len: usize, len: usize },
}

pub(crate) struct Batch {
    sender: usize,
    pub frames: usize,
    runs: Vec<(PortId, Run)>,
    /// These live only as long as the sender's loans do, the oldest of which is `loan`.
    lent: Vec<&'static [u8]>,
    loan: Option<Loan>,
    bytes: Vec<u8>,
}

impl Batch {
    fn new(sender: usize) -> Self {
        let (runs, lent) = (Vec::with_capacity(BURST), Vec::with_capacity(BURST));
        let bytes = Vec::with_capacity(BURST * LONGEST_FRAME);
        Self { sender, frames: 0, runs, lent, loan: None, bytes }
    }

    pub fn bursts(&mut self) -> impl Iterator<Item = (PortId, Burst<'_>)> {
        let (mut lent, mut bytes) = (&self.lent[..], &mut self.bytes[..]);
        self.runs.iter().map_while(move |(port, run)| match *run {
            Run::Lent(count) => Some((*port, Burst::Frames(lent.split_off(..count)?))),
            Run::Copied { headers_len, payload_len, len } => {
                let bytes = bytes.split_off_mut(..len)?;
                Some((*port, Burst::Merged { bytes, headers_len, payload_len }))
            }
        })
    }

    fn copy<'a>(
        &mut self,
        port: PortId,
        headers: &[u8],
        payloads: impl IntoIterator<Item = &'a [u8]>,
        payload_len: usize,
    ) {
        let (start, headers_len) = (self.bytes.len(), headers.len());
        let payload_len = payload_len.min(LONGEST_FRAME - headers_len);
        self.bytes.extend_from_slice(headers);
        payloads.into_iter().for_each(|it| self.bytes.extend_from_slice(&it[..payload_len]));
        let len = self.bytes.len() - start;
        self.runs.push((port, Run::Copied { headers_len, payload_len, len }));
    }

    fn clear(&mut self) {
        self.frames = 0;
        self.runs.clear();
        self.lent.clear();
        self.bytes.clear();
    }
}

/// What other threads can reach of a core.
pub(crate) struct CoreInbox {
    pub doorbell: Doorbell,
    /// The batches that other cores have filled for it.
    incoming: ArrayQueue<Batch>,
    /// Its own batches, which other cores have emptied.
    returned: ArrayQueue<Batch>,
}

impl CoreInbox {
    pub fn all(cores: usize) -> io::Result<Arc<[Self]>> {
        // Each queue is large enough for every batch there is, so that a push cannot fail.
        let per_core = (DEPTH + 1) * cores;
        let inbox = |_| {
            let (incoming, returned) =
                (ArrayQueue::new(per_core * cores), ArrayQueue::new(per_core));
            Ok(Self { doorbell: Doorbell::new()?, incoming, returned })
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
    spares: Vec<Batch>,
    /// The oldest loan of each batch that has one, whether it is open or out, in rising order.
    loans: Vec<Loan>,
    /// The loan of the frames that are being processed, if they are lent.
    current_loan: Option<Loan>,
}

impl Handoff {
    pub fn new(core: usize, inboxes: Arc<[CoreInbox]>) -> Self {
        let batches = |count| (0..count).map(|_| Batch::new(core)).collect();
        let (open, spares) = (batches(inboxes.len()), batches(DEPTH * (inboxes.len() - 1)));
        let loans = Vec::with_capacity((DEPTH + 1) * inboxes.len());
        Self { core, inboxes, open, spares, loans, current_loan: None }
    }

    /// How many frames can be read now, wherever they turn out to belong.
    pub fn room(&self) -> usize {
        BURST - self.open.iter().map(|batch| batch.frames).max().unwrap_or(0)
    }

    /// Has the frames that are pushed from now on passed in place, as part of `loan`, if there is one.
    ///
    /// # Safety
    ///
    /// They must stay as they are until [`Handoff::oldest_loan`] has passed `loan`, or all cores have
    /// stopped.
    pub unsafe fn set_loan(&mut self, loan: Option<Loan>) {
        self.current_loan = loan;
    }

    /// Adds the first `count` frames of `burst`.
    #[inline]
    pub fn push(&mut self, owner: usize, port: PortId, burst: &Burst<'_>, count: usize) {
        let batch = &mut self.open[owner];
        batch.frames += count;
        match (burst, self.current_loan) {
            (Burst::Frames(frames), Some(loan)) => {
                if batch.loan.is_none() {
                    batch.loan = Some(loan);
                    self.loans.push(loan);
                }
                // SAFETY: the frames outlive the batch's journey, as `set_loan` has been promised.
                batch.lent.extend(frames[..count].iter().map(|&it| unsafe { &*(it as *const _) }));
                batch.runs.push((port, Run::Lent(count)));
            }
            (Burst::Frames(frames), None) => frames[..count]
                .iter()
                .for_each(|&frame| batch.copy(port, &[], [frame], frame.len())),
            (&Burst::Merged { ref bytes, headers_len, payload_len }, _) => {
                let (headers, payloads) = bytes.split_at(headers_len);
                batch.copy(port, headers, payloads.chunks(payload_len).take(count), payload_len);
            }
        }
    }

    /// Takes back what other cores have emptied, and sends each open batch that a spare can replace.
    pub fn flush(&mut self) {
        let returned = &self.inboxes[self.core].returned;
        while !returned.is_empty()
            && let Some(mut batch) = returned.pop()
        {
            if let Some(Ok(at)) = batch.loan.take().map(|loan| self.loans.binary_search(&loan)) {
                self.loans.remove(at);
            }
            batch.clear();
            self.spares.push(batch);
        }
        for (open, owner) in self.open.iter_mut().zip(&*self.inboxes) {
            if open.frames > 0
                && let Some(spare) = self.spares.pop()
            {
                push(&owner.incoming, mem::replace(open, spare));
                owner.doorbell.ring();
            }
        }
    }

    /// The oldest loan of which another core may still read a frame.
    pub fn oldest_loan(&self) -> Option<Loan> {
        self.loans.first().copied()
    }

    pub fn take(&self) -> Option<Batch> {
        let inbox = &self.inboxes[self.core];
        inbox.has_batch().then(|| inbox.incoming.pop())?
    }

    pub fn give_back(&self, batch: Batch) {
        push(&self.inboxes[batch.sender].returned, batch);
    }
}
