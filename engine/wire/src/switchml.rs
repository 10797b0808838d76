//! The SwitchML header that follows UDP.

use std::ops::RangeInclusive;

use crate::{Datagram, MAX_SLOTS, Malformed, be16, field, put};

/// The UDP ports that the switch listens on.
pub const PORTS: RangeInclusive<u16> = 0xbee0..=0xbeef;
pub const HEADER_LEN: usize = 10;
/// Bytes of an IP packet that are not values.
pub const OVERHEAD: usize = Datagram::HEADERS_LEN + HEADER_LEN;

const TYPE_AND_SIZE: usize = 0;
const JOB_NUMBER: usize = 1;
const TSI: usize = 2;
const POOL_INDEX: usize = 6;
const EXPONENTS: usize = 8;

/// The message type of results. The stock worker gives its requests the same.
const MESSAGE_TYPE: u8 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// Three bits, of which only some values are a [`PayloadSize`](crate::PayloadSize).
    pub size_code: u8,
    /// Counts allreduce calls.
    pub job_number: u8,
    /// The packet's index in its call. Little-endian, as the stock worker writes it.
    pub tsi: u32,
    pub slot: u16,
    /// 0 or 1.
    pub set: u8,
    pub exponents: [i8; 2],
}

impl Header {
    /// Splits a UDP payload into its header and its big-endian values.
    #[inline(always)]
    pub fn parse(payload: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let (bytes, values) =
            payload.split_first_chunk::<HEADER_LEN>().ok_or(Malformed::Truncated)?;
        let pool_index = be16(bytes, POOL_INDEX);
        let header = Self {
            size_code: bytes[TYPE_AND_SIZE] & 0b111,
            job_number: bytes[JOB_NUMBER],
            tsi: u32::from_le_bytes(field(bytes, TSI)),
            slot: pool_index % MAX_SLOTS as u16,
            set: (pool_index >> 15) as u8,
            exponents: field(bytes, EXPONENTS).map(u8::cast_signed),
        };
        Ok((header, values))
    }

    #[inline(always)]
    pub fn to_bytes(&self) -> [u8; HEADER_LEN] {
        let pool_index = (u16::from(self.set) << 15 | self.slot).swap_bytes();
        // A copy of the header would stall on bytes that had been stored one by one.
        let word = u64::from(MESSAGE_TYPE << 4 | self.size_code) << (8 * TYPE_AND_SIZE)
            | u64::from(self.job_number) << (8 * JOB_NUMBER)
            | u64::from(self.tsi) << (8 * TSI)
            | u64::from(pool_index) << (8 * POOL_INDEX);
        let mut bytes = [0; HEADER_LEN];
        put(&mut bytes, 0, word.to_le_bytes());
        put(&mut bytes, EXPONENTS, self.exponents.map(i8::cast_unsigned));
        bytes
    }
}
