//! Sends the datagrams of each flow as one GSO batch, and keeps a result once for all of its ranks.
//!
//! The kernel gathers scattered payloads slowly, so they lie back to back in a *train*, which has
//! its own part of an arena. Consecutive results go to the same flows, and so the batches of all
//! those flows point at one train:
//!
//! ```text
//! the train   | result 1 | result 2 | result 3 |
//! its batches   to rank 0, to rank 1, to rank 2, to rank 3
//! ```
//!
//! `flush` sends the batches in the order in which they were begun, which keeps each flow in order.

use std::{
    mem,
    net::Ipv4Addr,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use memmap2::MmapMut;
use nix::errno::Errno;
use rustc_hash::{FxBuildHasher, FxHashMap};
use swml_wire::{Datagram, Flow, MAX_WORKERS};

use super::{LaneSockets, Shared};
use crate::{
    Transmitter, TxProgress,
    gso::{GsoBatch, GsoSender},
};

const MAX_TRAINS: usize = 2 * MAX_WORKERS;
const MAX_BATCHES: usize = 8 * MAX_WORKERS;
/// The distance between trains has 17 extra cache lines, so that they start in different cache sets.
const TRAIN_STRIDE: usize = (64 << 10) + 17 * 64;

struct Train {
    /// Its batches, which learn of its end only when it leaves.
    batches: Range<usize>,
    end: usize,
    /// It may grow up to here.
    limit: usize,
    payload_len: usize,
}

pub struct UdpTransmitter {
    sockets: Arc<LaneSockets>,
    sender: GsoSender,
    /// Room for a whole frame, and then for each train. It is mapped, since the allocator would
    /// clear all of it for each job, and most jobs use little.
    arena: MmapMut,
    /// The length of the frame that is being written, if there is one.
    reserved: Option<usize>,
    trains: Vec<Train>,
    batches: Vec<GsoBatch>,
    /// The flow of each batch.
    flows: Vec<Flow>,
    /// The train that has each flow's latest payload.
    latest_trains: FxHashMap<Flow, usize>,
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
            sender: GsoSender::new(&sockets.all[0].socket),
            sockets,
            arena: MmapMut::map_anon((1 + MAX_TRAINS) * TRAIN_STRIDE).expect("there is memory"),
            reserved: None,
            trains: Vec::with_capacity(MAX_TRAINS),
            batches: Vec::with_capacity(MAX_BATCHES),
            flows: Vec::with_capacity(MAX_BATCHES),
            latest_trains: FxHashMap::with_capacity_and_hasher(MAX_BATCHES, FxBuildHasher),
            next_batch: 0,
            is_blocked: false,
            is_retrying: false,
            sent: 0,
            shared,
        }
    }

    /// Whether another train can be begun for this many flows.
    fn has_room(&self, flows: usize) -> bool {
        !self.is_blocked
            && self.trains.len() < MAX_TRAINS
            && self.flows.len() + flows <= MAX_BATCHES
    }

    /// Returns where in the arena a payload for `flows` goes. There must be room.
    #[inline]
    fn append(&mut self, flows: &[Flow], len: usize) -> usize {
        let accepts = |train: &&mut Train| {
            (train.payload_len, &self.flows[train.batches.clone()]) == (len, flows)
                && train.end + len <= train.limit
        };
        let latest = self.latest_trains.get(&flows[0]).map(|&index| &mut self.trains[index]);
        let train = match latest.filter(accepts) {
            Some(train) => train,
            None => self.begin_train(flows, len),
        };
        train.end += len;
        train.end - len
    }

    fn begin_train(&mut self, flows: &[Flow], payload_len: usize) -> &mut Train {
        let (index, first) = (self.trains.len(), self.batches.len());
        let start = (1 + index) * TRAIN_STRIDE;
        for &flow in flows {
            // The flow's old train is closed, or a later payload could join it and overtake this one.
            if let Some(old) = self.latest_trains.insert(flow, index).filter(|&old| old != index) {
                self.trains[old].limit = 0;
            }
            // Only a socket for all addresses must be told which one to send from.
            let is_bound = !self.sockets.all[0].address.ip().is_unspecified();
            let source = if is_bound { Ipv4Addr::UNSPECIFIED.into() } else { flow.source };
            self.batches.push(self.sender.batch(
                Some(&Flow { source, ..flow }),
                payload_len,
                start,
            ));
        }
        self.flows.extend_from_slice(flows);
        let (batches, limit) = (first..self.batches.len(), start + self.batches[first].capacity);
        self.trains.push_mut(Train { batches, end: start, limit, payload_len })
    }

    /// Moves the payload of the frame that has been written to its flow's train.
    #[inline]
    fn append_reserved(&mut self) {
        let Some(len) = self.reserved.take() else { return };
        let datagram = Datagram::in_any_frame(&self.arena[..len]).ok();
        let Some(datagram @ Datagram { source, destination, ports, payload, .. }) =
            datagram.filter(|datagram| !datagram.payload.is_empty())
        else {
            return self.shared.tx.lost.add(1);
        };
        let (start, len) = (payload.as_ptr().addr() - self.arena.as_ptr().addr(), payload.len());
        let to = self.append(&[Flow { source, destination, ports, dscp: datagram.dscp() }], len);
        self.arena.copy_within(start..start + len, to);
    }

    /// Offers the kernel the next messages that share a socket, and returns how many it took. A
    /// message is a whole batch, or one datagram without GSO.
    fn send(&mut self) -> Result<usize, Errno> {
        let flows = &self.flows[self.next_batch..];
        let (ip, port) = (flows[0].source, flows[0].ports.source);
        let count =
            flows.iter().take_while(|it| (it.source, it.ports.source) == (ip, port)).count();
        let socket = &self.sockets.at(ip, port).ok_or(Errno::EADDRNOTAVAIL)?.socket;
        self.sender.send(socket, &self.arena, &self.batches[self.next_batch..][..count])
    }

    /// Steps past the next message, and returns how many frames it had.
    fn advance(&mut self) -> usize {
        let batch = &mut self.batches[self.next_batch];
        let frames = batch.advance();
        self.next_batch += usize::from(batch.bytes.is_empty());
        self.is_retrying = false;
        frames
    }

    /// Arranges to try the next message again, or else counts its frames as lost.
    #[cold]
    fn recover_from(&mut self, error: Errno) {
        if self.sender.fall_back(&mut self.batches[self.next_batch], error) {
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
        self.reserved = Some(self.has_room(1).then_some(len)?);
        Some(&mut self.arena[..len])
    }

    fn shares_payloads(&self) -> bool {
        true
    }

    fn reserve_shared(&mut self, flows: &[Flow], len: usize) -> Option<&mut [u8]> {
        self.append_reserved();
        let start = self.has_room(flows.len()).then(|| self.append(flows, len))?;
        Some(&mut self.arena[start..start + len])
    }

    fn flush(&mut self) -> bool {
        self.append_reserved();
        // Storing only on a change keeps the cores from contending for this cache line.
        if !self.shared.has_sent.load(Relaxed) {
            self.shared.has_sent.store(true, Relaxed);
        }
        for Train { batches, end, .. } in self.trains.drain(..) {
            self.batches[batches].iter_mut().for_each(|batch| batch.bytes.end = end);
        }
        self.latest_trains.clear();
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
        self.flows.clear();
        (self.next_batch, self.is_blocked) = (0, false);
        false
    }

    fn progress(&self) -> Option<TxProgress> {
        let unsent = self.batches[self.next_batch..].iter();
        let held = unsent.map(|batch| batch.bytes.len() / batch.segment_len()).sum();
        Some(TxProgress { sent: self.sent, held })
    }
}
