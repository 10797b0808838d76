//! The packets of swml's own protocol, which `docs/internals/native-protocol.md` specifies.

mod feedback;
mod operation;
mod value_type;

pub use feedback::{Feedback, Signal};
pub use operation::{Op, Operation, Pattern};
pub use value_type::{MXFP8_GROUP, ValueType};

use std::net::IpAddr;

use crate::{Datagram, MAX_MTU, crc, extra_header_len, field, put};

/// A worker and a daemon must have the same, since the meaning of a sum's parts depends on it.
pub const VERSION: u32 = 7;
/// The first byte. The Tofino's header would read it as a size code that does not exist.
pub const MARKER: u8 = 0x5f;
pub const HEADER_LEN: usize = 40;
/// Bytes of an IP packet that are not values.
pub const OVERHEAD: usize = Datagram::HEADERS_LEN + HEADER_LEN;
/// A payload is a multiple of this, so that it holds whole values of every type.
pub const PAYLOAD_STEP: usize = 8;
pub const MIN_PAYLOAD: usize = 128;
pub const MAX_PAYLOAD: usize = payload_within(MAX_MTU);

const KIND: usize = 1;
const RANK: usize = 2;
const FLAGS: usize = 3;
const CHECK: usize = 4;
const KEY: usize = 8;
const SLOT_AND_ROUND: usize = 16;
const CALL: usize = 24;
const BLOCK: usize = 28;
const OPERATION: usize = 32;

/// The other flags are the [`Feedback`].
const MARKED: u8 = 4;
const FINAL: u8 = 8;
/// This flag lies among the bits of the [`Operation`].
const OWNER: u64 = 1 << 23;

/// The body of a request. Only a rank that gets the switch's replies can know it.
pub type Ticket = [u8; 4];

/// The bytes of an IP packet around its values, on the way to `ip`.
pub const fn overhead(ip: IpAddr) -> usize {
    OVERHEAD + extra_header_len(ip)
}

/// The largest payload that fits an IP packet of `mtu` bytes, on the way to `ip`.
pub const fn payload_towards(ip: IpAddr, mtu: usize) -> usize {
    payload_within(mtu.saturating_sub(extra_header_len(ip)))
}

/// The largest payload that fits an IPv4 packet of `mtu` bytes.
pub const fn payload_within(mtu: usize) -> usize {
    mtu.saturating_sub(OVERHEAD) / PAYLOAD_STEP * PAYLOAD_STEP
}

/// The bytes of the marks that can follow `count` values, one bit for each.
pub const fn marks_len(count: usize) -> usize {
    count.div_ceil(8)
}

/// The most bytes of values that leave room for their marks in `payload`, whatever their type.
pub const fn payload_beside_marks(payload: usize) -> usize {
    (payload - marks_len(payload / 2)) / PAYLOAD_STEP * PAYLOAD_STEP
}

/// Whether a UDP payload is of this protocol, and not in the Tofino's format.
#[inline(always)]
pub fn is_native(datagram: &[u8]) -> bool {
    datagram.first() == Some(&MARKER)
}

/// The slot of a datagram that has not been checked. A probe has none.
#[inline(always)]
pub fn slot_of(datagram: &[u8]) -> Option<u16> {
    let header = datagram.first_chunk::<HEADER_LEN>()?;
    (header[KIND] != Kind::Probe as u8).then(|| u16::from_le_bytes(field(header, SLOT_AND_ROUND)))
}

/// Whether a datagram that has not been checked says that it is data from that rank of that job.
#[inline(always)]
pub fn is_data_from(datagram: &[u8], key: u64, rank: u8) -> bool {
    datagram.first_chunk::<HEADER_LEN>().is_some_and(|header| {
        field(header, 0) == [MARKER, Kind::Data as u8, rank]
            && field(header, KEY) == key.to_le_bytes()
    })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Data,
    Result,
    Query,
    Status,
    Mismatch,
    Probe,
    Echo,
    /// It stands for data, from a rank that has no values for the block.
    Request,
    /// It stands for the result, to a rank that needs no values of the block.
    Receipt,
    /// The answer to a request with a wrong [`Ticket`], which has the right one.
    Ticket,
}

impl Kind {
    /// The kinds, by their numbers on the wire.
    pub const ALL: [Self; 10] = {
        use Kind::*;
        [Data, Result, Query, Status, Mismatch, Probe, Echo, Request, Receipt, Ticket]
    };
}

/// What a status says of one slot's round, to the rank that asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoundState {
    /// The switch lacks this rank's data.
    Missing,
    /// It has this rank's data, and lacks another's.
    Waiting,
    Complete,
    Mismatched,
}

impl RoundState {
    pub fn from_code(code: u8) -> Option<Self> {
        use RoundState::*;
        [Missing, Waiting, Complete, Mismatched].get(usize::from(code)).copied()
    }
}

/// Says which values a packet has. All ranks must say the same in each round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// The count of earlier calls, which wraps.
    pub call: u32,
    /// The packet's index in its call.
    pub index: u32,
    pub operation: Operation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub rank: u8,
    /// In data, this is the rank's own. In a result, it is merged from all ranks'.
    pub feedback: Feedback,
    /// In data, the values are a host's part of a sum, and their marks follow them.
    pub is_marked: bool,
    /// In data, the values are the result, which the rank has from an earlier epoch.
    pub is_final: bool,
    /// In data, the sender owns the block, or is the host of the rank that does.
    pub is_owner: bool,
    /// Names the job.
    pub key: u64,
    /// In an echo, this is the core that the probe arrived on.
    pub slot: u16,
    /// It counts the slot's uses, and skips ahead in a new epoch. It has 48 bits.
    pub round: u64,
    pub block: Block,
}

impl Header {
    /// Splits a UDP payload into its header and its body. It does not look at [the check](is_intact).
    #[inline(always)]
    pub fn parse(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (bytes, body) = datagram.split_first_chunk::<HEADER_LEN>()?;
        let word = |at| u64::from_le_bytes(field(bytes, at));
        let operation = Operation::from_bits(word(OPERATION))?;
        let header = Self {
            kind: *Kind::ALL.get(usize::from(bytes[KIND]))?,
            rank: bytes[RANK],
            feedback: Feedback::from_flags(bytes[FLAGS]),
            is_marked: bytes[FLAGS] & MARKED != 0,
            is_final: bytes[FLAGS] & FINAL != 0,
            is_owner: word(OPERATION) & OWNER != 0,
            key: word(KEY),
            slot: word(SLOT_AND_ROUND) as u16,
            round: word(SLOT_AND_ROUND) >> 16,
            block: Block {
                call: u32::from_le_bytes(field(bytes, CALL)),
                index: u32::from_le_bytes(field(bytes, BLOCK)),
                operation,
            },
        };
        is_native(bytes).then_some((header, body))
    }

    /// How many bytes of a data packet's body are values, if they and their marks are whole.
    #[inline(always)]
    pub fn values_len(&self, body_len: usize) -> Option<usize> {
        let value_type = self.block.operation.value_type;
        if !self.is_marked {
            let is_whole = value_type.wire_len(value_type.count_within(body_len)) == body_len;
            return is_whole.then_some(body_len);
        }
        let size = value_type.wire_size();
        let count = 8 * body_len / (8 * size + 1);
        let is_whole = count * size + marks_len(count) == body_len;
        (is_whole && value_type.is_float() && !value_type.is_mxfp8()).then_some(count * size)
    }

    /// The header's bytes, with zeros for the check.
    #[inline(always)]
    fn unsealed(&self) -> [u8; HEADER_LEN] {
        let Block { call, index, operation } = self.block;
        let flags = self.feedback.flags()
            | (u8::from(self.is_marked) * MARKED)
            | (u8::from(self.is_final) * FINAL);
        let mut bytes = [0; HEADER_LEN];
        put(&mut bytes, 0, [MARKER, self.kind as u8, self.rank, flags]);
        put(&mut bytes, KEY, self.key.to_le_bytes());
        put(&mut bytes, SLOT_AND_ROUND, (self.round << 16 | u64::from(self.slot)).to_le_bytes());
        put(&mut bytes, CALL, call.to_le_bytes());
        put(&mut bytes, BLOCK, index.to_le_bytes());
        let operation = operation.to_bits() | (u64::from(self.is_owner) * OWNER);
        put(&mut bytes, OPERATION, operation.to_le_bytes());
        bytes
    }

    /// The header of the result of the round that this packet completes.
    #[inline(always)]
    pub fn of_result(&self, feedback: Feedback) -> Self {
        let (kind, is_marked, is_final, is_owner) = (Kind::Result, false, false, false);
        Self { kind, feedback, is_marked, is_final, is_owner, ..*self }
    }

    /// Writes the header, with zeros for the check.
    #[inline(always)]
    pub fn write_unsealed(&self, datagram: &mut [u8]) {
        put(datagram, 0, self.unsealed());
    }

    /// Writes the header and the check in front of a body that is already in `datagram`.
    #[inline(always)]
    pub fn seal(&self, datagram: &mut [u8]) {
        self.write_unsealed(datagram);
        set_check(datagram, crc::update(0, datagram));
    }

    /// Fills `datagram` with the header, the check and `body`.
    #[inline(always)]
    pub fn write(&self, body: &[u8], datagram: &mut [u8]) {
        self.write_unsealed(datagram);
        let (header, room) = datagram.split_at_mut(HEADER_LEN);
        let check = crc::update_and_copy(crc::update(0, header), body, room);
        set_check(header, check);
    }

    /// A new datagram around `body`, for code that is in no hurry.
    pub fn wrap(&self, body: &[u8]) -> Vec<u8> {
        let mut datagram = vec![0; HEADER_LEN + body.len()];
        self.write(body, &mut datagram);
        datagram
    }
}

static AS_ZEROS: crc::Replacement<4> =
    crc::Replacement::new([CHECK, CHECK + 1, CHECK + 2, CHECK + 3], 0);

/// Whether the datagram has the check that its sender gave it.
#[inline]
pub fn is_intact(datagram: &[u8]) -> bool {
    let Some(start) = datagram.first_chunk::<KEY>() else { return false };
    crc::update(AS_ZEROS.start(0, start), datagram) == check_of(start)
}

/// As [`is_intact`], for a whole header and more. Either way it fills `copy`, which is as long.
#[inline(always)]
pub fn copy_and_check(datagram: &[u8], copy: &mut [u8]) -> bool {
    crc::update_and_copy(AS_ZEROS.start(0, datagram), datagram, copy) == check_of(datagram)
}

/// Begins to work out the check of the datagram that starts with `front`, whatever check it has.
#[inline(always)]
pub fn begin_check<K: crc::Kernel>(kernel: K, front: &[u8]) -> K::State {
    kernel.begin(AS_ZEROS.start(0, front), front)
}

/// The check that a datagram has.
#[inline(always)]
pub fn check_of(datagram: &[u8]) -> u32 {
    u32::from_le_bytes(field(datagram, CHECK))
}

#[inline(always)]
pub fn set_check(datagram: &mut [u8], check: u32) {
    put(datagram, CHECK, check.to_le_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: Header = Header {
        kind: Kind::Result,
        rank: 5,
        feedback: Feedback { signal: Signal::Loss, lead_bits: 9 },
        is_marked: false,
        is_final: false,
        is_owner: true,
        key: 0x1122_3344_5566_7788,
        slot: 0x0102,
        round: 0xa1a2_a3a4_a5a6,
        block: Block {
            call: 7,
            index: 9,
            operation: Operation {
                pattern: Pattern::ReduceScatter(0x0304),
                value_type: ValueType::F32,
                op: Op::Avg,
                len: 0xb1_b2b3_b4b5,
            },
        },
    };

    #[test]
    fn the_layout_is_the_specified_one() {
        // The check is from Python's zlib.
        let expected = b"\x5f\x01\x05\x92\xbc\x47\x27\xe2\x88\x77\x66\x55\x44\x33\x22\x11\
            \x02\x01\xa6\xa5\xa4\xa3\xa2\xa1\x07\0\0\0\x09\0\0\0\x74\x04\x83\xb5\xb4\xb3\xb2\xb1body";
        assert_eq!(HEADER.wrap(b"body"), expected);
        assert_eq!(Header::parse(expected), Some((HEADER, &b"body"[..])));
    }

    #[test]
    fn marks_fit_any_payload_and_are_told_from_values() {
        let marked = Header { is_marked: true, ..HEADER };
        assert_eq!(Header::parse(&marked.wrap(&[])), Some((marked, &[][..])));
        let lens = [0, 4, 5, 32, 33, 37, 38].map(|len| marked.values_len(len));
        assert_eq!(lens, [Some(0), None, Some(4), None, Some(32), None, Some(36)]);
        for payload in (MIN_PAYLOAD..=MAX_PAYLOAD).step_by(PAYLOAD_STEP) {
            let values = payload_beside_marks(payload);
            assert!(values + marks_len(values / 2) <= payload && values * 8 >= payload * 7);
        }
    }

    #[test]
    fn any_flipped_bit_or_lost_byte_fails_the_check() {
        let datagram = HEADER.wrap(&[0; 64]);
        assert!(is_intact(&datagram));
        for bit in 0..datagram.len() * 8 {
            let mut damaged = datagram.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(!is_intact(&damaged) && !is_intact(&datagram[..bit / 8]), "bit {bit}");
        }
    }
}
