//! What the generator puts into a UDP payload, and how it reads one.

use swml_wire::{
    PayloadSize,
    native::{self, Block, Kind, Op, Operation, ValueType},
    switchml,
};

use super::Packet;

#[derive(Clone, Copy, Debug)]
pub enum Format {
    Tofino(PayloadSize),
    /// Sums of `f32`. The key is known once the job has been registered.
    Native {
        payload: usize,
        key: u64,
    },
}

impl Format {
    /// The bytes of values in a packet.
    pub fn payload(self) -> usize {
        match self {
            Self::Tofino(size) => size.bytes(),
            Self::Native { payload, .. } => payload,
        }
    }

    pub fn datagram_len(self) -> usize {
        match self {
            Self::Tofino(size) => switchml::HEADER_LEN + size.bytes(),
            Self::Native { payload, .. } => native::HEADER_LEN + payload,
        }
    }

    #[inline]
    pub fn write(self, packet: Packet, datagram: &mut [u8], fill: impl FnOnce(&mut [u8])) {
        let Packet { rank, slot, round } = packet;
        match self {
            Self::Tofino(size) => {
                let (size_code, tsi, set) = (size.code(), round, round as u8 & 1);
                let header = switchml::Header { size_code, tsi, slot, set, ..Default::default() };
                let (room, values) = datagram.split_at_mut(switchml::HEADER_LEN);
                room.copy_from_slice(&header.to_bytes());
                fill(values);
            }
            Self::Native { key, .. } => {
                fill(&mut datagram[native::HEADER_LEN..]);
                let operation = Operation::allreduce(ValueType::F32, Op::Sum, u32::MAX.into());
                let block = Block { call: round, index: slot.into(), operation };
                native::Header {
                    rank,
                    key,
                    slot,
                    round: round.into(),
                    block,
                    ..Default::default()
                }
                .seal(datagram);
            }
        }
    }

    /// Returns the packet that has come for `rank`, and its values.
    #[inline]
    pub fn parse(self, rank: u8, datagram: &[u8]) -> Option<(Packet, &[u8])> {
        if let Self::Tofino(_) = self {
            let (header, values) = switchml::Header::parse(datagram).ok()?;
            return Some((Packet { rank, slot: header.slot, round: header.tsi }, values));
        }
        let (header, values) = native::Header::parse(datagram)?;
        let packet = Packet { rank, slot: header.slot, round: header.round as u32 };
        let is_intact = !packet.is_checked_whole() || native::is_intact(datagram);
        (header.kind == Kind::Result && is_intact).then_some((packet, values))
    }
}
