//! Keeps what a thread has sent until every host has its result, since a share may be lost first.
//!
//! A result overwrites its input, and the program overwrites both once the call has ended. So each
//! datagram is written to a [`Window`] and sent from there, which keeps it at the cost of no copy.
//!
//! A host sends number `s` only when it has all results up to `s − slots`. Once this host may send
//! `s`, all others have sent `s − slots`, and so have the result of `s − 2·slots`. That is dropped.

use std::{collections::BTreeMap, ops::Range};

use swml_proto::{Gap, Gaps};
use swml_wire::native::{self, HEADER_LEN, Header, Operation};

use super::gaps;

/// A call's number, and a block's index in it.
pub type BlockId = (u64, u32);

/// The latest datagrams of one exchange. They lie back to back, so that GSO can send many as one.
pub struct Window {
    /// A ring, and then room for a query.
    bytes: Vec<u8>,
    head: usize,
    /// The longest datagram.
    stride: usize,
    /// They are found by their blocks' numbers.
    sent: Vec<Option<Sent>>,
}

#[derive(Clone)]
struct Sent {
    number: u64,
    /// A report belongs to no call.
    id: Option<BlockId>,
    bytes: Range<usize>,
}

impl Window {
    pub fn new(slots: usize, payload: usize) -> Self {
        let stride = HEADER_LEN + payload + native::marks_len(payload / 2);
        // Going round wastes less than one more datagram.
        let bytes = vec![0; (2 * slots + 2) * stride];
        Self { bytes, head: 0, stride, sent: vec![None; 2 * slots] }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns where the block with this number is, if it has been sent before.
    #[inline]
    pub fn find(&mut self, number: u64) -> Option<(Range<usize>, &mut [u8])> {
        let sent = self.sent[self.place(number)].as_ref().filter(|it| it.number == number)?;
        Some((sent.bytes.clone(), &mut self.bytes[sent.bytes.clone()]))
    }

    /// Has `write` make the datagram of the next number and return its length.
    #[inline]
    pub fn add(
        &mut self,
        number: u64,
        id: Option<BlockId>,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Range<usize> {
        let start = if self.head + 2 * self.stride > self.bytes.len() { 0 } else { self.head };
        self.head = start + write(&mut self.bytes[start..][..self.stride]);
        let place = self.place(number);
        self.sent[place] = Some(Sent { number, id, bytes: start..self.head });
        start..self.head
    }

    /// Writes a query, which stays until the next.
    pub fn add_query(&mut self, header: &Header, count: usize) -> Range<usize> {
        let start = self.bytes.len() - self.stride;
        let bytes = start..start + HEADER_LEN + count;
        header.seal(&mut self.bytes[bytes.clone()]);
        bytes
    }

    #[inline]
    fn place(&self, number: u64) -> usize {
        (number % self.sent.len() as u64) as usize
    }
}

/// The datagrams that earlier epochs have sent, and that this one has yet to send again.
#[derive(Default)]
pub struct Carried(BTreeMap<BlockId, Vec<u8>>);

impl Carried {
    /// Adds what an epoch's `windows` have, and keeps only what lies in `gaps`.
    pub fn take_over(&mut self, windows: &[Window], gaps: &Gaps) {
        self.0.retain(|&id, _| gaps::contains(gaps, id));
        for Window { bytes: all, sent, .. } in windows {
            for Sent { id, bytes, .. } in sent.iter().flatten() {
                if let Some(id) = id.filter(|&id| gaps::contains(gaps, id)) {
                    self.0.insert(id, all[bytes.clone()].into());
                }
            }
        }
    }

    /// Returns a block's datagram, which its new window keeps from then on.
    #[inline]
    pub fn take(&mut self, id: BlockId) -> Option<Vec<u8>> {
        if self.0.is_empty() { None } else { self.0.remove(&id) }
    }

    pub fn within(&self, Gap { call, start, end }: Gap) -> impl Iterator<Item = BlockId> {
        self.0.range((call, start)..(call, end)).map(|(&id, _)| id)
    }

    pub fn operation(&self, id: BlockId) -> Option<Operation> {
        Some(Header::parse(self.0.get(&id)?)?.0.block.operation)
    }
}
