//! Turns the pipeline's frames back into datagrams, and sends those of each flow as one GSO batch.
//!
//! The kernel gathers scattered payloads slowly, so each batch is kept in one piece, in its own part
//! of an arena. To save a copy, the pipeline should write each frame straight to the end of its
//! batch. But `reserve` has to give out the room before the frame, and so its flow, is known.
//!
//! So `reserve` guesses. A slot's result goes to each worker in turn, which makes the order of flows
//! repeat, and each batch remembers which batch came after it last time. The frame is placed so that
//! its payload continues that batch. Its headers then cover the end of the previous payload, which
//! is saved first:
//!
//! ```text
//! the batch   | payload 1 | payload 2 |
//! the frame                 | headers | payload 3 |
//! ```
//!
//! The next `reserve` or `flush` reads the flow from the headers, and puts the saved bytes back. If
//! the guess was right, the payload is already in place. If not, it is copied to its own flow's
//! batch. `flush` then sends the batches in the order in which they were begun, which keeps each
//! flow in order.

use std::{
    mem,
    net::{Ipv4Addr, SocketAddrV4},
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use nix::errno::Errno;
use rustc_hash::{FxBuildHasher, FxHashMap};
use swml_wire::{Datagram, MAX_WORKERS, UdpPorts, switchml::PORTS};

use super::{HEADERS_LEN, LaneSockets, Shared};
use crate::{
    Transmitter, TxProgress,
    gso::{GsoBatch, GsoSender},
};

const MAX_BATCHES: usize = 2 * MAX_WORKERS;
/// The distance between batches has 17 extra cache lines, so that they start in different cache sets.
const BATCH_STRIDE: usize = (64 << 10) + 17 * 64;
/// An index that no batch has.
const NO_BATCH: usize = usize::MAX;

/// The destination, the ports and the DSCP.
type Flow = (Ipv4Addr, UdpPorts, u8);

struct FlowBatch {
    flow: Flow,
    gso: GsoBatch,
    /// The batch that got the next payload, the last time that this one got one.
    successor: usize,
}

pub struct UdpTransmitter {
    sockets: Arc<LaneSockets>,
    sender: GsoSender,
    /// Room for a frame whose batch cannot be guessed, and then for each batch.
    arena: Box<[u8]>,
    /// The frame that is being written, if there is one.
    reserved: Option<Range<usize>>,
    /// The bytes that the reserved frame's headers cover.
    covered: [u8; HEADERS_LEN],
    /// The batch that got the latest payload.
    latest: usize,
    /// The batch that the reserved frame is expected to belong to.
    guess: usize,
    batches: Vec<FlowBatch>,
    /// The batch that each flow's next payload may be appended to.
    open_batches: FxHashMap<Flow, usize>,
    /// The first batch that has something left to send.
    next_batch: usize,
    /// Whether a socket was full, so that the batches must leave before any more are begun.
    is_blocked: bool,
    /// Whether the next message has failed once. A socket can report an earlier message's error, so
    /// each gets a second try.
    is_retrying: bool,
    sent: u64,
    shared: Arc<Shared>,
}

impl UdpTransmitter {
    pub(super) fn new(sockets: Arc<LaneSockets>, shared: Arc<Shared>) -> Self {
        Self {
            sender: GsoSender::new(&sockets.by_port[0]),
            sockets,
            arena: vec![0; (1 + MAX_BATCHES) * BATCH_STRIDE].into(),
            reserved: None,
            covered: [0; HEADERS_LEN],
            latest: 0,
            guess: NO_BATCH,
            batches: Vec::with_capacity(MAX_BATCHES),
            open_batches: FxHashMap::with_capacity_and_hasher(MAX_BATCHES, FxBuildHasher),
            next_batch: 0,
            is_blocked: false,
            is_retrying: false,
            sent: 0,
            shared,
        }
    }

    /// Appends the payload of the frame that has been written to its flow's batch.
    #[inline]
    fn append_reserved(&mut self) {
        let Some(frame) = self.reserved.take() else { return };
        let datagram = Datagram::in_frame(&self.arena[frame.clone()]).ok();
        let is_sendable = |d: &Datagram| PORTS.contains(&d.ports.source) && !d.payload.is_empty();
        let segment = datagram.filter(is_sendable).map(|datagram| {
            let start = datagram.payload.as_ptr().addr() - self.arena.as_ptr().addr();
            ((datagram.destination, datagram.ports, datagram.dscp()), start, datagram.payload.len())
        });
        self.arena[frame.start..][..HEADERS_LEN].copy_from_slice(&self.covered);
        let Some((flow, start, len)) = segment else { return self.shared.tx.lost.add(1) };

        if let Some(batch) = self.batches.get_mut(self.guess)
            && (batch.flow, batch.gso.bytes.end, batch.gso.segment_len()) == (flow, start, len)
        {
            self.latest = self.guess;
            return batch.gso.bytes.end += len;
        }
        let open = self.open_batches.entry(flow).or_insert(NO_BATCH);
        if !self.batches.get(*open).is_some_and(|batch| batch.gso.accepts(len)) {
            // The flow's old batch is closed, or a later payload could join it and overtake this
            // one.
            self.batches.get_mut(*open).into_iter().for_each(|old| old.gso.capacity = 0);
            *open = self.batches.len();
            let (ip, ports, dscp) = flow;
            let destination = Some(SocketAddrV4::new(ip, ports.destination));
            let gso = self.sender.batch(destination, dscp, len, (1 + *open) * BATCH_STRIDE);
            self.batches.push(FlowBatch { flow, gso, successor: NO_BATCH });
        }
        self.batches[mem::replace(&mut self.latest, *open)].successor = *open;
        let bytes = &mut self.batches[*open].gso.bytes;
        if start != bytes.end {
            self.arena.copy_within(start..start + len, bytes.end);
        }
        bytes.end += len;
    }

    /// Offers the kernel the next messages that share a socket, and returns how many it took. A
    /// message is a whole batch, or one datagram without GSO.
    fn send(&mut self) -> Result<usize, Errno> {
        let (unsent, port_of) =
            (&self.batches[self.next_batch..], |(_, ports, _): Flow| ports.source);
        let port = port_of(unsent[0].flow);
        let batches = unsent.iter().take_while(|batch| port_of(batch.flow) == port);
        let socket = &self.sockets.by_port[usize::from(port - PORTS.start())];
        self.sender.send(socket, &self.arena, batches.map(|batch| &batch.gso))
    }

    /// Steps past the next message, and returns how many frames it had.
    fn advance(&mut self) -> usize {
        let batch = &mut self.batches[self.next_batch].gso;
        let frames = batch.advance();
        self.next_batch += usize::from(batch.bytes.is_empty());
        self.is_retrying = false;
        frames
    }

    /// Arranges to try the next message again, or else counts its frames as lost.
    #[cold]
    fn recover_from(&mut self, error: Errno) {
        if self.sender.fall_back(&mut self.batches[self.next_batch].gso, error) {
            return;
        }
        if error == Errno::ENOBUFS {
            let frames = self.advance();
            self.shared.tx.reported.add(frames);
            self.shared.tx.lost.add(frames);
        } else if mem::replace(&mut self.is_retrying, true) {
            let frames = self.advance();
            self.shared.tx.lost.add(frames);
        }
    }
}

impl Transmitter for UdpTransmitter {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        self.append_reserved();
        if self.is_blocked || self.batches.len() == MAX_BATCHES {
            return None;
        }
        self.guess = self.batches.get(self.latest).map_or(NO_BATCH, |latest| latest.successor);
        let guess = self.batches.get(self.guess);
        let guess = guess.filter(|batch| batch.gso.accepts(len.saturating_sub(HEADERS_LEN)));
        let start = guess.map_or(0, |batch| batch.gso.bytes.end - HEADERS_LEN);
        self.covered.copy_from_slice(&self.arena[start..][..HEADERS_LEN]);
        self.reserved = Some(start..start + len);
        Some(&mut self.arena[start..start + len])
    }

    fn flush(&mut self) -> bool {
        self.append_reserved();
        // Storing only on a change keeps the cores from contending for this cache line.
        if !self.shared.has_sent.load(Relaxed) {
            self.shared.has_sent.store(true, Relaxed);
        }
        while self.next_batch < self.batches.len() {
            match self.send() {
                Ok(sent) => self.sent += (0..sent).map(|_| self.advance() as u64).sum::<u64>(),
                Err(Errno::EAGAIN) => {
                    self.is_blocked = true;
                    return true;
                }
                Err(error) => self.recover_from(error),
            }
        }
        self.batches.clear();
        self.open_batches.clear();
        (self.latest, self.next_batch, self.is_blocked) = (0, 0, false);
        false
    }

    fn progress(&self) -> Option<TxProgress> {
        let unsent = self.batches[self.next_batch..].iter();
        let held = unsent.map(|batch| batch.gso.bytes.len() / batch.gso.segment_len()).sum();
        Some(TxProgress { sent: self.sent, held })
    }
}
