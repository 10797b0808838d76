//! RoCEv2: the base transport header, and RDMA WRITE on an unreliable connection.

pub use crate::roce_lengths::{BTH_LEN, IMMEDIATE_LEN, OVERHEAD, RETH_LEN};
use crate::{Malformed, be16, be32, field, icrc, put};

pub const PORT: u16 = 4791;
pub const DEFAULT_PARTITION: u16 = 0xffff;

/// PSNs and QPNs have 24 bits.
pub const MASK_24: u32 = 0xff_ffff;

/// The queue pair that Connection Manager messages go to.
pub const CM_QPN: u32 = 1;
/// The top half of every communication id that the switch's Connection Manager gives out. It lets
/// a port's filter tell the switch's connections from those of a host with the same address.
pub const CM_ID_PREFIX: u16 = 0x5357;

pub mod opcode {
    pub const UC_SEND_ONLY: u8 = 0x24;
    pub const UC_WRITE_FIRST: u8 = 0x26;
    pub const UC_WRITE_MIDDLE: u8 = 0x27;
    pub const UC_WRITE_LAST: u8 = 0x28;
    pub const UC_WRITE_LAST_IMMEDIATE: u8 = 0x29;
    pub const UC_WRITE_ONLY: u8 = 0x2a;
    pub const UC_WRITE_ONLY_IMMEDIATE: u8 = 0x2b;
    pub const UD_SEND_ONLY: u8 = 0x64;
    pub const CNP: u8 = 0x81;
}

/// The congestion notification packet.
pub mod cnp {
    use super::{BTH_LEN, DEFAULT_PARTITION, icrc, opcode, put};

    /// The length of its UDP payload: the BTH, 16 reserved bytes and the ICRC.
    pub const LEN: usize = BTH_LEN + 16 + icrc::LEN;
    /// The class and the 802.1p priority that a ConnectX gives it, and so networks expect.
    pub const DSCP: u8 = 48;
    pub const PRIORITY: u8 = 6;

    const BECN: u32 = 1 << 30;

    /// The UDP payload that slows the queue pair `qpn` down. [`icrc`] finishes the packet.
    pub fn to(qpn: u32) -> [u8; LEN] {
        let mut payload = [0; LEN];
        payload[0] = opcode::CNP;
        put(&mut payload, 2, DEFAULT_PARTITION.to_be_bytes());
        put(&mut payload, 4, (BECN | qpn).to_be_bytes());
        payload
    }
}

/// The SEND packets that carry the native protocol's probes and echoes on RoCE's port.
pub mod send {
    use super::{BTH_LEN, Bth, icrc, opcode};
    use crate::{HeaderTemplate, UdpPorts};

    /// The bytes of its UDP payload that are not its body.
    pub const OVERHEAD: usize = BTH_LEN + icrc::LEN;
    /// Echoes go to this queue pair, which our worker never has.
    pub const ECHO_QPN: u32 = 0x7fff;

    /// Fills `frame` with a packet whose body `write_body` fills.
    pub fn write(
        template: &mut HeaderTemplate,
        ports: UdpPorts,
        qpn: u32,
        frame: &mut [u8],
        write_body: impl FnOnce(&mut [u8]),
    ) {
        let payload = template.write(ports, frame);
        payload[..BTH_LEN].copy_from_slice(&Bth::new(opcode::UC_SEND_ONLY, qpn, 0).to_bytes());
        let end = payload.len() - icrc::LEN;
        write_body(&mut payload[BTH_LEN..end]);
        icrc::seal(&mut frame[template.link_len()..]);
    }
}

/// The UDP ports that RoCE sends from.
pub const SOURCE_PORTS: std::ops::RangeInclusive<u16> = 0xc000..=0xffff;

const MIG_REQ: u8 = 0x40;

#[inline(always)]
pub fn next_psn(psn: u32) -> u32 {
    (psn + 1) & MASK_24
}

/// How far `psn` is ahead of `reference`, the short way round.
#[inline(always)]
pub fn psn_distance(psn: u32, reference: u32) -> i32 {
    (psn.wrapping_sub(reference) << 8).cast_signed() >> 8
}

/// A queue pair of the switch. Its number says whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SwitchQpn {
    pub rank: u8,
    pub queue: u16,
}

impl SwitchQpn {
    pub const MARK: u32 = 0x80_0000;

    #[inline(always)]
    pub fn from_number(qpn: u32) -> Option<Self> {
        (qpn & Self::MARK != 0)
            .then_some(Self { rank: (qpn >> 16) as u8 & 0x7f, queue: qpn as u16 })
    }

    pub fn number(self) -> u32 {
        Self::MARK | u32::from(self.rank) << 16 | u32::from(self.queue)
    }
}

/// The base transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bth {
    pub opcode: u8,
    /// Bytes that pad the payload to a multiple of four.
    pub padding: u8,
    pub partition: u16,
    pub qpn: u32,
    pub psn: u32,
}

impl Bth {
    #[inline(always)]
    pub fn new(opcode: u8, qpn: u32, psn: u32) -> Self {
        Self { opcode, padding: 0, partition: DEFAULT_PARTITION, qpn, psn }
    }

    /// Splits a UDP payload into the header and what lies between it and the ICRC.
    #[inline(always)]
    pub fn parse(payload: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let (bytes, rest) = payload.split_first_chunk::<BTH_LEN>().ok_or(Malformed::Truncated)?;
        let (body, _) = rest.split_last_chunk::<{ icrc::LEN }>().ok_or(Malformed::Truncated)?;
        let header = Self {
            opcode: bytes[0],
            padding: bytes[1] >> 4 & 0b11,
            partition: be16(bytes, 2),
            qpn: be32(bytes, 4) & MASK_24,
            psn: be32(bytes, 8) & MASK_24,
        };
        Ok((header, body))
    }

    /// Changes the key of the header that starts `payload`.
    #[inline(always)]
    pub fn set_partition(payload: &mut [u8], partition: u16) {
        put(payload, 2, partition.to_be_bytes());
    }

    /// Writes the header with MigReq set and the other flags clear.
    #[inline(always)]
    pub fn to_bytes(&self) -> [u8; BTH_LEN] {
        let mut bytes = [0; BTH_LEN];
        bytes[0] = self.opcode;
        bytes[1] = MIG_REQ | self.padding << 4;
        put(&mut bytes, 2, self.partition.to_be_bytes());
        put(&mut bytes, 4, self.qpn.to_be_bytes());
        put(&mut bytes, 8, self.psn.to_be_bytes());
        bytes
    }
}

/// The RDMA extended transport header, which opens a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reth {
    pub address: u64,
    /// Towards the switch this carries the pool index: see [`Reth::pool_key`].
    pub rkey: u32,
    pub length: u32,
}

impl Reth {
    /// The rkey that sends a message to `set` of the slots from `slot` on.
    pub fn pool_key(slot: u16, set: u8) -> u32 {
        u32::from(slot) << 1 | u32::from(set)
    }

    #[inline(always)]
    pub fn slot(&self) -> u32 {
        self.rkey >> 1
    }

    #[inline(always)]
    pub fn set(&self) -> u8 {
        self.rkey as u8 & 1
    }
}

/// What SwitchML puts in the immediate of a message's last packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Immediate {
    /// This is little-endian, as the stock worker writes it.
    pub message_id: u16,
    pub exponents: [i8; 2],
}

/// The headers between the BTH and the values of a UC RDMA WRITE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Write {
    /// Present in the first packet of a message.
    pub reth: Option<Reth>,
    pub is_last: bool,
    /// Only a last packet has one.
    pub immediate: Option<Immediate>,
}

impl Write {
    /// Splits the body from [`Bth::parse`] into these headers and the padded values.
    #[inline(always)]
    pub fn parse(opcode: u8, mut body: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let (is_first, is_last, has_immediate) = match opcode {
            opcode::UC_WRITE_FIRST => (true, false, false),
            opcode::UC_WRITE_MIDDLE => (false, false, false),
            opcode::UC_WRITE_LAST => (false, true, false),
            opcode::UC_WRITE_LAST_IMMEDIATE => (false, true, true),
            opcode::UC_WRITE_ONLY => (true, true, false),
            opcode::UC_WRITE_ONLY_IMMEDIATE => (true, true, true),
            _ => return Err(Malformed::OtherProtocol),
        };
        let mut write = Self { is_last, ..Self::default() };
        if is_first {
            let (reth, rest) = body.split_first_chunk::<RETH_LEN>().ok_or(Malformed::Truncated)?;
            let address = u64::from_be_bytes(field(reth, 0));
            write.reth = Some(Reth { address, rkey: be32(reth, 8), length: be32(reth, 12) });
            body = rest;
        }
        if has_immediate {
            let (&[low, high, e0, e1], rest) =
                body.split_first_chunk().ok_or(Malformed::Truncated)?;
            let message_id = u16::from_le_bytes([low, high]);
            write.immediate =
                Some(Immediate { message_id, exponents: [e0, e1].map(u8::cast_signed) });
            body = rest;
        }
        Ok((write, body))
    }

    #[inline(always)]
    pub fn opcode(&self) -> u8 {
        match (self.reth.is_some(), self.is_last, self.immediate.is_some()) {
            (true, false, _) => opcode::UC_WRITE_FIRST,
            (false, false, _) => opcode::UC_WRITE_MIDDLE,
            (false, true, false) => opcode::UC_WRITE_LAST,
            (false, true, true) => opcode::UC_WRITE_LAST_IMMEDIATE,
            (true, true, false) => opcode::UC_WRITE_ONLY,
            (true, true, true) => opcode::UC_WRITE_ONLY_IMMEDIATE,
        }
    }

    /// The length of a UDP payload with these headers, `values_len` bytes of values and the ICRC.
    #[inline(always)]
    pub fn payload_len(&self, values_len: usize) -> usize {
        let reth = self.reth.map_or(0, |_| RETH_LEN);
        let immediate = self.immediate.map_or(0, |_| IMMEDIATE_LEN);
        BTH_LEN + reth + immediate + values_len + icrc::LEN
    }

    /// Writes the BTH and these headers into a UDP payload of [`Write::payload_len`] bytes, and
    /// returns the room for the values. [`icrc`] finishes the packet.
    #[inline(always)]
    pub fn write<'a>(&self, qpn: u32, psn: u32, payload: &'a mut [u8]) -> &'a mut [u8] {
        put(payload, 0, Bth::new(self.opcode(), qpn, psn).to_bytes());
        let mut at = BTH_LEN;
        if let Some(reth) = self.reth {
            put(payload, at, reth.address.to_be_bytes());
            put(payload, at + 8, reth.rkey.to_be_bytes());
            put(payload, at + 12, reth.length.to_be_bytes());
            at += RETH_LEN;
        }
        if let Some(immediate) = self.immediate {
            put(payload, at, immediate.message_id.to_le_bytes());
            put(payload, at + 2, immediate.exponents.map(i8::cast_unsigned));
            at += IMMEDIATE_LEN;
        }
        let end = payload.len() - icrc::LEN;
        &mut payload[at..end]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psns_wrap_at_24_bits() {
        assert_eq!(next_psn(MASK_24), 0);
        assert_eq!(psn_distance(1, MASK_24), 2);
        assert_eq!(psn_distance(MASK_24, 1), -2);
    }

    #[test]
    fn each_write_opcode_is_built_as_it_was_parsed() {
        for opcode in opcode::UC_WRITE_FIRST..=opcode::UC_WRITE_ONLY_IMMEDIATE {
            let body: Vec<u8> = (0..148).collect();
            let (write, values) = Write::parse(opcode, &body).unwrap();
            let mut payload = vec![0; write.payload_len(values.len())];
            write.write(0x81_0002, 7, &mut payload).copy_from_slice(values);
            assert_eq!(Bth::parse(&payload), Ok((Bth::new(opcode, 0x81_0002, 7), &body[..])));
        }
    }
}
